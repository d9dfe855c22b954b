"""Keep the notebooks' stored outputs current.

outputs.py            run the notebooks whose code has changed, and store what they show
outputs.py --all      run every notebook; or name some
outputs.py --check    run nothing, and fail if a notebook has changed since it last ran
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1].resolve()
NOTEBOOKS = ROOT / "nbs"
FROM_RECORDS = "train = write = False"  # a study shows its committed records
SLOW_TO_IMPORT = ["torch", "torch._dynamo", "timm", "pandas", "sklearn.mixture", "execnb.shell"]


def shown_results(path: Path) -> list[Path]:
    """The committed tables that the notebook at `path` displays."""
    names = ("table4", "table7") if path.stem == "10_results" else [path.stem] * (path.parent == NOTEBOOKS / "paper")
    return [table for name in names for table in ROOT.glob(f"results/tables/{name}.md")]


def digest_of(path: Path, notebook: dict) -> str:
    code = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    tables = [table.read_text(encoding="utf-8") for table in shown_results(path)]
    return hashlib.sha256(json.dumps([code, tables]).encode()).hexdigest()[:16]


def is_current(path: Path) -> bool:
    notebook = json.loads(path.read_bytes())
    return notebook["metadata"].get("outputs_of") == digest_of(path, notebook)


def refresh(path: Path) -> str:
    """Run the notebook in a scratch folder. Gives the error, if any."""
    from execnb.shell import CaptureShell

    notebook, name = json.loads(path.read_bytes()), path.relative_to(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "results").symlink_to(ROOT / "results")
        Path(scratch, name.parent).mkdir(parents=True)
        os.chdir(Path(scratch, name.parent))
        shell = CaptureShell(mpl_format="png")
        for cell in (cell for cell in notebook["cells"] if cell["cell_type"] == "code"):
            outputs = shell.run("".join(cell["source"]))
            if shell.exc:
                place = f"{name}, cell {cell['id']}"
                return f"{place}:\n" + "".join(line for output in outputs for line in output.get("traceback", []))
            cell["outputs"] = [output for output in outputs if output.get("name") != "stderr"]
            if "parameters" in cell["metadata"].get("tags", []) and path.parent == NOTEBOOKS / "paper":
                shell.run(FROM_RECORDS)
    notebook["metadata"]["outputs_of"] = digest_of(path, notebook)
    # pandas and matplotlib print addresses, which would differ on every run.
    text = re.sub(r" at 0x[0-9a-f]+>", ">", json.dumps(notebook, indent=1, ensure_ascii=False, sort_keys=True))
    path.write_text(f"{text}\n", encoding="utf-8")
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebooks", nargs="*", type=Path)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    every = sorted(path for path in NOTEBOOKS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)
    every = [path for path in every if path.relative_to(NOTEBOOKS).parts[0] != "runs"]
    chosen = [path.resolve() for path in arguments.notebooks] or [
        p for p in every if arguments.all or not is_current(p)
    ]
    if arguments.check:
        if changed := [str(path.relative_to(ROOT)) for path in chosen if not is_current(path)]:
            sys.exit(f"Run `make outputs`. These have changed since they last ran: {', '.join(changed)}")
        return print("The stored outputs are those of today's code.")

    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "RSLR_DOWNLOAD": "0"}
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(SLOW_TO_IMPORT)
    with processes.Pool(arguments.workers, maxtasksperchild=1) as pool:
        errors = list(filter(None, pool.imap_unordered(refresh, chosen)))
    print(f"Ran {len(chosen)} notebooks.")
    sys.exit("\n\n".join(errors) or None)


if __name__ == "__main__":
    main()
