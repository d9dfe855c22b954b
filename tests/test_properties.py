"""Seeded properties of noise, division, selection, batching, augmentation and tables, down to empty and tiny sets."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch

from rslr.algorithm.division import fit_mixture
from rslr.algorithm.labelling import propose_by_agreement
from rslr.algorithm.rebalancing import select
from rslr.base.csv_files import from_field, write_csv
from rslr.datasets.noise import flip_labels
from rslr.images.views import N_DRAWS, strong_view, weak_view
from rslr.settings import RSLRSettings
from rslr.training import batches

SIZES = [0, 1, 2, 3, 17, 400]


@pytest.fixture(params=range(4))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.mark.parametrize("n", SIZES)
def test_noise_at_its_extremes(n, rng):
    k = int(rng.integers(2, 70))
    labels = rng.integers(k, size=n)
    assert np.array_equal(flip_labels(labels, k, rate=0, pair=False, rng=rng), labels)
    assert np.array_equal(flip_labels(labels, k, rate=1, pair=True, rng=rng), (labels + 1) % k)
    flipped = flip_labels(labels, k, rate=1, pair=False, rng=rng)
    assert (flipped != labels).all() and set(flipped) <= set(range(k))


def test_symmetric_noise_spreads_evenly(rng):
    rate = rng.uniform(0.1, 0.9)
    shares = np.bincount(flip_labels(np.zeros(40_000, int), 5, rate=rate, pair=False, rng=rng)) / 40_000
    assert shares == pytest.approx([1 - rate, *[rate / 4] * 4], abs=0.01)


@pytest.mark.parametrize("n", SIZES)
def test_clean_probability_never_rises_with_the_loss(n, rng):
    for losses in (rng.exponential(size=n), rng.integers(2, size=n) * 5.0, np.ones(n), 1e6 * (np.arange(n) > 0)):
        w = fit_mixture(losses).clean_probs
        assert w.shape == (n,) and ((w >= 0) & (w <= 1)).all()
        assert (np.diff(w[losses.argsort()]) <= 1e-9).all()
        assert fit_mixture(3 * losses + 2).clean_probs == pytest.approx(w, abs=1e-6)


@pytest.mark.parametrize("clean_share", [0.05, 0.2, 0.6, 0.95])
def test_division_finds_two_separate_groups_of_any_size(clean_share, rng):
    clean_mask = rng.random(600) < clean_share
    losses = rng.normal(np.where(clean_mask, 0.5, 4), 0.25)
    assert np.mean((fit_mixture(losses).clean_probs > 0.6) == clean_mask) > 0.99


@pytest.mark.parametrize("n", SIZES)
def test_selection_equals_a_plain_loop(n, rng):
    k, gamma = int(rng.integers(2, 9)), rng.random()
    labels, confidence = rng.choice(k, n, p=rng.dirichlet(np.ones(k))), rng.random(n).round(1)
    ranked = sorted(range(n), key=lambda i: -confidence[i])
    balanced = [i for c in range(k) for i in [i for i in ranked if labels[i] == c][: int(gamma * n / k) + 1]]
    assert select(labels, confidence, gamma, k, RSLRSettings(rebalance=True)).tolist() == sorted(balanced)
    overall = select(labels, confidence, gamma, k, RSLRSettings(rebalance=False))
    assert overall.tolist() == sorted(ranked[: int(gamma * n)])
    shares = [i for c in range(k) for i in [i for i in ranked if labels[i] == c][: int(gamma * sum(labels == c)) + 1]]
    within = select(labels, confidence, gamma, k, RSLRSettings(rebalance=False, rank_within_class=True))
    assert within.tolist() == sorted(shares)


@pytest.mark.parametrize("n", SIZES)
def test_a_view_agrees_with_itself_and_not_with_its_negative(n, rng):
    logits = torch.tensor(rng.normal(size=(n, 4)))
    assert propose_by_agreement(logits, logits).passed_mask.sum() == n
    assert propose_by_agreement(logits, -logits).passed_mask.sum() == 0


@pytest.mark.parametrize("n", SIZES)
def test_a_pass_covers_every_sample_and_has_no_batch_of_one(n):
    drawn = batches(torch.arange(n) + 5, 16, -(-n // 16))
    assert set(drawn.flatten().tolist()) == set(range(5, n + 5))
    assert drawn.shape[1] != 1


def test_each_image_gets_its_own_augmentation(rng):
    same = torch.tensor(rng.integers(256, size=(1, 3, 40, 40), dtype=np.uint8)).expand(64, -1, -1, -1)
    before, draws = same.clone(), torch.tensor(rng.random((64, N_DRAWS), np.float32))
    views = strong_view(same, draws, size=32, mirror=True)
    assert views.shape == (64, 3, 32, 32) and len(views.unique(dim=0)) >= 62
    assert torch.equal(same, before)


def test_digits_are_never_mirrored(rng):
    ramp = torch.arange(32, dtype=torch.uint8).expand(64, 3, 32, 32)
    draws = torch.tensor(rng.random((64, N_DRAWS), np.float32))
    rising = [
        (v[:, 0, 0, 16] > v[:, 0, 0, 15]).sum() for v in (weak_view(ramp, draws, size=32, mirror=m) for m in (0, 1))
    ]
    assert rising[0] == 64 and 16 < rising[1] < 48


def test_any_text_survives_a_table(rng):
    texts = ["".join(rng.choice(list("a1.,\"'=+-@ \t\r\n"), rng.integers(1, 5))) for _ in range(300)]
    write_csv(Path("table.csv"), ("text", "number"), [(text, "-1") for text in texts])
    with Path("table.csv").open(newline="") as file:
        _, *rows = csv.reader(file)
    assert [(from_field(text), number) for text, number in rows] == [(text, "-1") for text in texts]
    assert not any(text.startswith(("=", "@", "+a", "-a")) for text, _ in rows)
