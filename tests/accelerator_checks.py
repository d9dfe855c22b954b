"""What must hold on the device that ACCELERATOR names: H100, T4 or MPS for a stand-in, cuda or mps for a real one."""

import os
import sys
import warnings
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from miniatures import write_domain
from simulated_gpu import MODELS, simulated
from torch.optim.optimizer import register_optimizer_step_post_hook

from rslr import Config, Model, run, training
from rslr.base.records import read_record
from rslr.cli.main import main
from rslr.config import METHODS, find_method
from rslr.errors import InputError
from rslr.paper.jobs import Records
from rslr.runs.setup import resolve
from rslr.training import Trainer

ACCELERATOR = os.environ["ACCELERATOR"]
DEVICE = "mps" if ACCELERATOR == "mps" else "cuda"
GRADIENT_METHODS = [name for name, method in METHODS.built_in.items() if not method.frozen_only]
RUNS = [(name, "frozen") for name in METHODS.built_in] + [(name, "finetune") for name in GRADIENT_METHODS]
stand_ins_only = pytest.mark.skipif(ACCELERATOR not in MODELS, reason="looks inside the stand-in")
cuda_only = pytest.mark.skipif(ACCELERATOR.lower() == "mps", reason="a rule of CUDA")


@pytest.fixture(autouse=True)
def gpu(office_home, tiny_backbone):
    with simulated(ACCELERATOR) if ACCELERATOR in MODELS else nullcontext() as stand_in:
        yield stand_in


@pytest.fixture
def config(tiny_backbone, tiny_image_text):
    """A short run of `method` that reaches each of its stages."""

    def build(method="rslr", **settings):
        short = {"epochs": 2, "batch_size": 8, "warmup_epochs": 1, "steps_per_epoch": 3, "confidence_threshold": 0}
        short |= {"domain_statistics": method in ("rslr", "atda")}
        short = {name: value for name, value in short.items() if hasattr(find_method(method).settings, name)}
        backbone = tiny_image_text if find_method(method).reads_names else tiny_backbone
        return Config(**{"task": "Ar2Cl", "method": method, **backbone, "device": DEVICE, **short, **settings})

    return build


@contextmanager
def counting_syncs(gpu):
    """Gives a function that says how often the host has waited for the device so far."""
    if gpu:
        yield lambda: gpu.counts["syncs"]
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchroniz" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("method, mode", RUNS)
def test_runs_and_its_saved_model_predicts_the_same(config, method, mode):
    result = run(config(method, mode=mode), progress=False)
    assert result.fitted.problem.device.type == DEVICE and result.record["mode"] == mode
    probs = Model.load(result.folder / "model").predict_proba(result.benchmark.test, DEVICE)
    np.testing.assert_allclose(probs, result.fitted.probs, atol=1e-5)


@pytest.mark.skipif(ACCELERATOR != "MPS", reason="needs float32 and the CPU's own kernels")
@pytest.mark.parametrize("method, mode", RUNS)
def test_float32_matches_the_cpu_bit_for_bit(config, method, mode, monkeypatch):
    for module in ("backbones", "features"):
        monkeypatch.setattr(f"rslr.pretrained.{module}.cpu_has_bfloat16", lambda: False)
    there, here = (run(config(method, mode=mode, device=device), progress=False) for device in (DEVICE, "cpu"))
    np.testing.assert_array_equal(there.fitted.probs, here.fitted.probs)


@cuda_only
@pytest.mark.parametrize("method", GRADIENT_METHODS)
def test_the_host_never_waits_between_steps(config, method, gpu, monkeypatch):
    phases, descend = [], Trainer.descend
    monkeypatch.setattr(Trainer, "descend", lambda *args, **options: phases.append([]) or descend(*args, **options))
    longer = {"batch_size": 4} if method == "rslr" else {"steps_per_epoch": 6}
    with counting_syncs(gpu) as syncs, register_optimizer_step_post_hook(lambda *_: phases[-1].append(syncs())):
        run(config(method, mode="finetune", **longer), progress=False)
    # After a phase's first step, the loss is read once to see that it is finite.
    waits = [after - before for phase in phases for before, after in pairwise(phase[1:])]
    assert len(waits) >= 4 and not any(waits) and phases[-1][-1] > 0


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_it_learns_in_the_precision_of_the_device(config, gpu, optimizer):
    settings = {"noise": 0, "steps_per_epoch": 15, "optimizer": optimizer, "lr_extractor": 0.001, "lr_head": 0.01}
    settings["freeze_statistics"] = False  # the tiny backbone is random, and has no statistics worth keeping
    assert run(config("source_only", mode="finetune", **settings), progress=False).accuracy >= 90
    if gpu:
        expected = {"H100": torch.bfloat16, "T4": torch.float16, "MPS": torch.float32}[ACCELERATOR]
        assert gpu.product_types == {expected, torch.float32}


