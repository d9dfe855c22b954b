"""The wider study of RSLR+: its situations, its records and its tables."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rslr import Config
from rslr.paper.grids import narrow
from rslr.paper.jobs import Records
from rslr.paper.reproducing import reproduce
from rslr.paper.situations import SITUATIONS, USUAL
from rslr.paper.studies import plus_collections
from rslr.paper.trials import read_pair, run_trials, set_up
from rslr.runs.setup import resolve


@pytest.fixture
def pair(office_home, tiny_image_text):
    return read_pair(resolve(Config(task="Ar2Cl", method="names", noise=0, **tiny_image_text)), 40, copies=True)


def test_a_lost_class_takes_its_name_along(pair):
    trial = set_up(pair, SITUATIONS["Unknown classes"], 0)
    (lost,) = set(pair.target_labels[trial.target_labels == -1])
    assert trial.problem.n_classes == 3 and set(trial.problem.noisy_labels.tolist()) == {0, 1, 2}
    assert np.array_equal(trial.problem.name_weights, np.delete(pair.problem.name_weights, lost, 0))


def test_a_copy_is_near_its_original_and_shares_its_label(pair):
    problem = set_up(pair, SITUATIONS["Near-duplicates"], 0).problem
    first, second = problem.source.view(problem.source_idx, "plain").chunk(2)
    assert problem.noisy_labels[:40].equal(problem.noisy_labels[40:])
    assert (first - second).norm(dim=1).min() > 0 and (first - second).norm() < (first - second.roll(1, 0)).norm() / 2


def test_wrong_labels_follow_the_situation_and_the_seed(pair):
    clean, heavy, again = (
        set_up(pair, SITUATIONS[name], seed) for name, seed in [("Clean", 0), ("Heavy", 0), ("Heavy", 1)]
    )
    assert not clean.wrong_mask.any() and 0.4 < heavy.wrong_mask.mean() < 0.8
    assert np.array_equal(heavy.wrong_mask, heavy.problem.noisy_labels.numpy() != pair.source.labels)
    assert not np.array_equal(heavy.wrong_mask, again.wrong_mask)


@pytest.mark.parametrize("sees_target", [True, False])
def test_a_record_has_each_situation_and_seed(office_home, tiny_backbone, sees_target):
    record = run_trials("Ar2Cl", 40, [0, 1], sees_target, method="rslr_plus", **tiny_backbone)
    assert all(len(record[name]["accuracy"]) == 2 for name in SITUATIONS)
    assert min(record["Clean"]["accuracy"]) > 90 and "f1" in record[USUAL] and "f1" not in record["Clean"]
    assert ("unknown_found" in record["Unknown classes"]) == sees_target


def fill(study, accuracy):
    for job in study.measurements:
        scores = {"accuracy": [accuracy(job.arguments)] * 3, "confidence": [90] * 3}
        record = {"format": 1, **job.described, "official_data": True, **dict.fromkeys(SITUATIONS, scores)}
        Records(Path("results")).write(job, record)


def row(page, title, name):
    table = page.split(f"**{title}")[1].split("**")[1]
    return next(line for line in table.splitlines() if line.startswith(f"| {name} |")).split(" | ")[3]


def test_the_tables_give_the_mean_and_the_worst_case():
    def accuracy(about):
        return 70 if about["method"] == "logistic" else 25 if about["task"] == "Art2Photo" else 80

    fill(plus_collections(), accuracy)
    page = repr(reproduce("plus_collections", train=False))
    assert row(page, "Mean of all pairs, by noise", "rslr_plus") == "75.0 ± 0.0"
    assert row(page, "Mean of the pairs not tuned on, by noise", "rslr_plus") == "69.0 ± 0.0"
    assert row(page, "The worst pair, by noise", "rslr_plus") == "25.0 ± 0.0"
    assert row(page, "The least lead over logistic regression on any pair, by noise", "rslr_plus") == "-45.0 ± 0.0"
    assert row(page, "Mean confidence less accuracy", "logistic") == "20.0 ± 0.0"
    assert all(Path(f"results/tables/plus_collections.{suffix}").exists() for suffix in ("md", "csv", "tex"))


def test_no_mean_is_given_while_a_pair_is_missing():
    study = plus_collections()
    fill(
        replace(study, measurements=[job for job in study.measurements if job.arguments["task"] != "A2W"]), lambda _: 80
    )
    page = repr(reproduce("plus_collections", train=False))
    assert "Mean of all pairs" not in page and "The worst pair" not in page and "not tuned on" in page


def test_trials_are_chosen_by_method_and_task():
    (study,) = narrow([plus_collections()], methods="names,skada", tasks="A2W")
    assert [job.name for job in study.measurements] == ["collections/A2W-1000-skada", "collections/A2W-1000-names"]
