"""RSLR+ on arrays: what it estimates, and the awkward inputs that it must survive."""

from dataclasses import fields

import numpy as np
import pytest
from safetensors.numpy import load, save
from sklearn.datasets import load_digits, make_blobs
from sklearn.linear_model import LogisticRegression

from rslr.errors import InputError
from rslr.plus import graphs
from rslr.plus.embedding import embed
from rslr.plus.model import fit_plus, predict_proba
from rslr.plus.numerics import one_hot, toy_domains, unit_rows
from rslr.plus.proportions import label_shift_bias
from rslr.plus.settings import PlusSettings


def accuracy(probs, labels):
    return np.mean(probs.argmax(axis=1) == labels)


def fit_toy(toy, **options):
    return fit_plus(toy.x_s, one_hot(toy.noisy_labels, toy.true_labels.max() + 1), toy.x_t, **options)


@pytest.fixture(scope="module")
def toy():
    return toy_domains([50] * 6, [50] * 6, width=24)


@pytest.fixture(scope="module")
def fit(toy):
    return fit_toy(toy)


def test_finds_the_wrong_labels_and_adapts(toy, fit):
    wrong = toy.noisy_labels != toy.true_labels
    assert np.mean(fit.issue_mask == wrong) > 0.98
    assert fit.issue_scores[fit.issue_mask].min() >= 0.5
    assert fit.noise_rate == pytest.approx(wrong.mean(), abs=0.02)
    assert fit.has_signal and fit.adapted
    assert accuracy(fit.target_probs, toy.target_labels) > 0.97


def test_pair_noise_shows_in_the_transition_matrix():
    toy = toy_domains([60] * 8, [30] * 8, pair=True, width=24)
    fit = fit_toy(toy)
    assert np.roll(fit.transitions, -1, axis=1).diagonal().mean() == pytest.approx(0.4, abs=0.05)
    assert np.allclose(fit.transitions.sum(axis=1), 1)
    assert accuracy(fit.target_probs, toy.target_labels) > 0.97


def test_a_noisy_class_among_clean_ones_gets_its_own_rate():
    toy = toy_domains([150] * 5, [0] * 5, noise=0, width=24)
    labels = np.where(np.arange(750) < 60, 1 + np.arange(750) % 4, toy.true_labels)
    fit = fit_plus(toy.x_s, one_hot(labels, 5))
    assert fit.transitions.diagonal() == pytest.approx([0.6, 1, 1, 1, 1], abs=0.08)
    assert np.mean(fit.issue_mask == (labels != toy.true_labels)) > 0.99


def test_a_large_class_is_not_cut_up_to_even_the_sizes():
    toy = toy_domains([900] + [15] * 9, [0] * 10, noise=0.2, spread=0.7, width=24)
    right = fit_toy(toy).refined_labels == toy.true_labels
    assert right[:900].mean() > 0.98 and right[900:].mean() > 0.9


def test_one_trusted_label_names_its_whole_class():
    toy = toy_domains([8] * 30, [0] * 30, noise=0.9, spread=0.5)
    trusted = np.arange(240) % 8 == 0
    votes = one_hot(np.where(trusted, toy.true_labels, toy.noisy_labels), 30)
    assert accuracy(fit_plus(toy.x_s, votes).posteriors, toy.true_labels) < 0.7
    assert accuracy(fit_plus(toy.x_s, votes, trusted=trusted).posteriors, toy.true_labels) > 0.9


def test_trusted_labels_undo_a_swap_of_two_small_classes():
    toy = toy_domains([12] * 6, [20] * 6, noise=0, gap=0.3, spread=0.5)
    trusted = (toy.true_labels < 2) & (np.arange(72) % 12 < 4)
    labels = np.where((toy.true_labels < 2) & ~trusted, 1 - toy.true_labels, toy.true_labels)
    fit = fit_plus(toy.x_s, one_hot(labels, 6), toy.x_t, trusted=trusted)
    assert np.array_equal(fit.refined_labels, toy.true_labels)


def test_missing_classes_are_not_filled_up():
    toy = toy_domains([40] * 8, [80] * 4 + [0] * 4, width=24)
    estimated, forced = fit_toy(toy), fit_toy(toy, settings=PlusSettings(estimate_proportions=False))
    assert estimated.target_proportions[4:].sum() < 0.02
    assert accuracy(estimated.target_probs, toy.target_labels) > 0.97
    assert accuracy(forced.target_probs, toy.target_labels) < 0.8


@pytest.mark.parametrize("seed", range(3))
def test_pure_noise_is_reported_and_earns_no_confidence(toy, seed):
    fit = fit_plus(toy.x_s, one_hot(np.random.default_rng(seed).integers(6, size=300), 6), toy.x_t)
    assert not fit.has_signal
    assert fit.target_probs.max(axis=1).mean() < 0.4


