import shutil

import numpy as np
import pytest
from miniatures import COLOURS, write_domain

from rslr import Config
from rslr.datasets.benchmark import load_benchmark
from rslr.datasets.noise import damage_some
from rslr.errors import InputError
from rslr.runs.run import prepare
from rslr.runs.setup import build_problem


def load(**values):
    return load_benchmark(Config(**values))


def given_labels(benchmark):
    inputs = benchmark.inputs
    return {name: inputs.classes[label] for name, label in zip(inputs.source.names, inputs.noisy_labels, strict=True)}


def test_noise_is_seeded_apart_from_training(office_home):
    first = given_labels(load(task="Ar2Cl", seed=1))
    assert first == given_labels(load(task="Ar2Pr", seed=2, noise_seed=1, method="source_only"))
    assert first != given_labels(load(task="Ar2Cl", seed=2))


def test_mixed_noise_damages_source_images_only(office_home):
    clean, mixed = load(task="Ar2Cl", noise=0).inputs, load(task="Ar2Cl", noise=0.8, noise_type="mixed").inputs
    damaged = [not np.array_equal(clean.source.decode(i, 32), mixed.source.decode(i, 32)) for i in range(40)]
    assert 8 <= sum(damaged) <= 24
    assert damaged == [a != b for a, b in zip(clean.source.keys, mixed.source.keys, strict=True)]
    assert clean.target.keys == mixed.target.keys


@pytest.mark.parametrize("row", ["/mnt/data/Real_world/{} {} {}\n", "\ufeffC:\\My data\\Real World\\{} {} {}\r\n"])
def test_a_list_files_labels_get_no_noise(office_home, tmp_path, row):
    order = ["Pen", "Bike", "Alarm_Clock", "Mug"]
    rows = [(f"{name}/{i:05}.jpg", (k + (i == 0)) % 4, k) for k, name in enumerate(order) for i in range(5)]
    (tmp_path / "list.txt").write_text("".join(row.format(*values) for values in rows))
    benchmark = load(task="Rw2Ar", noise=0.9, source_list=tmp_path / "list.txt")
    assert given_labels(benchmark) == {path: order[label] for path, label, _ in rows}


def test_a_list_names_damaged_images_and_a_method_is_told_its_own_rates(office_home, tiny_backbone, tmp_path):
    rows = [
        f"Art/{name}/{i:05}{'_corrupted' * (i == 0)}.jpg {(k + (i > 1)) % 4} {k}\n"
        for k, name in enumerate(COLOURS)
        for i in range(5)
    ]
    (tmp_path / "list.txt").write_text("".join(rows))
    listed = prepare(Config(task="Ar2Cl", method="rda", source_list=tmp_path / "list.txt", **tiny_backbone))
    problem = build_problem(listed.benchmark.inputs, listed.config, listed.backbone)
    assert (problem.noise_rate, problem.damage_rate) == (0.6, 0.2)

    plain, images = load(task="Ar2Cl").inputs.source, listed.benchmark.inputs.source
    damaged = damage_some(plain, np.ones(len(plain), bool))
    for i, name in enumerate(images.names):
        expected = damaged if name.endswith("00000.jpg") else plain
        assert np.array_equal(images.decode(i, 32), expected.decode(plain.names.index(name), 32))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Art/Pen/00000.jpg 0\nArt/Pen/nothing.jpg 0", r"line 2: Art/Pen/nothing"),
        ("Clipart/Pen/00000.jpg 0", "not an image of the domain Art"),
        ("Art/Pen/00000.jpg", "line 1: expected"),
        ("Art/Pen/00000.jpg 7 0", "no class has the name or number '7'"),
        ("Art/Pen/00000.jpg 0\nArt/Pen/00001.jpg 1", "which class each number means"),
        ("\n", "no rows"),
    ],
)
def test_a_bad_list_is_refused(office_home, tmp_path, text, message):
    (tmp_path / "list.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        load(task="Ar2Cl", source_list=tmp_path / "list.txt")


@pytest.mark.parametrize("folder", ["Real World", "Office-Home/Real_World", "office_home/Real_world"])
def test_spellings_of_a_domain_and_classes_by_name(tmp_path, monkeypatch, folder):
    monkeypatch.setenv("RSLR_DATA", str(tmp_path))
    write_domain((tmp_path / folder).with_name("Art"), per_class=2)
    shutil.rmtree(write_domain(tmp_path / folder, per_class=2, seed=1) / "Bike")
    benchmark = load(task="Ar2Rw")
    assert benchmark.inputs.classes == list(COLOURS) and not benchmark.official
    assert [benchmark.inputs.classes[k] for k in benchmark.truth.test] == [
        n.split("/")[0] for n in benchmark.test.names
    ]


def test_label_shift(office_home):
    truth = load(task="Ar2Cl", source_imbalance=5, target_imbalance=5).truth
    source, target = np.bincount(truth.source), np.bincount(truth.target)
    assert sorted(source) == [2, 3, 6, 10] and target[source.argsort()].tolist() == [10, 6, 3, 2]
    assert len(set(load(task="Ar2Cl", missing_classes=0.5).truth.test)) == 2


def test_missing_data_names_the_fix():
    with pytest.raises(InputError, match=r"(?s)office31 is not in .*gatech.*RSLR_DATA"):
        load(task="D2A")


def test_a_damaged_digit_file_is_named(syn_digits, tmp_path, monkeypatch):
    file = shutil.copytree(syn_digits / "MNIST", tmp_path / "MNIST") / "raw" / "train-images-idx3-ubyte"
    file.write_bytes(file.read_bytes()[:-5])
    monkeypatch.setenv("RSLR_DATA", str(tmp_path))
    with pytest.raises(InputError, match="train-images-idx3-ubyte is damaged"):
        load(task="M2U")


def test_real_office31_with_a_published_list(real_data):
    real_data("office31")
    file = real_data("lists/office31/dslr_uniform_noisy_0.4.txt")
    benchmark = load(task="D2A", source_list=file)
    assert benchmark.official and (len(benchmark.inputs.source), len(benchmark.test)) == (498, 2817)
    wrong = sum(line.split()[-1] != line.split()[-2] for line in file.read_text().splitlines())
    assert (benchmark.inputs.noisy_labels != benchmark.truth.source).sum() == wrong


def test_real_usps_and_mnist(real_data):
    real_data("usps.bz2"), real_data("MNIST")
    benchmark = load(task="U2M", source_size=0)
    assert benchmark.official and len(benchmark.test) == 10_000
    assert np.bincount(benchmark.truth.source)[:2].tolist() == [1194, 1005]
