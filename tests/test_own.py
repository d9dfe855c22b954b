import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from miniatures import COLOURS, write_domain
from PIL import Image
from safetensors.torch import load_file, save_file

import rslr
from rslr.baselines.source_only import fit_source_only
from rslr.errors import InputError
from rslr.own.adapt import adapt
from rslr.own.predict import predict

CLASSES = list(COLOURS)
BRIEFLY = {"epochs": 1, "steps_per_epoch": 3}


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def command(*words):
    program = Path(sys.executable).with_name("rslr")
    return subprocess.run([program, *map(str, words)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A source with four of each class's 16 images in a wrong folder, and a target in its true class folders."""
    root = tmp_path_factory.mktemp("own")
    write_domain(root / "source", per_class=16)
    write_domain(root / "target", per_class=8, seed=1)
    for k, name in enumerate(CLASSES):
        for i in range(4):
            wrong = root / "source" / CLASSES[(k + 1 + i % 3) % 4]
            (root / "source" / name / f"{i:05}.jpg").rename(wrong / f"really {name} {i}.jpg")
    return root


@pytest.fixture
def run(originals, tiny_backbone):
    """`adapt` on this test's own copy of the folders."""
    shutil.copytree(originals, ".", dirs_exist_ok=True)

    def call(source="source", target="target", out="out", **options):
        return adapt(source, target, out, progress=False, **tiny_backbone | options)

    return call


@pytest.fixture(autouse=True)
def small_map(monkeypatch):
    monkeypatch.setattr("rslr.own.report.MAPPED", 10)


def test_outputs(run):
    result = run(target_labels="target")
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "label_issues.csv",
        "model",
        "predictions.csv",
        "record.json",
        "report.html",
    ]
    predictions, issues = rows_of("out/predictions.csv"), rows_of("out/label_issues.csv")
    assert list(predictions[0]) == ["path", "label", "confidence"] and len(predictions) == 32
    assert all(row["path"].startswith(row["label"]) for row in predictions) and result.accuracy == 100
    assert list(issues[0]) == ["path", "given", "suggested", "score"] and len(issues) == 16
    assert all(row["path"].startswith(f"{row['given']}/really {row['suggested']}") for row in issues)
    assert result.label_issues.score.is_monotonic_decreasing
    assert result.record == json.loads(Path("out/record.json").read_text())
    assert result.record["estimated_noise_rate"] == pytest.approx(0.25, abs=0.05) and not result.record["warnings"]
    page = Path("out/report.html").read_text()
    assert issues[0]["path"] in page and "Do not trust" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))


def test_names_layout_and_target_labels_cannot_change_a_prediction(run):
    before = run(target_labels="target").predictions
    Path("flat").mkdir()
    new_names = [f"{99 - i}.jpg" for i in range(len(before))]
    for path, name in zip(before.path, new_names, strict=True):
        shutil.copy(Path("target", path), Path("flat", name))
    for i, path in enumerate(sorted(Path("source").glob("*/*"))):
        path.rename(path.with_name(f"é {99 - i}.JPG"))
    Path("source/Bike/._x.jpg").touch()
    after = run(target="flat").predictions.set_index("path").loc[new_names]
    assert after.to_numpy().tolist() == before[["label", "confidence"]].to_numpy().tolist()


def test_no_noise_is_added_or_claimed(run):
    seen = []

    def spy(problem, settings, trainer):
        seen.append(problem)
        return fit_source_only(problem, settings, trainer)

    rslr.register(rslr.Method("spy", spy, told_noise_rate=True))
    with pytest.raises(InputError, match="--noise"):
        run(method="spy")
    record = run(method="spy", noise=0.5, **BRIEFLY).record
    files = sorted(Path("source").glob("*/*"), key=rslr.base.storage.file_digest)
    assert seen[0].noisy_labels.tolist() == [CLASSES.index(file.parent.name) for file in files]
    assert seen[0].noise_rate == record["told_noise_rate"] == 0.5
    assert not [name for name in record["config"] if "noise" in name]


