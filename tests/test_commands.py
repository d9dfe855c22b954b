"""The two commands of the README, as a person types them."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from typer.testing import CliRunner

from rslr.cli.main import app
from rslr.cli.papermill_hook import missing_output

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
    command = [sys.executable, "-c", f"{without}; from rslr.cli.main import main; main()", "run", "--task", "demo"]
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


@pytest.mark.parametrize(
    ("given", "spins"), [({}, "300"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")]
)
def test_idle_threads_soon_give_up_their_core_unless_the_user_says_otherwise(given, spins):
    inherited = {name: value for name, value in os.environ.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    environment = inherited | given | {"OMP_DISPLAY_ENV": "VERBOSE"}
    shown = subprocess.run([sys.executable, "-c", "import rslr.training"], env=environment, capture_output=True).stderr
    if b"GOMP_SPINCOUNT" not in shown:
        pytest.skip("this torch does not use GNU OpenMP")
    assert f"GOMP_SPINCOUNT = '{spins}'".encode() in shown


def test_settings_lists_the_defaults_of_the_mode():
    frozen, tuned = (
        CliRunner().invoke(app, ["settings", "--task", "D2A", *mode]).output for mode in ([], ["--mode", "finetune"])
    )
    assert "--mode frozen" in frozen and "--lr-extractor 0.01 " in frozen
    assert "--mode finetune" in tuned and "--lr-extractor 0.0002 " in tuned
