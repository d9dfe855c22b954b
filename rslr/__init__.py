"""Robust domain adaptation with noisy and shifted label distribution."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# An idle OpenMP thread spins for milliseconds by default. On a busy machine it holds the core that its sibling needs,
# and training is many times slower. This still bridges the gap between two kernels. It is read when torch loads.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "300")

if TYPE_CHECKING:
    from .algorithm.catalogue import RSLR as RSLR
    from .config import Config as Config
    from .config import register as register
    from .datasets.labelled import Labelled as Labelled
    from .methods import Method as Method
    from .models import Model as Model
    from .paper.report.frames import plot_against as plot_against
    from .paper.report.frames import read_results as read_results
    from .plus.estimator import RSLRPlusClassifier as RSLRPlusClassifier
    from .runs.comparing import compare as compare
    from .runs.run import run as run
    from .tasks import Noise as Noise
    from .tasks import Task as Task

# Imported on first use: papermill and `rslr --help` load this package and must not wait for torch.
_MODULES = {
    "RSLR": "algorithm.catalogue",
    "Config": "config",
    "register": "config",
    "Labelled": "datasets.labelled",
    "Method": "methods",
    "Model": "models",
    "plot_against": "paper.report.frames",
    "read_results": "paper.report.frames",
    "RSLRPlusClassifier": "plus.estimator",
    "compare": "runs.comparing",
    "run": "runs.run",
    "Noise": "tasks",
    "Task": "tasks",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rslr' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
