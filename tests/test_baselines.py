import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rslr import training
from rslr.baselines.catalogue import BASELINES
from rslr.config import Config, find_method
from rslr.errors import Collapsed
from rslr.models import Model
from rslr.networks import BOTTLENECK_WIDTH, bottleneck
from rslr.problem import FeatureDomain, Problem, infer
from rslr.runs.run import run
from rslr.training import Trainer

every_baseline = pytest.mark.parametrize("name", [method.name for method in BASELINES])
TRUE_LABELS = torch.arange(160) % 4


def blobs(*, noise=0.0, shift=0.0):
    """Four classes in 64 dimensions, enough to memorise wrong labels. The target is moved towards one class."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(4, 64))
    source, target = (
        FeatureDomain([values.astype(np.float32)], torch.device("cpu"), dropout=0)
        for values in (centres[TRUE_LABELS] + rng.normal(size=(160, 64)) + by * centres[0] for by in (0, shift))
    )
    offsets = torch.as_tensor(rng.integers(1, 4, 160) * (rng.permutation(160) < noise * 160))
    labels = (TRUE_LABELS + offsets) % 4
    return Problem(source, labels, target, 4, lambda: bottleneck(64), BOTTLENECK_WIDTH, noise_rate=noise, damage_rate=0)


def fit(name, problem, trainer=None, **settings):
    method = find_method(name)
    if name in ("atda", "butterfly"):  # so that a short run has pseudo-labels, made as their defaults make them
        settings = {"confidence_threshold": 0, "domain_statistics": True} | settings
    return method.load()(problem, method.settings(**settings), trainer or Trainer())


def accuracy(predictor, problem):
    return (infer(predictor, problem.target).argmax(1) == TRUE_LABELS).float().mean().item()


@pytest.mark.parametrize("name", [method.name for method in BASELINES if method.name != "mentornet"])
def test_adaptation_beats_source_only_under_a_shift(name):
    problem, budget = blobs(shift=1.2), {"epochs": 5, "steps_per_epoch": 24}
    adapted, reference = (accuracy(fit(method, problem, **budget), problem) for method in (name, "source_only"))
    assert adapted > reference + 0.1


@pytest.mark.parametrize("name", ["mentornet", "tcl", "butterfly", "gearnet", "rda"])
def test_robust_methods_beat_source_only_under_noise(name):
    problem, budget = blobs(noise=0.4), {"epochs": 5, "steps_per_epoch": 30}
    robust, reference = (accuracy(fit(method, problem, **budget), problem) for method in (name, "source_only"))
    assert robust > reference + 0.05


@every_baseline
@pytest.mark.parametrize("epochs, steps_per_epoch", [(1, 1), (3, 4)])
def test_takes_exactly_the_budget(name, epochs, steps_per_epoch):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        fit(name, blobs(), epochs=epochs, steps_per_epoch=steps_per_epoch)
    assert len(steps) == epochs * steps_per_epoch * (3 if name == "gearnet" else 1)  # each of its rounds is a whole run


@pytest.mark.parametrize("name", ["source_only", "dann", "rda"])
@pytest.mark.parametrize("batch_size, fewest, expected", [(8, 10, 20), (12, 10, 14), (32, 10, 10), (32, 1, 5)])
def test_an_epoch_is_one_pass_over_the_source_unless_that_is_too_short(name, batch_size, fewest, expected):
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(1)):
        fit(name, blobs(), epochs=1, batch_size=batch_size, min_epoch_steps=fewest)
    assert len(steps) == expected


@every_baseline
@pytest.mark.parametrize("frozen", [True, False])
def test_has_the_network_of_source_only(name, frozen):
    def layers(method):
        predictor = fit(method, replace(blobs(), frozen=frozen), epochs=1, steps_per_epoch=2)
        return [repr(layer) for layer in predictor.modules() if not list(layer.children())]

    assert layers(name) == layers("source_only")


@pytest.mark.parametrize("name", ["rslr", *(method.name for method in BASELINES if method.name != "mentornet")])
def test_every_method_that_uses_the_target_can_take_its_statistics(name):
    problem = blobs(shift=3)

    def distance_from_the_targets_mean(aided):
        predictor = fit(name, problem, epochs=2, domain_statistics=aided)
        linear, norm = [layer for layer in predictor.modules() if not list(layer.children())][:2]
        return (norm.running_mean - infer(linear, problem.target).mean(0)).abs().mean()

    assert distance_from_the_targets_mean(True) < min(0.05, distance_from_the_targets_mean(False))


@pytest.mark.parametrize("name", ["source_only", "mentornet"])
def test_the_methods_that_ignore_the_target_never_read_it(name):
    problem = blobs()
    assert accuracy(fit(name, replace(problem, target=None), epochs=3, domain_statistics=True), problem) > 0.9


class Interrupted(Trainer):
    """Stops after the first epoch that it has to train."""

    trained = False

    def phase(self, *arguments, **options):
        if self.trained:
            raise InterruptedError
        self.trained = True
        super().phase(*arguments, **options)


@every_baseline
def test_resumes_exactly_after_every_epoch(name, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "CHECKPOINT_SHARE", math.inf)
    problem, budget = replace(blobs(noise=0.2), damage_rate=0.2), {"epochs": 6, "steps_per_epoch": 2}
    whole = Trainer(monitor=problem.target)
    expected = fit(name, problem, whole, **budget)
    for _ in whole.journal[1:]:
        with pytest.raises(InterruptedError):
            fit(name, problem, Interrupted(monitor=problem.target, checkpoints=tmp_path), **budget)
    last = Interrupted(monitor=problem.target, checkpoints=tmp_path)
    torch.testing.assert_close(fit(name, problem, last, **budget).state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert [entry["total_loss"] for entry in last.journal] == [entry["total_loss"] for entry in whole.journal]


def check_saved_model(**settings):
    result = run(Config(epochs=2, steps_per_epoch=2, batch_size=8, **settings), progress=False)
    probs = Model.load(result.folder / "model").predict_proba(result.benchmark.test)
    np.testing.assert_allclose(probs, result.fitted.probs, atol=1e-4)


@every_baseline
@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_saved_photo_model_predicts_the_same(name, mode, office_home, tiny_backbone):
    check_saved_model(task="Ar2Cl", method=name, mode=mode, noise_type="mixed", **tiny_backbone)


@every_baseline
def test_saved_digit_model_predicts_the_same(name, syn_digits):
    check_saved_model(task="S2M", method=name, device="cpu")


@pytest.mark.parametrize("name", ["atda", "butterfly"])
def test_tri_training_falls_back_on_the_source_without_pseudo_labels(name):
    problem, trainer = blobs(), Trainer()
    predictor = fit(name, problem, trainer, epochs=2, steps_per_epoch=15, confidence_threshold=1)
    assert (trainer.journal[-1]["target"] == -1).all()
    assert accuracy(predictor, problem) > 0.9


def test_rda_keeps_mostly_right_labels():
    trainer = Trainer()
    fit("rda", blobs(noise=0.4), trainer, epochs=2, steps_per_epoch=25, filter_share=0.8)
    kept = trainer.journal[-1]["clean"]
    assert 0.48 < (kept >= 0).float().mean() <= 0.52
    assert (kept == TRUE_LABELS).sum() / (kept >= 0).sum() > 0.9


def test_rda_collapses_before_training_when_its_filter_keeps_nothing():
    trainer = Trainer()
    with pytest.raises(Collapsed, match="keeps none of the 160"):
        fit("rda", replace(blobs(), noise_rate=0.82), trainer)
    assert not trainer.journal