@pytest.mark.parametrize("options", [{"mode": "finetune"}, {"backbone": "mini_cnn", "image_size": 16}])
def test_other_methods_give_issues_and_a_model_too(run, options):
    result = run(method="source_only", **BRIEFLY, **options)
    if "backbone" not in options:  # a digit network removes the mean colour, which is all that these classes have
        assert result.label_issues.path.str.contains("really").sum() == 16
    np.testing.assert_allclose(
        predict("out", "target", device="cpu", progress=False).confidence, result.predictions.confidence, atol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": "source/results"}, "inside the source"),
        ({"out": "target"}, "inside the target"),
        ({"target": ".", "out": "../elsewhere"}, "contains the source"),
        ({"target": "source/Mug"}, "read as a class"),
        ({"source": "missing"}, "does not exist"),
        ({"labels": "missing.csv"}, "does not exist"),
        ({"noise": 0.4}, "none is ever added"),
        ({"source_size": 10}, "used as it is"),
        ({"nieghbours": 3}, "Did you mean"),
    ],
)
def test_slips_are_refused(run, options, message):
    with pytest.raises(InputError, match=message):
        run(**options)
    assert not Path("out").exists()


def test_bad_files_of_both_folders_are_listed_and_skipped_only_on_request(run):
    Path("source/Mug/empty.jpg").touch()
    Path("target/half.jpg").write_bytes(Path("target/Mug/00001.jpg").read_bytes()[:900])
    with pytest.raises(InputError, match=r"(?s)empty\.jpg.*half\.jpg.*--skip-unreadable"):
        run()
    result = run(skip_unreadable=True)
    assert len(result.predictions) == 32 and len(result.record["skipped"]) == 2
    with pytest.raises(InputError, match=r"half\.jpg"):
        predict("out/model", "target", progress=False)
    assert len(predict("out/model", "target", skip_unreadable=True, progress=False)) == 32


def test_classes_match_by_name_and_thin_ones_are_named(run):
    Path("source/Aardvark").mkdir()
    write_domain(Path("source"), per_class=1, classes={"Anvil": (20, 20, 20)})
    shutil.rmtree("target/Alarm_Clock")
    Path("target/Mug").rename("target/mug")
    Path("target/Pen").rename("target/Quill")
    result = run(target_labels="target")
    notes = " ".join(result.record["notes"])
    assert "predicted: Aardvark" in notes and "Anvil (1)" in notes and "errors: Quill" in notes
    assert result.accuracy == pytest.approx(200 / 3, abs=0.01)
    assert "Hardly any target image was labelled Alarm_Clock" in repr(result)


def test_other_weights_do_not_reuse_the_cached_features(run, tiny_backbone):
    weights = load_file(tiny_backbone["backbone"])
    save_file({name: value.flip(1) if name == "conv1.0.weight" else value for name, value in weights.items()}, "other")
    Path("other").rename("test_resnet.safetensors")
    run()
    adapted = run(backbone="test_resnet.safetensors").predictions
    uncached = predict("out/model", "target", device="cpu", progress=False)
    assert adapted.label.tolist() == uncached.label.tolist()
    np.testing.assert_allclose(adapted.confidence, uncached.confidence, atol=1e-3)
    records = [json.loads(path.read_text()) for path in Path("out").rglob("record.json")]
    assert len({record["weights"] for record in records}) == 2
    assert len({path.read_bytes() for path in Path("out").rglob("backbone.safetensors")}) == 2


def test_one_picture_under_two_labels_is_an_issue(run):
    shutil.copy("source/Mug/00009.jpg", "source/Pen/copy.jpg")
    issues = run().label_issues.set_index("path")
    assert issues.suggested[["Mug/00009.jpg", "Pen/copy.jpg"]].tolist() == ["Mug", "Mug"]
    assert issues.score["Pen/copy.jpg"] > 0.5 > issues.score["Mug/00009.jpg"]


