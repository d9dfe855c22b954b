"""Time and peak memory on large generated inputs. Each case runs in a process of its own."""

import os
import resource
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np
from PIL import Image

from .timing import empty_cache, report, seconds


def _measured(case: Callable[..., tuple[float, str]], *arguments: int) -> tuple[float, float, str]:
    elapsed, remark = case(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return elapsed, peak / 1e9, remark


def _run(name: str, case: Callable[..., Any], *arguments: int, limits: tuple[int, int] | None = None) -> None:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        elapsed, gigabytes, remark = pool.submit(_measured, case, *arguments).result()
    met = limits and elapsed <= limits[0] and gigabytes <= limits[1]
    target = "{} s, {} GB".format(*limits) if limits else ""
    report(name, f"{elapsed:.0f} s, {gigabytes:.1f} GB", "", remark, target, met or (None if limits is None else False))


def _estimator(rows: int, n_classes: int) -> tuple[float, str]:
    from rslr import RSLRPlusClassifier
    from rslr.datasets.noise import flip_labels

    rng = np.random.default_rng(0)
    labels = rng.integers(n_classes, size=rows)
    features = (
        rng.standard_normal((rows, 384), np.float32) + 0.4 * rng.standard_normal((n_classes, 384), np.float32)[labels]
    )
    x_s, x_t = features[: rows // 2], features[rows // 2 :] + 0.3
    noisy_labels = flip_labels(labels[: rows // 2], n_classes, rate=0.4, pair=False, rng=rng)
    model = RSLRPlusClassifier()
    elapsed = seconds(lambda: model.fit(x_s, noisy_labels, X_target=x_t))
    return elapsed, f"{model.score(x_t[:2000], labels[rows // 2 :][:2000]):.0%} right"


def estimator_scale() -> None:
    _run("Estimator, 10,000 rows of 384, 30 classes", _estimator, 10_000, 30)
    _run("Estimator, 100,000 rows, 30 classes", _estimator, 100_000, 30, limits=(120, 4))
    _run("Estimator, 40,000 rows, 1,000 classes", _estimator, 40_000, 1000)


def _adapt(count: int, width: int) -> tuple[float, str]:
    from rslr.own.adapt import adapt

    rng = np.random.default_rng(0)
    patterns = rng.integers(256, size=(10, 4, 6, 3))
    with empty_cache() as folder:
        for i in range(count):
            given = i // 2 % 10 if rng.random() < 0.7 else rng.integers(10)
            file = folder / ("target" if i % 2 else f"source/{given}") / f"{i}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            pixels = (patterns[i // 2 % 10] + rng.normal(0, 30, (4, 6, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).resize((width, width * 2 // 3)).save(file)
        # A tiny backbone, so that this measures everything but the extraction, which is linear and timed apart.
        small: dict[str, Any] = {"backbone": "test_resnet.r160_in1k", "image_size": 32, "progress": False}
        return seconds(lambda: adapt(folder / "source", folder / "target", folder / "out", **small)), ""


def adapt_scale() -> None:
    for count in (5000, 50_000):
        _run(f"`adapt`, {count:,} images, tiny backbone", _adapt, count, 96)
    _run("`adapt`, 40 photos of 24 megapixels, tiny backbone", _adapt, 40, 6000)


def _syn_digits(count: int) -> tuple[float, str]:
    from scipy.io import savemat

    from rslr import Config
    from rslr.base.storage import data_root
    from rslr.runs.run import prepare
    from rslr.runs.setup import build_problem

    with empty_cache() as folder:
        for split, size in (("train", count), ("test", 100)):
            pixels = np.random.default_rng(size).integers(256, size=(size, 3, 32, 32), dtype=np.uint8).T
            savemat(folder / f"synth_{split}_32x32.mat", {"X": pixels, "y": np.arange(size)[:, None] % 10})
        (folder / "MNIST").symlink_to(data_root() / "MNIST")
        os.environ["RSLR_DATA"] = str(folder)

        def load_and_augment() -> None:
            prepared = prepare(Config(task="S2M", source_size=0))
            problem = build_problem(prepared.benchmark.inputs, prepared.config, None)
            for idx in problem.source_idx[np.random.default_rng(0).permutation(count)[:12_800]].split(128):
                problem.source.view(idx, "strong")

        return seconds(load_and_augment), ""


def digit_scale() -> None:
    _run("479,400 images in SYN-DIGITS' format: load, cache, draw 100 batches", _syn_digits, 479_400)
