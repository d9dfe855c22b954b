"""Clocks and report lines."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
# On a CPU the network already takes every core, so loading in the main process is the peer's best.
LOADER_WORKERS = (os.cpu_count() or 0) if ON_GPU else 0


def now() -> float:
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The shortest of `repeats` runs of `work`."""
    times = []
    for _ in range(repeats):
        started = now()
        work()
        times.append(now() - started)
    return min(times)


def report(work: str, ours: str, peer: str, outcome: str, target: str, met: bool | None) -> None:
    verdict = {True: "met", False: "**missed**", None: ""}[met]
    print(f"| {work} | {ours} | {peer} | {outcome} | {target} | {verdict} |", flush=True)


def report_ratio(work: str, ours: float, peer: float, target: float) -> None:
    report(work, f"{ours:.3g} s", f"{peer:.3g} s", f"{peer / ours:.1f}×", f"{target:g}×", peer / ours >= target)


def report_limit(work: str, ours: float, limit: float) -> None:
    report(work, f"{ours:.3g} s", "", "", f"{limit:g} s", ours <= limit)


@contextmanager
def empty_cache() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, RSLR_CACHE=folder):
        yield Path(folder)
