"""Whole commands, from a new process to their last line."""

import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .timing import ON_GPU, empty_cache, report, report_limit, seconds

NOTEBOOK = Path(__file__).parents[1] / "nbs" / "run_task.ipynb"


def command_seconds(line: str, *, repeats: int = 1, expected: int = 0) -> float:
    program, *words = (str(NOTEBOOK) if word == "NOTEBOOK" else word for word in line.split())

    def call() -> None:
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run([Path(sys.executable).with_name(program), *words], cwd=folder, capture_output=True)
        if done.returncode != expected:
            sys.exit(f"{line} failed: {done.stderr.decode()}")

    return seconds(call, repeats)


def commands() -> None:
    report_limit("`rslr --help`", command_seconds("rslr --help", repeats=3), 0.5)
    report_limit("A misspelt option", command_seconds("rslr run --noize 0.2", repeats=3, expected=2), 0.5)
    frozen = "rslr run --task D2A --mode frozen"
    report_limit("`rslr run`, D2A, frozen and cached", command_seconds(frozen, repeats=2), 15)
    report_limit("papermill, the same", command_seconds("papermill NOTEBOOK out.ipynb -p task D2A -p mode frozen"), 60)
    python = command_seconds("python -c r=__import__('rslr');r.run(r.Config(task='D2A',mode='frozen'))")
    report("Python, the same", f"{python:.3g} s", "", "", "", None)
    with empty_cache():
        report_limit("papermill, demo, empty cache", command_seconds("papermill NOTEBOOK out.ipynb -p task demo"), 60)
    if ON_GPU:
        report_limit("`rslr run`, D2A, fine-tuned", command_seconds("rslr run --task D2A", repeats=2), 60)


def side_by_side() -> None:
    lines = [f"rslr run --task demo --seed {seed}" for seed in (0, 1)]
    alone = command_seconds(lines[0], repeats=2)
    with ThreadPoolExecutor(len(lines)) as pool:
        slower = max(pool.map(command_seconds, lines))
    work, ratio = "Two demo runs side by side, against one alone", slower / alone
    report(work, f"{slower:.3g} s", f"{alone:.3g} s", f"{ratio:.1f}× as long", "2.5×", ratio <= 2.5)


def cold_run() -> None:
    with empty_cache():
        line = "papermill NOTEBOOK out.ipynb -p task D2A -p mode frozen"
        report_limit("papermill, D2A, frozen, empty cache", command_seconds(line), 420)
