"""Kills, full disks, divergence and shared caches."""

import errno
import math
import multiprocessing
import os
import signal
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rslr import Config, Method, Model, register, run, training
from rslr.base import storage
from rslr.base.records import read_record
from rslr.errors import InputError, TrainingError

# Children are forked from a fresh server that has torch loaded, so each starts in a moment.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["rslr.runs.run", "rslr.algorithm.fit", "timm", "torch._dynamo"])


@pytest.fixture
def settings(office_home, tiny_backbone, tmp_path, monkeypatch):
    monkeypatch.setenv("RSLR_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(training, "CHECKPOINT_SHARE", math.inf)
    return {"task": "Ar2Cl", "warmup_epochs": 2, "epochs": 4, **tiny_backbone}


def run_until_killed(environment, values, writes):
    """Run, and die without warning half way through the write that follows `writes` whole ones."""
    os.environ.update(environment)
    training.CHECKPOINT_SECONDS, training.CHECKPOINT_SHARE, flush = 0, math.inf, storage._flush

    def flush_or_die(path):
        nonlocal writes
        if writes == 0:
            os.truncate(path, path.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        writes -= 1
        flush(path)

    storage._flush = flush_or_die
    run(Config(**values), progress=False)


def start(values, out, cache, writes=-1):
    environment = {"RSLR_DATA": os.environ["RSLR_DATA"], "RSLR_CACHE": str(cache)}
    process = PROCESSES.Process(target=run_until_killed, args=(environment, values | {"out": out}, writes))
    process.start()
    return process


def exit_code(process):
    process.join(300)
    return process.exitcode


def outcome(folder):
    return [(folder / name).read_bytes() for name in ("predictions.csv", "model/weights.safetensors")]


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_a_run_killed_again_and_again_ends_like_an_unbroken_one(settings, tmp_path, mode):
    values, rng, out = settings | {"mode": mode}, np.random.default_rng(0), tmp_path / "broken"
    assert exit_code(start(values, tmp_path / "whole", tmp_path / "other cache")) == 0
    kills = 0
    # No attempt is long enough for all the work, so only resuming can get to the end.
    while code := exit_code(start(values, out, tmp_path / "cache", writes=int(rng.integers(1, 8)))):
        kills += 1
        assert code == -signal.SIGKILL and kills < 25 and not (out / "record.json").exists()
    assert kills >= 2 and outcome(out) == outcome(tmp_path / "whole")
    assert read_record(out / "record.json")["history"] == read_record(tmp_path / "whole/record.json")["history"]


def test_two_runs_fill_one_cache_at_once(settings, tmp_path):
    runs = [start(settings | {"seed": seed}, tmp_path / f"shared{seed}", tmp_path / "cache") for seed in (0, 1)]
    assert [exit_code(process) for process in runs] == [0, 0]
    for seed in (0, 1):
        assert exit_code(start(settings | {"seed": seed}, tmp_path / f"alone{seed}", tmp_path / "other cache")) == 0
        assert outcome(tmp_path / f"shared{seed}") == outcome(tmp_path / f"alone{seed}")


def test_a_full_disk_loses_neither_the_old_result_nor_the_training(settings, monkeypatch, capsys):
    def full(path):
        if path.name == "record.json":
            raise OSError(errno.ENOSPC, "No space left on device")

    old = outcome(run(Config(**settings, out="out"), progress=False).folder)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "_flush", full)
        with pytest.raises(OSError, match="No space"):
            run(Config(**settings, out="out", seed=1), progress=False)
    assert outcome(Path("out")) == old and len(list(Path("out").iterdir())) == 3
    run(Config(**settings, seed=1, tau=0.5))
    assert "Resuming" not in capsys.readouterr().err
    run(Config(**settings, out="out", seed=1))
    assert "Resuming self-training after epoch 4" in capsys.readouterr().err


def test_a_nan_loss_stops_at_once_and_keeps_the_last_good_checkpoint(settings, monkeypatch, tmp_path):
    steps = []

    def poisoned(logits, targets):
        steps.append(1)
        return logits.mean() * (torch.nan if len(steps) > 4 else 0)

    monkeypatch.setattr("rslr.algorithm.fit.summed_cross_entropy", poisoned)
    with pytest.raises(TrainingError, match="no longer finite in epoch 2 of warm-up"):
        run(Config(**settings, out="out"), progress=False)
    (file,) = (tmp_path / "cache/checkpoints").glob("*/*.pt")
    assert len(steps) == 5 and not Path("out").exists()
    assert all(value.isfinite().all() for value in torch.load(file)["state"][0].values())


@pytest.mark.parametrize("write_seconds", [0.01, 1, 4])
def test_checkpoints_take_a_few_percent_of_a_run(tmp_path, monkeypatch, write_seconds):
    now, writes = [0.0], []

    def slow_disk(path):
        writes.append(now[0])
        now[0] += write_seconds

    monkeypatch.setattr(training, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(storage, "_flush", slow_disk)
    for _ in training.Trainer(checkpoints=tmp_path).epochs("training", 200, state=[]):
        now[0] += 3
    assert len(writes) >= 3 and len(writes) * write_seconds < 0.03 * now[0]


def test_running_out_of_gpu_memory_names_the_setting(office_home, tiny_backbone):
    def greedy(problem, settings, trainer):
        raise torch.OutOfMemoryError

    register(Method("greedy", greedy))
    with pytest.raises(TrainingError, match="Lower batch_size"):
        run(Config(task="Ar2Cl", method="greedy", **tiny_backbone), progress=False)


def test_half_a_model_or_record_is_not_read(settings):
    folder = run(Config(**settings), progress=False).folder
    for name in ("model/model.json", "model/weights.safetensors", "model/backbone.safetensors", "record.json"):
        whole = (folder / name).read_bytes()
        (folder / name).write_bytes(whole[: len(whole) // 2])
        with pytest.raises(InputError, match="is not a"):
            read_record(folder / name) if name == "record.json" else Model.load(folder / "model")
        (folder / name).write_bytes(whole)
