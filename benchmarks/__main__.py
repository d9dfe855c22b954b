"""Time rslr beside its peers, and print a Markdown table: `python -m benchmarks [NAME ...]`."""

import os
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from pkgutil import resolve_name

from rslr.base.storage import data_root
from rslr.errors import InputError, check_choice

BENCHMARKS = {
    name: f"benchmarks.{module}:{name}"
    for module, names in {
        "epochs": ("digit_epoch", "resnet_epoch", "dann_epoch"),
        "parts": ("extraction", "augmentation", "estimator"),
        "launches": ("launches",),
        "interfaces": ("commands", "side_by_side", "cold_run"),
        "scale": ("estimator_scale", "adapt_scale", "digit_scale"),
    }.items()
    for name in names
}


def main() -> None:
    names = sys.argv[1:] or list(BENCHMARKS)
    try:
        for name in names:
            check_choice("benchmark", name, BENCHMARKS)
    except InputError as error:
        sys.exit(str(error))
    os.environ["RSLR_DATA"] = str(data_root().absolute())
    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {version('torch')}\n")
    print("| Work | Ours | Peer | Outcome | Target | |\n|---|---|---|---|---|---|", flush=True)
    for name in names:
        # A new process each, so that no benchmark inherits another's threads or allocator settings.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(resolve_name(BENCHMARKS[name])).result()


if __name__ == "__main__":
    main()
