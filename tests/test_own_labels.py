import unicodedata
from pathlib import Path

import pytest

from rslr.errors import InputError
from rslr.own.corrections import read_corrections
from rslr.own.votes import read_labels, read_truth

NAMES = ["a/1.jpg", "a/café 2.jpg", "b/1.jpg"]
CLEAN = [{"cat": 1}, {"cat": 1}, {"dog": 1}]


def written(text, name="labels.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def labels_in(text, names=NAMES):
    for name in names:
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        Path("images", name).touch()
    return read_labels(Path("images"), written(text))


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,cat\na/café 2.jpg,cat\nb/1.jpg,dog",
        "\ufeffPath;LABEL\r\n;\r\na/1.jpg;cat\r\n\r\na/café 2.jpg;cat\r\nb/1.jpg;dog\r\n;\r\n",
        'sep=,\nPets, 2024\n,Class,File name,\n,cat,a/1.jpg,\n, "cat", "a/café 2.jpg",\n,dog ,b/1.jpg,\n',
        ",image_path,annotator,label\n0,a/1.jpg,x,cat\n1,a/café 2.jpg,y,cat\n2,b/1.jpg,x,dog\n",
        "id\tbreed\ra/1\tcat\rcafé 2\tcat\rid\tbreed\rb/1\tdog\r",
        "a/1.jpg,cat\na/café 2.jpg,cat\nb/1.jpg,dog\n",
        "a/1.jpg cat\n  a/café 2.jpg\tcat\n\nb/1.jpg   dog\n",
        "path,label\nC:\\data\\A\\1.JPG,cat\n/home/x/a/café 2.jpg,cat\n.\\b\\1.jpg,dog\n",
        unicodedata.normalize("NFD", "path,label\na/1.jpg,cat\na/café 2.jpg,cat\nb/1.jpg,dog\n"),
    ],
)
def test_any_way_of_saving_gives_the_same_labels(text):
    assert labels_in(text).votes == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na/café 2.jpg,cat\n".encode("cp1252"), "CSV UTF-8"),
        ("path,label\n".encode("utf-16"), "CSV UTF-8"),
        ("path,label\n", "gives no image a label"),
        ("path,who,what\na/1.jpg,x,cat\n", "line 1.*'path,label'"),
        ("path,label,corrected\na/1.jpg,cat,dog\n", "line 1.*one label column"),
        ("path,label\n\na/1.jpg,cat, tabby\n", "line 3: more fields"),
        ('path,label\na/1.jpg,"cat\nb/1.jpg,dog\n', "line 2.*quotation mark"),
        ("path,label\na/1.jpg,cat\nc/1.jpg,dog\n", r"labels.csv, line 3: 'c/1.jpg' is not an image"),
        ("path,label\n1.jpg,cat\n", "line 2.*could be a/1.jpg, b/1.jpg"),
        ("path,label\ntrain/a/1.jpg,cat\ntest/a/1.jpg,dog\n", "line 3.*would both be"),
        ("a/1.jpg cat dog\n", "line 1"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        labels_in(text)


def test_text_stays_text():
    labels = labels_in("path,label\na/1.jpg,NA\na/1.jpg,None\nb/1.jpg,007\nb/1.jpg,7\nb/1.jpg,'=1+1\n")
    assert labels.classes.names == ["007", "7", "=1+1", "NA", "None"]
    assert "'007' and '7'" in labels.notes[0] and "'NA', 'None'" in labels.notes[1]


def test_near_identical_names_are_one_class_and_it_is_said():
    labels = labels_in("path,label\na/1.jpg,cat \na/café 2.jpg,Cat\nb/1.jpg,cat\u00a0\n")
    assert labels.votes == [{"cat": 1}] * 3 and "'cat' and 'Cat'" in labels.notes[0]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,cat\na/1.jpg,dog\na/1.jpg,cat\na/1.jpg,\nb/1.jpg, \n",
        "path,label 1,label 2,label 3,label 4\na/1.jpg,cat,dog,cat,\nb/1.jpg\n",
    ],
)
def test_every_vote_counts_and_a_blank_is_no_class(text):
    labels = labels_in(text)
    assert labels.votes == [{"cat": 2, "dog": 1}, {}, {}] and labels.classes.names == ["cat", "dog"]


