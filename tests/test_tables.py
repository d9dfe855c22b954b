import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from rslr.errors import InputError
from rslr.paper.grids import narrow
from rslr.paper.jobs import Records
from rslr.paper.report.claims import CLAIMS, verdict
from rslr.paper.report.entries import Reader
from rslr.paper.report.page import Section
from rslr.paper.reproducing import reproduce
from rslr.paper.studies import (
    figure6,
    figure7,
    find_studies,
    label_shift,
    noise_rate,
    plus_shift,
    table4,
    table4_reduced,
    table7,
)

RECORDS = Records(Path("results"))


def fill(study, accuracy, *, mode="frozen", **fields):
    """Made-up records. `accuracy` maps a run's settings to a number, to "collapsed", or to None for no record."""
    for run in {job.name: job for job in study.jobs(mode)}.values():
        if (value := accuracy(run.settings)) is not None:
            result = {"collapsed": "Nothing is left."} if value == "collapsed" else {"accuracy": value, **fields}
            RECORDS.path(run).parent.mkdir(parents=True, exist_ok=True)
            record = {"format": 1, **run.described, "official_data": True, **result}
            RECORDS.path(run).write_text(json.dumps(record))


def row(study, label):
    lines = Section(study, RECORDS).markdown.splitlines()
    return [[text.strip() for text in line.split("|")[2:-1]] for line in lines if line.startswith(f"| {label} |")]


def readers():
    return {study.name: Reader(study, RECORDS) for study in find_studies(["all"])}


def cut(study, **options):
    return narrow([study], **options)[0]


@pytest.fixture
def ablation():
    return cut(table7(), tasks="A2W,D2A")


def test_the_average_is_over_tasks_within_a_seed(ablation):
    fill(ablation, lambda s: {"A2W": [60, 70, 80], "D2A": [50, 40, 30]}[s["task"]][s["seed"]])
    assert row(ablation, "rslr") == [["frozen", "3", "70.0 ± 10.0", "40.0 ± 10.0", "55.0 ± 0.0"]]
    texts = Section(ablation, RECORDS).texts()
    first = next(csv.DictReader(io.StringIO(texts["table7.csv"])))
    assert [first[name] for name in ("method", "mode", "mean", "spread", "seeds")] == [
        "source_only",
        "frozen",
        "70.0",
        "10.0",
        "3",
    ]
    assert r"Source only & frozen & 3 & \textbf{70.0 $\pm$ 10.0}" in texts["table7.tex"]


def test_a_missing_task_is_never_averaged_over(ablation):
    fill(ablation, lambda s: 70 if s["task"] == "A2W" else None)
    assert row(ablation, "rslr")[0][2:] == ["70.0 ± 0.0", "not run", "incomplete"]
    fill(ablation, lambda s: 30 if s["task"] == "D2A" and s["seed"] == 1 else None)
    assert row(ablation, "rslr")[0][2:] == ["70.0 ± 0.0", "30.0 (n=1)", "50.0 (n=1)"]


def test_modes_never_share_a_row(ablation):
    fill(ablation, lambda s: 70)
    assert "Fine-tuned: not run. Fill with `go --mode finetune`." in Section(ablation, RECORDS, "go").markdown
    fill(ablation, lambda s: 90 if s["seed"] == 0 else None, mode="finetune")
    assert [line[:3] for line in row(ablation, "rslr")] == [["frozen", "3", "70.0 ± 0.0"], ["fine-tuned", "1", "90.0"]]


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({"revision": 0}, "stale"),
        ({"config": {"tau": 0.1}}, "stale"),
        ({"official_data": False}, "70.0 ± 0.0 (not the real data)"),
    ],
)
def test_other_records_do_not_pass_as_the_runs(ablation, fields, text):
    fill(ablation, lambda s: 70, **fields)
    assert row(ablation, "rslr")[0][2:] == [text] * 3


def test_survivors_of_a_collapse_are_not_averaged():
    study = cut(table4(), tasks="A2W,D2A", methods="rda")
    fill(study, lambda s: "collapsed" if (s["task"], s["seed"]) == ("D2A", 0) else 50)
    assert row(study, "rda †")[0][2:] == ["50.0 ± 0.0", "collapsed (1 of 3)", "collapsed (1 of 6)"]


def test_further_seeds_count_once_every_run_has_them(ablation):
    fill(ablation, lambda s: 70)
    fill(replace(ablation, seeds=[7]), lambda s: 74 if s["method"] == "rslr" else None)
    assert row(ablation, "rslr")[0][1] == "3"
    fill(replace(ablation, seeds=[7]), lambda s: 74)
    assert row(ablation, "rslr")[0][1:3] == ["4", "71.0 ± 2.0"]


def test_the_error_ratio_is_against_the_best_peer():
    fill(plus_shift(), lambda s: {"logistic": 60, "cleanlab": 80, "skada": 70, "rslr_plus": 95}[s["method"]])
    assert row(plus_shift(), "error of rslr_plus ÷ best peer's")[0][2:] == ["0.25 ± 0.00"] * 2


