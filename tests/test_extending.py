"""Variants, tasks and noise models from outside the package."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from miniatures import write_domain

import rslr
from rslr import RSLR, Config, Labelled, Noise, Task, run
from rslr.datasets.benchmark import load_benchmark
from rslr.errors import InputError, TrainingError
from rslr.images.decoding import from_array
from rslr.paper.jobs import Records
from rslr.paper.reproducing import reproduce
from rslr.settings import BudgetSettings

COMMAND = Path(sys.executable).with_name("rslr")
MINE = """
import numpy as np
import rslr
from rslr.images.decoding import from_array

def read(domain):
    labels = np.arange(24) % 2
    pixels = np.random.default_rng(len(domain)).integers(100, size=(24, 8, 8, 3)) + 150 * labels[:, None, None, None]
    return rslr.Labelled(from_array(domain, pixels.astype(np.uint8)), np.array(["dark", "light"])[labels])

def first_few(source, n_classes, rate, rng):
    return source.with_labels((source.labels + (np.arange(len(source.labels)) < 6)) % n_classes)

SHADES = rslr.Task("shades", "shades", "a", "bb", read=read)
FIRST = rslr.Noise("first", first_few)
FLAT = rslr.RSLR.variant("flat", gamma=lambda epoch, settings: 0.25)
"""
SHORT = {"warmup_epochs": 1, "epochs": 1}


@pytest.fixture
def mine(tmp_path, monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delitem(sys.modules, "mine", raising=False)


@pytest.fixture
def command(tiny_backbone):
    def call(*words):
        network = [
            "--backbone",
            tiny_backbone["backbone"],
            "--image-size",
            "32",
            "--epochs",
            "1",
            "--warmup-epochs",
            "1",
        ]
        done = subprocess.run([COMMAND, *words, *network], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return call


@pytest.fixture
def folders():
    for seed, name in enumerate(["my photos/train", "my photos/test"]):
        write_domain(Path(name), seed=seed)
    return {"source": "my photos/train", "target": "my photos/test"}


def test_all_three_kinds_reach_workers_and_get_records_of_their_own(mine, command):
    options = "--methods rslr,mine:FLAT --tasks mine:SHADES --noise-type mine:FIRST --seeds 0 --workers 2"
    screen = command("reproduce", "noise_rate", *options.split())
    records = Records(Path("results")).everything()
    assert len(records) == 10 and {name.partition("/")[0] for name in records} == {"shades"}
    assert len({record["identity"] for record in records.values()}) == 10
    assert {record["realised_noise"] for record in records.values()} == {0.25}
    assert "| mine:FLAT | frozen | 1 |" in screen and "(only shades)" in screen
    assert sorted(path.name for path in Path("results").iterdir()) == ["README.md", "custom", "records"]


def test_a_variant_keeps_all_of_its_parent_and_has_its_own_identity(office_home, tiny_backbone):
    rslr.register(RSLR.variant("same"))
    parent, variant = (
        run(Config(task="Ar2Cl", method=m, **tiny_backbone, **SHORT), progress=False) for m in ("rslr", "same")
    )
    np.testing.assert_array_equal(parent.fitted.probs, variant.fitted.probs)
    assert parent.record["identity"] != variant.record["identity"] and parent.folder != variant.folder
    for task in ("U2M", "D2A"):
        assert (
            Config(task=task, method="same", preset="authors").settings == Config(task=task, preset="authors").settings
        )
    assert replace(RSLR, revision=99).variant("same").revision != RSLR.variant("same").revision


@pytest.mark.parametrize(
    ("setting", "chosen", "first", "second"),
    [
        ("method", "chosen_method", RSLR.variant("twin"), RSLR.variant("twin", revision=2)),
        ("task", "chosen_task", Task("twin", "x", "a", "b"), Task("twin", "x", "b", "a")),
        ("noise_type", "chosen_noise", Noise("twin", print), Noise("twin", repr)),
    ],
)
def test_a_config_keeps_its_object_when_another_takes_the_name(setting, chosen, first, second):
    early, late = Config(**{setting: first}), Config(**{setting: second})
    assert getattr(replace(early, seed=1), chosen) is first and getattr(late, chosen) is second
    assert getattr(replace(early, **{setting: second}), chosen) is second
    assert early != late and repr(early) == f"Config({setting}='twin')"


def test_a_subclass_of_method_can_be_registered():
    class Mine(rslr.Method):
        pass

    method = rslr.register(Mine("subclassed", print))
    assert Config(method="subclassed").chosen_method is method


def test_a_method_cannot_silently_go_without_strong_views(office_home, tiny_backbone):
    rslr.register(replace(RSLR, name="weakened", strong_views=False))
    with pytest.raises(TrainingError, match="strong_views=True"):
        run(Config(task="Ar2Cl", method="weakened", **tiny_backbone, **SHORT), progress=False)


def test_a_variant_refuses_an_unknown_part_or_unrelated_settings():
    with pytest.raises(InputError, match="Did you mean 'divide'"):
        RSLR.variant("mine", devide=print)
    with pytest.raises(InputError, match="subclass of RSLRSettings"):
        RSLR.variant("mine", settings=BudgetSettings)


def test_two_folders_are_a_benchmark_and_their_paths_stay_out_of_the_record(folders, command):
    screen = command(
        "run", "--source", folders["source"], "--target", folders["target"], "--noise", "1", "--out", "out"
    )
    text = Path("out/record.json").read_text()
    assert screen.startswith("train2test, rslr") and '"realised_noise": 1.0' in text and "my photos" not in text


def test_folders_of_the_same_name_elsewhere_replace_no_record(folders, tiny_backbone):
    overrides = {"backbone": tiny_backbone["backbone"], "image_size": 32}
    write_domain(Path("other/train"), seed=2), write_domain(Path("other/test"), seed=3)
    for pair in (folders, {"source": "other/train", "target": "other/test"}):
        report = reproduce("table7", methods="source_only", seeds=0, overrides=overrides, **pair)
        assert repr(report.sweep) == "1 ran" and "| Seeds | train2test | Avg |" in repr(report)
    assert len(Records(Path("results")).everything()) == 2 and not Path("results/earlier").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": None}, "Give both"),
        ({"target": "nowhere"}, "nowhere is not a folder"),
        ({"task": "D2A"}, "either a task"),
    ],
)
def test_a_bad_pair_of_folders_is_refused(folders, settings, message):
    with pytest.raises(InputError, match=message):
        Config(**folders | settings)


def test_domains_without_a_common_class_are_refused(folders):
    for folder in Path(folders["target"]).iterdir():
        folder.rename(folder.with_name(f"{folder.name}_x"))
    with pytest.raises(InputError, match="share no class"):
        load_benchmark(Config(**folders))


def test_a_task_without_a_reader_is_looked_for_under_the_data_folder(folders, monkeypatch):
    monkeypatch.setenv("RSLR_DATA", ".")
    rslr.register(Task("mine", "my photos", "train", "test")), rslr.register(Task("lost", "my photos", "train", "val"))
    assert load_benchmark(Config(task="mine")).fingerprint() == load_benchmark(Config(**folders)).fingerprint()
    with pytest.raises(InputError, match="val is not a folder"):
        load_benchmark(Config(task="lost"))


def test_given_labels_get_no_noise_and_one_record_whatever_the_rate():
    def read(domain):
        images = from_array(domain, np.arange(4, dtype=np.uint8).reshape(4, 1, 1))
        return Labelled(images, ["a", "a", "b", "b"], given=["a", "a", "b", "other"])

    rslr.register(Task("people", "people", "x", "y", read, given_labels=True))
    benchmark = load_benchmark(Config(task="people", noise=0.9))
    assert benchmark.inputs.classes == ["a", "b", "other"] and benchmark.inputs.listed_rates == (0.25, 0)
    assert Config(task="people", noise=0.9).as_dict() == Config(task="people", noise_type="pair").as_dict()


@pytest.mark.parametrize(
    "corrupt",
    [lambda source, *_: source.labels, lambda source, n_classes, *_: source.with_labels(source.labels + n_classes)],
)
def test_a_noise_model_that_returns_the_wrong_thing_is_named(corrupt):
    rslr.register(Noise("broken", corrupt))
    with pytest.raises(InputError, match="noise model broken must return"):
        load_benchmark(Config(noise_type="broken", source_size=20))


def test_a_noise_model_cannot_change_the_truth():
    rslr.register(Noise("in_place", lambda source, *_: source.labels.fill(0) or source))
    benchmark = load_benchmark(Config(noise_type="in_place", source_size=50))
    assert not benchmark.inputs.noisy_labels.any() and benchmark.truth.source.any()


@pytest.mark.parametrize("rate", [0, 0.2, 0.8])
def test_instance_noise_has_the_rate_that_was_asked_for(rate):
    benchmark = load_benchmark(Config(noise_type="instance", noise=rate, source_size=500))
    assert np.mean(benchmark.inputs.noisy_labels != benchmark.truth.source) == pytest.approx(rate, abs=0.01)


@pytest.mark.parametrize("options", [{"tasks": "here"}, {"overrides": {"noise_type": "here"}}])
def test_workers_refuse_what_is_registered_in_this_process_only(options):
    rslr.register(Task("here", "here", "a", "b")), rslr.register(Noise("here", print))
    with pytest.raises(InputError, match="here is registered in this process only"):
        reproduce("table7", workers=2, device="cpu", **options)


@pytest.mark.parametrize(
    ("folder", "task", "wrong"),
    [
        ("aerial", "aid2rsscn7", 0),
        ("blood", "jiangxi2barcelona", 0),
        ("cifar10n", "cifar10n", 0),
        ("cifar10n", "cifar10n_worst", 0.4),
    ],
)
def test_the_further_data_sets_load(real_data, folder, task, wrong):
    real_data(folder)
    benchmark = load_benchmark(Config(task=task, noise=0))
    assert benchmark.official
    assert np.mean(benchmark.inputs.noisy_labels != benchmark.truth.source) == pytest.approx(wrong, abs=0.02)


@pytest.mark.parametrize("labels", [[0, np.nan], ["a", None], ["a", ""], pd.Series(["a", None], dtype="string")])
def test_a_blank_label_is_refused_and_never_becomes_a_class(labels):
    with pytest.raises(InputError, match=r"1 image\(s\) have no value in labels, such as x/1"):
        Labelled(from_array("x", np.zeros((2, 1, 1), np.uint8)), labels)


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_a_misspelt_view_is_refused(office_home, tiny_backbone, mode):
    typo = RSLR.variant("typo", test=lambda logits_of, settings: logits_of("weka"))
    with pytest.raises(InputError, match="Unknown view 'weka'"):
        run(Config(task="Ar2Cl", method=typo, mode=mode, **tiny_backbone, **SHORT), progress=False)


def test_objects_stand_for_their_names_and_rows_that_cannot_run_are_left_out():
    assert Config(method=RSLR, task=Task("mine", "a", "b", "c")) == Config(task="mine")
    small = {"source_size": 40, "target_size": 40, "noise_type": Noise("none", lambda source, *_: source), **SHORT}
    report = reproduce("noise_rate", tasks="demo", methods=RSLR.variant("same"), overrides=small)
    assert repr(report.sweep) == "5 ran" and "| same |" in repr(report) and "rslr_plus" not in repr(report)