def test_votes_blanks_and_awkward_names(run):
    name_of = dict(zip(CLASSES, ["=1+1", "<b>x", "007", "NA"], strict=True))
    files = sorted(Path("source").glob("*/*"))
    lines = [f"{file},{name_of[file.parent.name] if i else ''}" for i, file in enumerate(files)]
    lines += ["Bike/really Mug 2.jpg,007"] * 2
    Path("labels.csv").write_text("\n".join(["path,label", *lines]))
    result = run(labels="labels.csv")
    assert result.record["images"]["source"] == 63 and "1 source image(s) without a label" in str(result.record)
    assert len(result.label_issues) == 15 and "Bike/really Mug 2.jpg" not in set(result.label_issues.path)
    assert {row["label"] for row in rows_of("out/predictions.csv")} == {"'=1+1", "<b>x", "007", "NA"}
    page = Path("out/report.html").read_text()
    assert "&lt;b&gt;x" in page and "<b>x" not in page
    assert run(labels="labels.csv", corrections="out/label_issues.csv").record["corrections"] == 15


def keep_issue_rows(count):
    lines = Path("out/label_issues.csv").read_text().splitlines()[: 1 + count]
    Path("out/label_issues.csv").write_text("\ufeff" + "\r\n".join(lines).replace(",", ";"), encoding="utf-8")


def test_corrections_accumulate_and_a_repeated_command_adds_none(run):
    run()
    for count, total in [(3, 3), (2, 5), (None, 5)]:
        if count:
            keep_issue_rows(count)
        result = run(corrections="out/label_issues.csv")
        assert (result.record["corrections"], len(result.label_issues)) == (total, 16 - total)
    keep_issue_rows(1)
    edited = Path("out/label_issues.csv").read_bytes()
    result = run()
    assert result.record["corrections"] == 5 and "was edited" in result.record["notes"][0]
    assert edited in snapshot("out/earlier").values()


def test_deleting_all_corrections_does_not_make_a_repeated_command_trust_the_suggestions(run):
    run()
    keep_issue_rows(3)
    run(corrections="out/label_issues.csv")
    Path("out/corrections.csv").unlink()
    assert run(corrections="out/label_issues.csv").record["corrections"] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse names that are not text")
@pytest.mark.parametrize("name", [" Mug/00009.jpg", "Mug/caf\udce9.jpg", "M\udcfcg/1.jpg"])
def test_a_suspect_with_an_odd_name_can_be_corrected(run, name):
    if name.startswith("M\udcfc"):
        Path("source/Mug").rename("source/M\udcfcg")
    file = Path("source", name)
    file.parent.mkdir(exist_ok=True)
    next(Path("source").glob("M*g/really Bike*")).rename(file)
    run()
    run(corrections="out/label_issues.csv")
    assert "".join(run().record["notes"]).encode()  # the terminal can print them
    kept = {row["content"]: row["label"] for row in rows_of("out/corrections.csv")}
    assert len(kept) == 16 and kept[rslr.base.storage.file_digest(file)] == "Bike"


def test_a_correction_is_trusted_against_the_evidence(run):
    Path("fixes.csv").write_text("path,label\nMug/00009.jpg,Pen\n")
    assert "Mug/00009.jpg" not in set(run(corrections="fixes.csv").label_issues.path)
    Image.new("RGB", (9, 9), "blue").save("source/Mug/00009.jpg")
    record = run().record
    assert record["corrections"] == 0 and "changed or gone: Mug/00009.jpg" in str(record["notes"])
    assert rows_of("out/corrections.csv")[0]["label"] == "Pen"


def test_pure_noise_is_called_that(run):
    rng = np.random.default_rng(0)
    Path("labels.txt").write_text(
        "".join(f"{path} {rng.choice(CLASSES)}\n" for path in sorted(Path("source").glob("*/*")))
    )
    result = run(labels="labels.txt")
    assert "no detectable signal" in repr(result) and "Do not trust" in Path("out/report.html").read_text()


def test_one_image_a_class_and_one_target_image(run):
    write_domain(Path("few"), per_class=1)
    Path("one").mkdir()
    shutil.copy("target/Mug/00001.jpg", "one")
    result = run("few", "one")
    assert len(result.predictions) == 1 and "too few" in repr(result)