def test_clean_labels_without_a_gap_match_logistic_regression():
    x, y = load_digits(return_X_y=True)
    fit = fit_plus(x[::2], one_hot(y[::2], 10), x[1::2])
    baseline = LogisticRegression().fit(x[::2] / 16, y[::2]).score(x[1::2] / 16, y[1::2])
    assert not fit.adapted and fit.issue_mask.mean() < 0.01
    assert accuracy(fit.target_probs, y[1::2]) > baseline - 0.01


def test_a_gap_that_is_mostly_an_offset_is_still_adapted_to():
    toys = [toy_domains([40] * 5, [60, 40, 40, 20, 20], noise=0.3, spread=1.5, seed=seed) for seed in range(8)]
    assert np.mean([accuracy(fit_toy(toy).target_probs, toy.target_labels) for toy in toys]) > 0.82


def test_many_classes_in_two_dimensions():
    grid = [(6 * row, 6 * column) for row in range(3) for column in range(3)]
    x, y = make_blobs(900, centers=grid, random_state=0)
    for settings in (PlusSettings(), PlusSettings(detect_gap=False)):
        fit = fit_plus(x[::2], one_hot(y[::2], 9), x[1::2] + 20, settings=settings)
        assert accuracy(fit.target_probs, y[1::2]) > 0.95


def test_unseen_rows_do_as_well_and_confidence_is_not_inflated():
    toy = toy_domains([60] * 8, [250] * 8, spread=1.4)
    fit = fit_plus(toy.x_s, one_hot(toy.noisy_labels, 8), toy.x_t[::2])
    probs = predict_proba(fit.arrays, toy.x_t[1::2])
    unseen = accuracy(probs, toy.target_labels[1::2])
    assert unseen > accuracy(fit.target_probs, toy.target_labels[::2]) - 0.02
    # Overlapping Gaussians are the case where the estimate of the accuracy is most modest.
    confidence = probs.max(axis=1)
    assert unseen - 0.2 < confidence.mean() < unseen + 0.02
    assert accuracy(probs[confidence > 0.9], toy.target_labels[1::2][confidence > 0.9]) > 0.95


def test_saved_arrays_predict_the_same_even_for_one_row(toy, fit):
    arrays = load(save(fit.arrays))
    assert np.array_equal(predict_proba(arrays, toy.x_t), fit.target_probs)
    assert np.allclose(predict_proba(arrays, toy.x_t[7:8]), fit.target_probs[7], atol=1e-5)
    assert np.allclose(np.linalg.norm(embed(arrays, toy.x_s, domain="source"), axis=1), 1, atol=1e-5)


def test_row_order_does_not_matter(toy, fit):
    source, target = (np.random.default_rng(seed).permutation(300) for seed in (0, 1))
    shuffled = fit_plus(toy.x_s[source], one_hot(toy.noisy_labels[source], 6), toy.x_t[target])
    assert np.array_equal(shuffled.posteriors, fit.posteriors[source])
    assert np.allclose(shuffled.target_probs, fit.target_probs[target], atol=1e-5)


def test_trusted_labels_are_kept(toy, fit):
    trusted = fit.issue_mask & (np.arange(300) % 10 == 0)
    refit = fit_toy(toy, trusted=trusted)
    assert trusted.sum() > 5
    assert np.array_equal(refit.refined_labels[trusted], toy.noisy_labels[trusted])
    assert not refit.issue_mask[trusted].any() and not refit.issue_scores[trusted].any()


def test_correcting_the_plainest_errors_does_not_hide_the_rest():
    toy = toy_domains([16] * 30, [0] * 30, spread=0.7, width=24)
    trusted = np.isin(np.arange(480), np.argsort(-fit_toy(toy).issue_scores)[:80])
    labels = np.where(trusted, toy.true_labels, toy.noisy_labels)
    fit = fit_plus(toy.x_s, one_hot(labels, 30), trusted=trusted, labels_before=toy.noisy_labels)
    wrong = labels != toy.true_labels
    assert fit.issue_mask[wrong].mean() > 0.92
    assert fit.noise_rate == pytest.approx(wrong.mean(), abs=0.04)


def test_every_vote_counts():
    draws = toy_domains([80] * 4, [0] * 4, spread=3)
    rng = np.random.default_rng(1)
    votes = [one_hot((draws.true_labels + rng.choice(4, 320, p=[0.7, 0.1, 0.1, 0.1])) % 4, 4) for _ in range(5)]
    one, five = fit_plus(draws.x_s, votes[0]), fit_plus(draws.x_s, sum(votes))
    assert accuracy(five.posteriors, draws.true_labels) > accuracy(one.posteriors, draws.true_labels) + 0.1
    assert five.noise_rate == pytest.approx(0.3, abs=0.03)


def test_unlabelled_rows_get_a_label_and_no_flag(toy):
    votes = one_hot(toy.noisy_labels, 6)
    votes[::3] = 0
    fit = fit_plus(toy.x_s, votes, toy.x_t)
    assert accuracy(fit.posteriors[::3], toy.true_labels[::3]) > 0.95
    assert not fit.issue_mask[::3].any() and not fit.issue_scores[::3].any()