@pytest.mark.parametrize(
    ("mode", "gain", "seeds", "fields", "expected"),
    [
        ("finetune", 5, 3, {}, "**holds**"),
        ("finetune", -5, 3, {}, "**does not hold**"),
        ("finetune", 0.5, 3, {}, "not tested; fine-tuned runs are inconclusive"),
        ("finetune", 5, 1, {}, "not tested; fine-tuned runs are inconclusive"),
        ("finetune", 5, 3, {"official_data": False}, "not tested"),
        ("finetune", 5, 3, {"revision": 0}, "not tested"),
        ("frozen", 5, 3, {}, "not tested; frozen runs agree"),
        ("frozen", -5, 3, {}, "not tested; frozen runs disagree"),
    ],
)
def test_verdicts_follow_the_rule(mode, gain, seeds, fields, expected):
    fill(
        cut(table7(), seeds=range(seeds)), lambda s: 70 + s["seed"] + gain * s.get("recycle", True), mode=mode, **fields
    )
    claim = next(claim for claim in CLAIMS if claim.text == "Removing recycling hurts")
    assert verdict(claim, readers())[0] == expected


@pytest.mark.parametrize(("gain", "word"), [(5, "agree"), (-5, "disagree")])
def test_runs_at_reduced_size_lean_a_verdict_and_stay_out_of_the_full_tables(gain, word):
    fill(table4_reduced(), lambda s: 70 + s["seed"] + gain * (s["method"] == "rslr"), mode="finetune")
    claim = next(claim for claim in CLAIMS if claim.text.startswith("At 0.4 RSLR is best"))
    assert verdict(claim, readers())[0] == f"not tested; fine-tuned runs at reduced size {word}"
    assert row(table4_reduced(), "rslr")[0][:2] == ["fine-tuned", "3"]
    assert not Section(table4(), RECORDS).tables


def test_every_verdict_rests_on_three_seeds():
    names = {name for claim in CLAIMS for name in (claim.study, claim.stand_in) if name}
    assert {len(study.seeds) for study in find_studies(names)} == {3}


def test_every_accuracy_table_has_a_source_only_row():
    for grid in (grid for study in find_studies(["all"]) for grid in study.grids if grid.metric == "accuracy"):
        assert {"source_only", "logistic"} & grid.rows.keys(), grid.title


@pytest.mark.parametrize("build", [figure6, figure7, noise_rate, label_shift])
def test_figures_are_drawn_with_gaps_and_collapses(build):
    extras = {
        "embedding": {"silhouette": 0.2, "x": [0, 999], "y": [0, 999], "labels": [0, 1]},
        "history": [{"target_count": 0, "target_accuracy": None}, {"target_count": 5, "target_accuracy": 80}],
    }
    fill(build(), lambda s: {"rda": "collapsed", "source_only": None}.get(s["method"], 70), **extras)
    images = Section(build(), RECORDS).images()
    assert list(images) == [f"{build.__name__}-frozen.png", f"{build.__name__}-frozen.pdf"]
    assert [(content[:4], len(content) < 300_000) for content in images.values()] == [
        (b"\x89PNG", True),
        (b"%PDF", True),
    ]
    assert Section(build(), RECORDS).images() == images


def test_a_stray_run_of_another_mode_gets_no_empty_row_or_figure():
    study = noise_rate()
    fill(study, lambda settings: 80)
    fill(cut(study, tasks="D2W", methods="rslr"), lambda settings: 90, mode="finetune")
    assert [texts[0] for texts in row(study, "rslr")] == ["frozen"]
    assert list(Section(study, RECORDS).figures) == ["noise_rate-frozen"]


def test_the_command_needs_no_torch_and_check_sees_a_changed_record(ablation):
    def tables(*words):
        script = "import sys; sys.modules['torch'] = None; from rslr.cli.main import main; main()"
        return subprocess.run([sys.executable, "-c", script, "tables", *words], capture_output=True, text=True)

    fill(ablation, lambda s: 70)
    assert tables().returncode == 0
    assert tables("--check").returncode == 0
    fill(ablation, lambda s: 71)
    changed = tables("--check")
    assert changed.returncode == 1 and "README.md, tables/table4.md" in changed.stderr
    assert "71.0" not in Path("results/tables/table7.md").read_text()


def test_a_readme_that_someone_wrote_is_not_replaced():
    Path("README.md").write_text("Mine")
    with pytest.raises(InputError, match="another results folder"):
        reproduce("table7", results=".")
    assert [path.read_text() for path in Path().iterdir()] == ["Mine"]


def test_every_study_has_its_notebook():
    folder = Path(__file__).parents[1] / "nbs" / "paper"
    for study in find_studies(["all"]):
        assert f'from_notebook(\\"{study.name}\\")' in (folder / f"{study.name}.ipynb").read_text(encoding="utf-8")


def test_a_notebook_refuses_a_misspelt_parameter(papermill):
    code, screen = papermill("paper/table7.ipynb", train="false", sedes=0)
    assert code != 0 and "Did you mean 'seeds'" in screen


def test_a_notebook_can_rebuild_without_training(papermill, ablation):
    fill(ablation, lambda s: 77)
    code, screen = papermill("paper/table7.ipynb", "out.ipynb", train="false")
    assert code == 0, screen
    assert "77.0" in Path("out.ipynb").read_text() and "77.0" in Path("results/tables/table7.md").read_text()