@pytest.mark.parametrize("numbers", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_lists_may_number_the_classes_in_any_order(numbers):
    bed, lamp, pen = numbers
    names = ["images/Bed/1.jpg", "images/Desk Lamp/no 1.jpg", "images/Pen/1.jpg"]
    rows = f"/x/Real World/Bed/1.jpg {lamp} {bed}\n/x/Desk Lamp/no 1.jpg {lamp} {lamp}\nPen/1.jpg {pen} {pen}\n"
    assert labels_in(rows, names).votes == [{"Desk Lamp": 1}, {"Desk Lamp": 1}, {"Pen": 1}]


def test_numbers_stay_numbers_where_folders_do_not_explain_them():
    assert labels_in("a/1.jpg 007\na/café 2.jpg 3\nb/1.jpg 3\n").votes == [{"007": 1}, {"3": 1}, {"3": 1}]


def test_target_labels_of_other_classes_are_refused():
    classes = labels_in("a/1.jpg cat\nb/1.jpg dog\n").classes
    with pytest.raises(InputError, match="matched by name"):
        read_truth(written("x.jpg 0\n", "truth.txt"), Path("target"), ["x.jpg"], classes)


def test_a_target_list_keeps_its_numbers_if_the_source_did():
    classes = labels_in("a/1.jpg 0\na/café 2.jpg 1\nb/1.jpg 1\n").classes
    truth = read_truth(written("a/x.jpg 0\nb/y.jpg 1\n", "truth.txt"), Path("target"), ["a/x.jpg", "b/y.jpg"], classes)
    assert truth == {"a/x.jpg": "0", "b/y.jpg": "1"}


def test_target_labels_may_cover_one_class():
    classes = labels_in("a/1.jpg cat\nb/1.jpg dog\n").classes
    Path("truth/cat").mkdir(parents=True)
    Path("truth/cat/x.jpg").touch()
    assert read_truth(Path("truth"), Path("target"), ["x.jpg", "y.jpg"], classes) == {"x.jpg": "cat"}


def test_a_list_of_corrections_is_not_overruled_by_the_folders():
    labels = labels_in("1/a.jpg 1\n3/b.jpg 3\n", ["1/a.jpg", "3/b.jpg"])
    found = read_corrections(written("1/a.jpg 3\n", "fixes.txt"), Path("out"), labels, ["k0", "k1"])
    assert found.by_key == {"k0": ("1/a.jpg", "3")}


def corrected(text, name="fixes.csv"):
    labels = labels_in("a/1.jpg cat\na/café 2.jpg 007\nb/1.jpg dog\n")
    return dict(read_corrections(written(text, name), Path("out"), labels, ["k0", "k1", "k2"]).by_key.values())


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na/1.jpg,DOG\na/café 2.jpg,007\n",
        "path;given;suggested;score;Notes\r\na/1.jpg;cat;dog;0,9;ok\r\na/café 2.jpg;7;7;0,8;\r\nb/1.jpg;dog;;0,6;\r\n",
        "path,given,suggested,score,Label\na/1.jpg,cat,7,1,dog\na/café 2.jpg,7,cat,1,7\nb/1.jpg,dog,cat,1,\n",
        "path,label,suggested,score\na/1.jpg,dog,7,1\na/café 2.jpg,007,cat,1\n",
    ],
)
def test_corrections_in_every_form(text):
    assert corrected(text) == {"a/1.jpg": "dog", "a/café 2.jpg": "007"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na/1.jpg,dgo\n", "line 2: Unknown class 'dgo'"),
        ("path,label\na/1.jpg,dog\na/1.jpg,cat\n", "line 3.*line 2"),
        ("path,label,content\na/1.jpg,dog,k0\nb/1.jpg,dog,k0\n", "line 3.*leave it empty"),
        ("path,label\na/1.jpg,\n", "holds no correction"),
        ("path,given,suggested,score\na/1.jpg,007,dog,1\n", "line 2.*rename that column"),
        ("path,given,suggested,score,agree\na/1.jpg,cat,dog,1,no\n", "line 2.*'agree' would be ignored"),
        ("path,given,suggested,score\na/1.jpg,cat,dog,1,007\n", "line 2: more fields"),
    ],
)
def test_a_correction_that_could_be_misread_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        corrected(text)


def test_kept_corrections_follow_the_picture_and_not_its_name():
    written("path,label,content\nmoved.jpg,dog,k0\nb/1.jpg,007,k2\n", "first/corrections.csv")
    found = corrected("path,given,suggested,score\nb/1.jpg,dog,cat,1\n", "first/label_issues.csv")
    assert found == {"a/1.jpg": "dog", "b/1.jpg": "cat"}