def test_images_with_the_same_features_still_get_a_report(run):
    for i, name in enumerate(["same/a/1.png", "same/b/1.png"]):
        Path(name).parent.mkdir(parents=True)
        Image.new("RGB", (9 + i, 9), "red").save(name)
    assert "Do not trust" in repr(run("same", "same"))


def test_a_failed_run_leaves_the_output_alone(run, monkeypatch):
    run()
    before = snapshot("out")

    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("rslr.own.adapt.write_record", full_disk)
    with pytest.raises(OSError, match="No space"):
        run(seed=1)
    assert snapshot("out") == before


@pytest.mark.parametrize("locked", ["label_issues.csv", "report.html"])
def test_a_file_held_open_leaves_the_output_alone(run, monkeypatch, locked):
    Path("fixes.csv").write_text("path,label\nMug/00009.jpg,Pen\n")
    run(corrections="fixes.csv")
    before, rename = snapshot("out"), Path.rename

    def as_on_windows(path, destination):
        if path == Path("out", locked):
            raise PermissionError("in use by another process")
        return rename(path, destination)

    monkeypatch.setattr(Path, "rename", as_on_windows)
    with pytest.raises(PermissionError):
        run()
    assert snapshot("out") == before


@pytest.mark.parametrize(("has_links", "copies"), [(True, 1), (False, 3)])
def test_reruns_store_the_backbone_once_and_every_model_stays_whole(run, monkeypatch, has_links, copies):
    def refuse(*_):
        raise PermissionError("no hard links here")

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    for _ in range(3):
        labels = run().predictions.label.tolist()
    assert len({path.stat().st_ino for path in Path("out").rglob("backbone.safetensors")}) == copies
    assert all(path.stat().st_nlink == 1 for path in Path("out").rglob("*.csv"))
    for model in list(Path("out").rglob("model")):
        assert predict(model, "target", device="cpu", progress=False).label.tolist() == labels
        shutil.rmtree(model)


def test_predict_never_destroys_a_file(run):
    run()
    Path("notes.txt").write_text("\nafter a blank line")
    Path("labels.csv").write_text("path,label\n")
    Path("bad.jpg").touch()
    before = snapshot(".")
    for model, images, out, message in [
        ("out/model", "bad.jpg", "out/predictions.csv", "cannot be read"),
        ("source", "target", "out/predictions.csv", "not a whole rslr model"),
        ("out/model", "target", "labels.csv", "not a table of predictions"),
        ("out/model", "target", "notes.txt", "not a table of predictions"),
        ("out/model", "missing.jpg", "new.csv", "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            predict(model, images, out, progress=False)
    assert snapshot(".") == before


def test_predict_in_a_fresh_process_with_no_cache(run, monkeypatch):
    adapted = run().predictions.set_index("path")
    Path("out/model").rename("moved")
    monkeypatch.setenv("RSLR_CACHE", "empty")
    done = command("predict", "moved", "target/Mug/00001.jpg", "--device", "cpu")
    (row,) = csv.DictReader(done.stdout.splitlines())
    assert (row["path"], row["label"]) == ("target/Mug/00001.jpg", "Mug")
    assert float(row["confidence"]) == pytest.approx(adapted.confidence["Mug/00001.jpg"], abs=1e-3)


def test_the_command(run, tiny_backbone):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in tiny_backbone.items()]
    done = command("adapt", "source", "target", "--out", "out", "--target-labels", "target", *options)
    assert "Accuracy: 100.00%" in done.stdout, done.stderr


def test_the_commands_import_nothing_heavy():
    code = "import sys, rslr.cli.own; sys.exit(bool({'numpy', 'pandas', 'torch'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_papermill(run, papermill, tiny_backbone):
    code, screen = papermill("adapt.ipynb", source="source", target="target", **tiny_backbone)
    assert code == 0, screen
    assert len(rows_of("runs/source-to-target/predictions.csv")) == 32