def test_classes_with_no_row_or_few():
    toy = toy_domains([40, 0, 40, 1, 40, 3], [20, 0, 20, 20, 20, 20], noise=0, gap=0.3, spread=0.5)
    fit = fit_toy(toy)
    assert not fit.issue_mask.any()
    assert not fit.target_probs[:, 1].any()
    assert accuracy(fit.target_probs, toy.target_labels) > 0.95


def test_a_copy_under_another_label_is_flagged():
    toy = toy_domains([20] * 3, [0] * 3, noise=0, spread=0.5)
    fit = fit_plus(np.vstack([toy.x_s, toy.x_s[:1]]), one_hot(np.append(toy.true_labels, 2), 3))
    assert np.flatnonzero(fit.issue_mask).tolist() == [60]


def test_strangers_are_flagged():
    toy = toy_domains([60] * 4 + [0], [60] * 4 + [15], gap=0.3, spread=0.5, width=64)
    fit, stranger = fit_toy(toy), toy.target_labels == 4
    assert fit.novelty_mask[stranger].all() and fit.novelty_mask[~stranger].mean() < 0.1


@pytest.mark.parametrize("detect_gap", [True, False])
@pytest.mark.parametrize(
    ("n_source", "n_target", "width", "scale"),
    [(2, 1, 1, 1), (2, 2, 900, 1), (3, 0, 4, 1), (9, 5, 3, 0), (30, 30, 5, 1e30), (30, 30, 5, 1e-30)],
)
@pytest.mark.filterwarnings("error")
def test_tiny_constant_and_extreme_inputs(n_source, n_target, width, scale, detect_gap):
    rng = np.random.default_rng(0)
    x_s, x_t = scale * rng.normal(size=(n_source, width)), scale * rng.normal(size=(n_target, width))
    fit = fit_plus(x_s, one_hot(np.arange(n_source) % 2, 2), x_t, settings=PlusSettings(detect_gap=detect_gap))
    for probs in (fit.posteriors, predict_proba(fit.arrays, x_s), fit.target_proportions[None]):
        assert np.allclose(probs.sum(axis=1), 1, atol=1e-5)
    assert not fit.has_signal


@pytest.mark.parametrize("switch", [spec.name for spec in fields(PlusSettings) if spec.default is True])
def test_each_switch_changes_the_result(switch):
    gap = 0 if switch == "detect_gap" else 1.5
    toy = toy_domains([30] * 5, [60, 40, 40, 20, 20], pair=True, gap=gap, spread=1.5)
    ablated = fit_toy(toy, settings=PlusSettings(**{switch: False}))
    assert 1e-3 < np.abs(ablated.target_probs - fit_toy(toy).target_probs).max() <= 1


def test_the_search_by_buckets_copes_with_copies(monkeypatch):
    monkeypatch.setattr(graphs, "EXACT_ROWS", 100)
    monkeypatch.setattr(graphs, "BUCKET_ROWS", 20)
    z = np.repeat(unit_rows(toy_domains([100] * 3, [0] * 3).x_s), [300] + [1] * 299, axis=0)
    idx, cosines = graphs.nearest(z, z, 5)
    assert np.allclose(cosines, np.einsum("id,ikd->ik", z, z[idx]), atol=1e-5)
    assert np.mean(cosines[:, 0] > 0.9999) > 0.95


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x_s": np.full((4, 2), np.nan)}, "source has NaN or infinity in 4 rows"),
        ({"x_s": np.ones(4)}, r"shape \(rows, features\)"),
        ({"x_s": [["a", "b"]] * 4}, "array of numbers"),
        ({"x_t": np.ones((4, 3))}, "target has 3 features, but the source has 2"),
        ({"votes": np.ones((3, 2))}, "4 source rows"),
        ({"votes": -np.ones((4, 2))}, "not negative"),
        ({"votes": one_hot(np.zeros(4), 2)}, "at least two classes"),
        ({"labels_before": np.zeros(3)}, r"earlier labels must have the shape \(4,\)"),
        ({"trusted": np.array([0, 1])}, "4 booleans"),
        ({"trusted": np.ones(4, bool)}, "row 3 is trusted but has no label"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    good = {"x_s": np.eye(4, 2), "votes": one_hot(np.array([0, 1, 1, -1]), 2)}
    with pytest.raises(InputError, match=message):
        fit_plus(**good | change)


def test_a_class_that_the_source_barely_has_cannot_swallow_the_target():
    probs = np.tile([[0.9, 0.099, 0.001], [0.099, 0.9, 0.001]], (200, 1))
    bias = label_shift_bias(probs, np.array([0.5, 0.5, 0.0]))
    assert (np.log(probs) + bias).argmax(axis=1).tolist() == [0, 1] * 200
