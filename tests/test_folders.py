import pytest

from rslr.datasets.photos import domain_folder
from rslr.errors import InputError
from rslr.images.folders import class_folders, find_images
from rslr.own.votes import read_labels


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def test_lone_wrapper_folders_are_stepped_into(tmp_path):
    touch(tmp_path, "amazon/images/mug/a.jpg", "amazon/images/pen/deep/b.jpg")
    assert class_folders(tmp_path)[1] == ["mug", "pen"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["images/mug/a.jpg", "images/mug/b.jpg"], r"one class only \(mug\)"),
        (["a.jpg", "b.jpg"], "no class folder.*--labels"),
        (["mug/a.jpg", "pen/a.jpg", "stray.jpg"], "such as stray.jpg"),
        (["train/mug/a.jpg", "train/pen/a.jpg", "val/mug/b.jpg"], "splits train, val, not classes"),
        (["notes.txt"], "No images"),
    ],
)
def test_a_source_without_two_classes_is_refused(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_labels(touch(tmp_path, *files))


def test_litter_is_ignored_at_every_depth(tmp_path):
    clean = class_folders(touch(tmp_path, "set/mug/a.jpg", "set/pen/b.jpg"))
    litter = [".DS_Store", "._x.jpg", "__MACOSX/mug/a.jpg", ".ipynb_checkpoints/a-checkpoint.jpg", "Thumbs.db"]
    touch(tmp_path, *(folder + name for folder in ("", "set/", "set/mug/") for name in litter))
    assert class_folders(tmp_path) == clean


def test_images_are_found_at_any_depth_and_in_any_case(tmp_path):
    names = ["a.JPG", "b/c d.jpeg", "b/e/é.PNG", "f.webp", "g.bmp", "h.TIFF"]
    assert find_images(touch(tmp_path, *names, "labels.csv")) == names


def test_a_link_back_up_does_not_loop(tmp_path):
    touch(tmp_path, "mug/a.jpg")
    (tmp_path / "mug" / "up").symlink_to(tmp_path)
    assert find_images(tmp_path) == ["mug/a.jpg"]


def test_class_folders_spelt_alike_are_one_class(tmp_path):
    labels = read_labels(touch(tmp_path, "Desk_Lamp/a.jpg", "desk lamp/b.jpg", "desk lamp/c.jpg", "pen/d.jpg"))
    assert labels.votes == [{"desk lamp": 1}] * 3 + [{"pen": 1}]
    assert "'desk lamp' and 'Desk_Lamp'" in labels.notes[0]


def test_too_many_classes_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("rslr.own.votes.MAX_CLASSES", 2)
    with pytest.raises(InputError, match=r"3 classes.*limit is 2"):
        read_labels(touch(tmp_path, "a/1.jpg", "b/1.jpg", "c/1.jpg"))


@pytest.mark.parametrize("spelling", ["Real World", "Real_World", "Real_world"])
def test_real_world_is_one_domain(tmp_path, monkeypatch, spelling):
    monkeypatch.setenv("RSLR_DATA", str(tmp_path))
    touch(tmp_path / "OfficeHomeDataset_10072016", f"{spelling}/Bike/1.jpg", f"{spelling}/Mug/1.jpg")
    assert domain_folder("office_home", "Real World").name == spelling
