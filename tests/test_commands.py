"""The two commands of the README, as a person types them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import nbformat

from rslr.papermill_hook import missing_output

NOTEBOOK = Path(__file__).parents[1] / "nbs" / "run_task.ipynb"


def test_papermill_in_a_terminal_runs_the_demo_well_ahead_of_source_only(papermill):
    code, screen = papermill("run_task.ipynb", task="demo", device="cpu")
    assert code == 0, screen
    ours = [line for line in screen.splitlines() if not line.startswith("[IPKernelApp]")]
    assert ours[0].startswith("demo, rslr, finetune") and "Self-training" in screen
    accuracy = float(re.search(r"Accuracy ([\d.]+)%", screen)[1])
    report = nbformat.read(re.search(r"The executed notebook is (\S+)", screen)[1], 4)
    assert sum("image/png" in out.get("data", {}) for cell in report.cells for out in cell.get("outputs", [])) == 6

    # None in sys.modules makes an import fail, as if the library were not installed.
    without = "import sys; sys.modules.update(dict.fromkeys(['papermill', 'nbdev', 'fastcore', 'pooch']))"
    command = [sys.executable, "-c", f"{without}; from rslr.cli import main; main()", "run", "--task", "demo"]
    output = subprocess.check_output(
        [*command, "--method", "source_only", "--device", "cpu", "--out", "plain"], text=True
    )
    assert output.startswith("demo, source_only, finetune")
    assert accuracy > json.loads(Path("plain/record.json").read_text())["accuracy"] + 15


def test_papermill_refuses_a_misspelt_parameter(papermill):
    code, screen = papermill("run_task.ipynb", noize=0.2)
    assert code != 0 and "Did you mean 'noise'?" in screen and "Warm-up" not in screen


def test_the_command_refuses_a_misspelt_option():
    done = subprocess.run(
        [Path(sys.executable).with_name("rslr"), "run", "--tua", "0.5"], capture_output=True, text=True
    )
    assert done.returncode == 2 and done.stderr.startswith("Error: Unknown rslr setting 'tua'")


def test_the_workaround_is_kept_to_our_notebooks_without_an_output():
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("1")]), "theirs.ipynb")
    assert missing_output([str(NOTEBOOK), "-p", "out", "a.ipynb"]).parent == Path("runs/notebooks")
    for arguments in (
        ["theirs.ipynb"],
        [NOTEBOOK, "-p", "a", "1", "out"],
        [NOTEBOOK, "-"],
        ["--help-notebook", NOTEBOOK],
    ):
        assert missing_output([str(word) for word in arguments]) is None
