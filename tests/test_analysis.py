"""What a researcher does with finished runs: frames, comparisons, curves, choices and LaTeX."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from test_tables import RECORDS, cut, fill, row

from rslr import Config, compare, plot_against, read_results, run
from rslr.errors import InputError
from rslr.paper.grids import Grid, Study, per_method, per_task, per_value
from rslr.paper.report.page import Results, Section
from rslr.paper.reproducing import reproduce
from rslr.paper.studies import label_free, plus_diagnostics, table4, table7

ROOT = Path(__file__).parents[1]
needs_latex = pytest.mark.skipif(
    not (shutil.which("pdflatex") or os.environ.get("RSLR_TEST_TOOLS")), reason="LaTeX is not installed"
)


@pytest.fixture
def go(office_home, tiny_backbone):
    return lambda **values: run(
        Config(task="Ar2Cl", warmup_epochs=1, epochs=2, **tiny_backbone, **values), progress=False
    )


def test_a_sweep_becomes_a_frame_and_a_plot(office_home, tiny_backbone):
    grid = Grid("By noise", per_method("logistic"), per_value("noise", 0.0, 1.0), ["Ar2Cl"], tiny_backbone)
    report = reproduce(Study("mine", "Mine", [grid], seeds=[0, 1]))
    frame = report.frame.sort_index()
    assert frame.equals(read_results("results").sort_index()) and frame["realised_noise"].tolist() == [0, 0, 1, 1]
    assert frame["label_free_scores.confidence"].between(0, 1).all()
    line = plot_against(frame, "noise").axes[0].lines[0]
    assert line.get_ydata().tolist() == frame.groupby("noise")["accuracy"].mean().tolist()
    with pytest.raises(InputError, match="Did you mean 'noise'"):
        plot_against(frame, "noize")


def test_two_runs_are_compared_by_result_folder_or_command(go):
    first, second = go(noise=0), go(noise=1)
    both = compare(first, second.folder)
    assert both.table.loc["noise"].tolist() == [0, 1] and "tau" not in both.table.index
    assert both.table.loc["accuracy"].tolist() == [first.accuracy, second.accuracy]
    assert len(both.disagreements) == (first.fitted.probs.argmax(1) != second.fitted.probs.argmax(1)).sum() > 0
    assert [len(line.get_xdata()) for line in both.plot().axes[0].lines] == [3, 3]
    assert compare(first, second.folder / "record.json").disagreements is None
    command = [Path(sys.executable).with_name("rslr"), "compare", first.folder, second.folder]
    assert subprocess.run(command, capture_output=True, text=True).stdout == f"{both}\n"
    assert len(read_results("runs")) == 2


def test_tensorboard_gets_each_value_of_the_history_once(go):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = go(tensorboard="logs")
    assert result.record["identity"] == go().record["identity"]
    events = EventAccumulator(f"logs/{result.folder.name}").Reload()
    for name in ("lnet1_loss", "accuracy"):
        assert [event.step for event in events.Scalars(name)] == [1, 2, 3]
        expected = [epoch[name] for epoch in result.record["history"]]
        assert [event.value for event in events.Scalars(name)] == pytest.approx(expected, abs=1e-3)


def test_a_score_chooses_for_each_task_and_seed():
    study = cut(label_free(), tasks="A2D,W2A", seeds=0)
    fill(study, lambda s: 50, label_free_scores={"confidence": 0.5})
    for task, label, accuracy in [("A2D", "rslr", 90), ("W2A", "source_only", 30)]:
        (grid,) = study.grids
        one = replace(grid, rows={label: grid.rows[label]}, columns=per_task([task]), tasks=[task])
        fill(replace(study, grids=[one]), lambda s, value=accuracy: value, label_free_scores={"confidence": 0.9})
    assert row(study, "chosen by confidence") == [["frozen", "1", "90.0", "30.0", "60.0"]]
    assert row(study, "chosen by the target's labels (oracle)") == [["frozen", "1", "90.0", "50.0", "70.0"]]


def test_the_lowest_error_is_the_bold_one():
    fill(plus_diagnostics(), lambda s: 50, calibration_error=9)
    fill(cut(plus_diagnostics(), methods="skada"), lambda s: 50, calibration_error=2)
    lines = Section(plus_diagnostics(), RECORDS).texts()["plus_diagnostics.tex"].splitlines()
    assert [line.split()[0] for line in lines if r"\textbf" in line] == ["skada"]


@needs_latex
def test_every_committed_table_and_an_awkward_one_compile_within_the_page():
    study = table7().with_rows({"[a] 50% & <b> #1 γ ≥ α {x} \\input ~^$": {"tau": 0.1}})
    fill(study, lambda s: 70)
    Path("awkward.tex").write_text(Section(replace(study, name="my study"), RECORDS).texts()["my study.tex"])
    tables = [Path("awkward.tex"), *sorted(ROOT.glob("results/tables/*.tex"))]
    body = "".join(f"{table.read_text()}\\clearpage\n" for table in tables)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("all.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    for _ in range(2):  # a label that is used twice shows only in the second pass
        done = subprocess.run(
            ["pdflatex", "-interaction=nonstopmode", "all.tex"], capture_output=True, errors="replace"
        )
    assert done.returncode == 0 and "Overfull" not in done.stdout and "multiply" not in done.stdout, done.stdout[-3000:]
    assert len(tables) > 5


def test_a_folder_holds_only_the_studies_that_were_run_there():
    fill(table7(), lambda s: 70)
    reproduce("table7", train=False)
    written = sorted(path.name for folder in ("tables", "figures") for path in Path("results", folder).glob("*"))
    assert written == ["table7.csv", "table7.md", "table7.tex"] and not Results(Path("results")).outdated()
    page = Path("results/README.md").read_text()
    assert page.count("Table 4: Office-31") == 1 and page.index("70.0") < page.index("| Verdict |")

    fill(cut(table4(), methods="dann"), lambda s: 60)
    Results(Path("results")).write()
    assert "Symmetric noise 0.5" not in Path("results/tables/table4.md").read_text()
    shutil.rmtree("results/records/office31")
    Results(Path("results")).write()
    assert not list(Path("results/tables").iterdir())