@pytest.mark.skipif(ACCELERATOR != "T4", reason="a rule of float16")
def test_gradients_too_small_for_float16_are_not_lost():
    layer, trainer = torch.nn.Linear(1, 1, bias=False).to(DEVICE), Trainer()
    settings = Config(task="D2A", lr_head=1e6, weight_decay=0, momentum=0.1).settings
    optimizer, before = training.sgd(settings, [], [layer]), layer.weight.item()
    for _ in trainer.epochs("training", 1, state=[]):
        trainer.phase(
            "tiny",
            lambda idx: 1e-8 * layer(idx[:, None].float()).float().mean(),
            [torch.ones(2, dtype=torch.int64, device=DEVICE)],
            networks=[layer],
            optimizer=optimizer,
            settings=settings,
        )
    assert before - layer.weight.item() == pytest.approx(0.01, rel=0.01)


def test_digits_and_a_domain_too_large_for_the_device(syn_digits, monkeypatch):
    config = Config(task="S2M", backbone="mini_cnn", device=DEVICE, warmup_epochs=1, epochs=1, batch_size=16)
    resident = run(config, progress=False)
    monkeypatch.setattr("rslr.problem.RESIDENT_BYTES", 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    np.testing.assert_allclose(run(config, progress=False).fitted.probs, resident.fitted.probs, atol=0.02)


def test_a_transformer_is_fine_tuned(config, tiny_transformer):
    result = run(config("source_only", mode="finetune", **tiny_transformer), progress=False)
    assert result.record["config"]["optimizer"] == "adamw" and np.isfinite(result.fitted.probs).all()


@stand_ins_only
def test_resumes_exactly(config, monkeypatch):
    whole, save = run(config(mode="finetune"), progress=False), Trainer._save

    def save_and_stop(*arguments):
        save(*arguments)
        raise InterruptedError

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(Trainer, "_save", save_and_stop)
    for _ in whole.fitted.journal:
        with pytest.raises(InterruptedError):
            run(config(mode="finetune"), progress=False)
    np.testing.assert_array_equal(run(config(mode="finetune"), progress=False).fitted.probs, whole.fitted.probs)


@stand_ins_only
@cuda_only
def test_augmentation_is_a_small_part_of_a_step(gpu):
    from benchmarks.launches import count_step

    step, augmentation = count_step(gpu, "resnet50")
    assert 0 < augmentation["launches"] < 0.2 * step["launches"] and step["uploads"] <= 6


@cuda_only
@pytest.mark.parametrize(
    "settings, mode",
    [
        ({"task": "D2A"}, "finetune"),
        ({"task": "D2A", "method": "dann", "backbone": "resnet18.tv_in1k"}, "finetune"),
        ({"task": "D2A", "backbone": "convnext_tiny"}, "frozen"),
        ({"task": "D2A", "method": "rslr_plus"}, "frozen"),
        ({"task": "own"}, "frozen"),
        ({"task": "own", "method": "dann"}, "frozen"),
    ],
)
def test_auto_fine_tunes_only_what_has_been_seen_to_work(settings, mode):
    resolved = resolve(Config(**settings))
    assert (resolved.device, resolved.mode) == ("cuda", mode)


@cuda_only
def test_a_gpu_that_is_not_there_is_refused():
    with pytest.raises(InputError, match="cuda:99 is not available"):
        resolve(Config(device="cuda:99"))


@pytest.fixture
def command(monkeypatch, tiny_backbone):
    def call(line):
        network = f"--backbone {tiny_backbone['backbone']} --image-size 32" * ("predict" not in line)
        monkeypatch.setattr(sys, "argv", f"rslr {line} {network} --device {DEVICE}".split())
        with pytest.raises(SystemExit) as ending:
            main()
        assert not ending.value.code

    return call


def test_the_commands_run_and_reproduce(command):
    command("run --task Ar2Cl --epochs 1 --warmup-epochs 1 --out one")
    command("reproduce table6 --tasks Ar2Cl --methods dann --seeds 0 --epochs 1 --steps-per-epoch 2 --no-tables")
    records = [read_record(Path("one/record.json")), *Records(Path("results")).everything().values()]
    assert [(record["device"].startswith("cpu"), record["mode"]) for record in records] == [(False, "frozen")] * 2


@pytest.mark.parametrize("options", ["", "--method rslr --mode finetune --epochs 1 --warmup-epochs 1"])
def test_the_commands_adapt_and_predict(command, options):
    write_domain(Path("source")), write_domain(Path("target"), seed=1)
    command(f"adapt source target --out out {options}")
    command("predict out/model target --out again.csv")
    assert not read_record(Path("out/record.json"))["device"].startswith("cpu")
    assert Path("again.csv").read_text() == Path("out/predictions.csv").read_text()
