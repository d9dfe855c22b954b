"""Fail unless the notebooks are clean and `rslr/` is exactly what they export."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def sources(root: Path) -> dict[Path, bytes]:
    paths = [*root.glob("rslr/**/*.py"), *root.glob("nbs/**/*.ipynb")]
    return {path.relative_to(root): path.read_bytes() for path in paths if ".ipynb_checkpoints" not in path.parts}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        copy = Path(name)
        for folder in ("nbs", "rslr"):
            shutil.copytree(ROOT / folder, copy / folder)
        shutil.copy(ROOT / "settings.ini", copy)
        # Exporting never deletes, so the module of a removed notebook would go unnoticed.
        for module in copy.glob("rslr/**/*.py"):
            if module.name != "__init__.py":
                module.unlink()
        for tool in ("nbdev_clean", "nbdev_export"):
            subprocess.run([Path(sys.executable).with_name(tool)], cwd=copy, check=True)
        differing = {str(path) for path, _ in sources(ROOT).items() ^ sources(copy).items()}
    if differing:
        sys.exit(f"Run `make export`, and delete modules that have no notebook: {', '.join(sorted(differing))}")
    print("rslr/ matches nbs/")


if __name__ == "__main__":
    main()
