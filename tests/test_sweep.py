import io
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from miniatures import write_office_home

from rslr.base.progress import Progress
from rslr.errors import InputError, TrainingError
from rslr.paper.grids import Grid, Study, narrow, per_method, per_task
from rslr.paper.jobs import Records, Run
from rslr.paper.reproducing import reproduce
from rslr.paper.studies import figure6, figure7, find_studies, table4, table7
from rslr.paper.sweep import worker
from rslr.paper.sweep.plans import plan
from rslr.paper.sweep.pool import sweep
from rslr.paper.sweep.slurm import Slurm

ROOT = Path(__file__).parents[1]
RSLR = Path(sys.executable).with_name("rslr")
HAS_SLURM = all(
    shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in ("slurmctld", "slurmd", "sbatch")
)
needs_slurm = pytest.mark.skipif(not (HAS_SLURM or os.environ.get("RSLR_TEST_TOOLS")), reason="Slurm is not installed")
SHORT = {"epochs": 1, "steps_per_epoch": 2}

# Methods from outside the package. Each notes its calls in calls.txt.
OUTSIDE = """
import os
import signal
from rslr.errors import Collapsed
from rslr.methods import Method

def fit(problem, settings, trainer):
    from rslr.baselines.source_only import fit_source_only
    with open("calls.txt", "a") as calls:
        print(trainer.seed, os.getpid(), file=calls)
    return fit_source_only(problem, settings, trainer)

def collapse(*_):
    raise Collapsed("Nothing is left.")

def warned(problem, settings, trainer):
    # Slurm warns of its time limit in the second epoch, unless the run has resumed after the first.
    trainer._checkpoint_due = 0
    for done, _ in enumerate(trainer.epochs("waiting", 2, state=[])):
        if done:
            os.kill(os.getpid(), signal.SIGUSR2)
    return fit(problem, settings, trainer)

WARNED = Method("warned", warned)
GOOD = Method("good", fit)
BUGGY = Method("buggy", lambda *_: 1 / 0)
COLLAPSING = Method("collapsing", collapse)
DYING = Method("dying", lambda *_: os._exit(9))
"""


@pytest.fixture
def outside(tmp_path, monkeypatch):
    (tmp_path / "outside.py").write_text(OUTSIDE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    yield
    sys.modules.pop("outside", None)


@pytest.fixture
def study_of(tiny_backbone, office_home, outside):
    def build(*methods, tasks=("Ar2Cl",), seeds=(0,)):
        base = {"backbone": tiny_backbone["backbone"], "image_size": 32, **SHORT}
        return Study("mine", "Mine", [Grid("Grid", per_method(*methods), per_task(tasks), tasks, base)], seeds)

    return build


def run(study, **options):
    return sweep([study], "results", mode="frozen", device="cpu", **options)


def statuses(result):
    return [outcome.status for outcome in result.outcomes]


def calls():
    return [line.split() for line in Path("calls.txt").read_text().splitlines()]


def record_files():
    return sorted(Path("results/records").rglob("*.json"))


def test_cells_run_once_seed_by_seed_and_leave_small_portable_records(study_of, tmp_path):
    study = study_of("outside:GOOD", tasks=("Ar2Cl", "Cl2Ar"), seeds=(0, 1))
    assert statuses(sweep([study, study], "results", device="cpu")) == ["ran"] * 4
    assert statuses(run(study)) == ["kept"] * 4
    assert [seed for seed, _ in calls()] == ["0", "0", "1", "1"]
    assert [path for path in Path("results").rglob("*") if path.is_file() and path not in record_files()] == []
    for path in record_files():
        assert re.fullmatch(r"[\w.=-]+", path.name)
        assert path.stat().st_size < 3000
        assert str(tmp_path.parent) not in path.read_text()


@pytest.mark.parametrize("field", ["revision", "data", "weights"])
def test_a_record_of_another_identity_is_replaced_and_kept_aside(study_of, field):
    study = study_of("outside:GOOD")
    run(study)
    (path,) = record_files()
    path.write_text(json.dumps(json.loads(path.read_text()) | {field: "another"}))
    (outcome,) = run(study).outcomes
    assert outcome.status == "ran" and "stale" in outcome.detail
    assert json.loads(path.read_text())[field] != "another"
    assert json.loads(next(Path("results/earlier").rglob("*.json")).read_text())[field] == "another"


def test_changed_images_are_noticed(study_of, tmp_path, monkeypatch):
    write_office_home(tmp_path / "data")
    monkeypatch.setenv("RSLR_DATA", str(tmp_path / "data"))
    study = study_of("source_only")
    run(study)
    next((tmp_path / "data").glob("*/Art/Bike/*.jpg")).unlink()
    assert statuses(run(study)) == ["ran"]


def test_a_miniature_never_replaces_a_record_of_the_real_data(study_of):
    study = study_of("outside:GOOD")
    run(study)
    (path,) = record_files()
    path.write_text(real := json.dumps(json.loads(path.read_text()) | {"official_data": True, "data": "real"}))
    with pytest.raises(TrainingError, match="another results folder"):
        run(study).check()
    assert path.read_text() == real and len(calls()) == 1


def test_a_failure_does_not_stop_the_rest_and_a_collapse_is_a_result(study_of):
    study = study_of("outside:BUGGY", "outside:COLLAPSING", "outside:GOOD")
    result = run(study)
    assert statuses(result) == ["failed", "collapsed", "ran"]
    with pytest.raises(TrainingError, match="ZeroDivisionError"):
        result.check()
    assert statuses(run(study)) == ["failed", "kept", "kept"]


def test_missing_data_is_looked_for_once(study_of, monkeypatch):
    attempts, prepare = [], worker.prepare
    monkeypatch.setattr(worker, "prepare", lambda config, *rest: attempts.append(config.task) or prepare(config, *rest))
    result = run(study_of("source_only", tasks=("A2W", "D2A", "Ar2Cl"), seeds=(0, 1)))
    assert sorted(statuses(result)) == ["failed"] * 4 + ["ran"] * 2
    assert attempts == ["A2W", "Ar2Cl", "Ar2Cl"]


def test_a_run_that_another_sweep_holds_is_put_off_and_not_repeated(study_of, monkeypatch):
    first, both = study_of("outside:GOOD"), study_of("outside:GOOD", seeds=(0, 1))
    holding, release, write = threading.Event(), threading.Event(), Records.write

    def write_in_turn(self, job, record):
        if job.seed == 0:
            holding.set()
            assert release.wait(120)
        write(self, job, record)
        release.set()

    monkeypatch.setattr(Records, "write", write_in_turn)
    other = threading.Thread(target=run, args=[first])
    other.start()
    assert holding.wait(120)
    result = run(both)
    other.join()
    assert [(outcome.name[-1], outcome.status) for outcome in result.outcomes] == [("1", "ran"), ("0", "kept")]
    assert len(calls()) == 2


def test_workers_are_long_lived_and_a_dead_one_costs_one_run(study_of):
    good, dying = study_of("outside:GOOD", seeds=range(4)), study_of("outside:DYING", seeds=[4])
    result = sweep([good, dying], "results", device="cpu", workers=2)
    assert sorted(statuses(result)) == ["failed"] + ["ran"] * 4
    processes = {int(pid) for _, pid in calls()}
    assert len(processes) <= 2 and os.getpid() not in processes
    assert "1 threads" in json.loads(record_files()[0].read_text())["device"]


def test_a_killed_sweep_resumes_and_ends_like_an_unbroken_one(tiny_backbone, office_home, outside):
    command = [RSLR, "reproduce", "table6", "--methods", "outside:GOOD", "--tasks", "Ar2Cl", "--seeds", "0-5"]
    for name, value in (tiny_backbone | SHORT | {"steps_per_epoch": 40}).items():
        command += [f"--{name}", str(value)]
    command.append("--no-tables")
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        next(line for line in process.stdout if " ran " in line)
        process.kill()
    finished = {path: path.read_bytes() for path in record_files()}
    subprocess.run(command, check=True, capture_output=True)
    assert finished and all(path.read_bytes() == content for path, content in finished.items())
    subprocess.run([*command, "--results", "unbroken"], check=True, capture_output=True)
    resumed, unbroken = (
        [json.loads(path.read_text())["calibration_error"] for path in sorted(Path(folder, "records").rglob("*.json"))]
        for folder in ("results", "unbroken")
    )
    assert len(resumed) == 6 and resumed == unbroken


@needs_slurm
def test_a_real_slurm_job_array(tiny_backbone, office_home, outside):
    command = [RSLR, "reproduce", "table6", "--methods", "outside:GOOD", "--tasks", "Ar2Cl", "--no-tables"]
    command += ["--slurm", "--partition", "local", "--minutes", "10", "--workers", "2"]
    for name, value in (tiny_backbone | SHORT).items():
        command += [f"--{name}", str(value)]
    done = subprocess.run([ROOT / "scripts/slurm_one_node.sh", *command], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(seed for seed, _ in calls()) == ["0", "1", "2"] and len({pid for _, pid in calls()}) == 2
    assert len(record_files()) == 3 and "3 ran" in done.stdout


@needs_slurm
def test_a_slurm_task_stops_at_its_time_limit_and_resumes_later(tiny_backbone, office_home, outside):
    command = [ROOT / "scripts/slurm_one_node.sh", RSLR, "reproduce", "table6", "--methods", "outside:WARNED"]
    command += ["--tasks", "Ar2Cl", "--no-tables", "--slurm", "--minutes", "10", "--workers", "1"]
    for name, value in (tiny_backbone | SHORT).items():
        command += [f"--{name}", str(value)]
    first = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert first.returncode == 1 and "out of time" in first.stdout + first.stderr and not record_files()
    subprocess.run(command, capture_output=True, timeout=600)
    assert [seed for seed, _ in calls()] == ["0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_slurm_task_whose_gpu_does_not_work_fails(study_of, monkeypatch):
    def on_this_machine(run_share, jobs, records, device, *_):
        return iter(run_share(jobs, records, device))

    monkeypatch.setattr("rslr.paper.sweep.pool.run_array", on_this_machine)
    with pytest.raises(TrainingError, match="cuda is not available"):
        sweep([study_of("source_only")], "results", slurm=Slurm(gpus=1)).check()
    assert not record_files()


@pytest.mark.parametrize("overrides, mode", [({}, "finetune"), ({"backbone": "vit_small_patch14_dinov2"}, "frozen")])
def test_on_gpus_auto_fine_tunes_only_what_has_been_seen_to_work(overrides, mode):
    screen = io.StringIO()
    sweep(narrow([table7()], overrides=overrides), slurm=Slurm(gpus=1), dry_run=True, progress=Progress(screen))
    assert set(re.findall("symmetric0.4-([a-z]+)", screen.getvalue())) == {mode}


def test_a_dry_run_lists_costs_and_writes_nothing():
    command = [RSLR, "reproduce", "table7", "sensitivity", "--dry-run", "--mode", "frozen", "--seeds", "0"]
    screen = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "44 runs: 44 not run. About 7 min" in screen
    assert not list(Path().iterdir())


@pytest.mark.parametrize("figure, field", [(figure6, "embedding"), (figure7, "history")])
def test_the_runs_that_a_figure_shares_with_table_4_keep_what_it_draws(figure, field):
    steps = plan([table4()], "frozen", Records(Path("results")))
    drawn = {job.name for job in figure().jobs("frozen")}
    kept = {step.job.name for step in steps if field in step.job.keep}
    assert kept == drawn & {step.job.name for step in steps} != set()


def test_figures_are_drawn_from_what_a_sweep_keeps(study_of):
    study = study_of("rslr")
    base = {name: value for name, value in study.grids[0].base.items() if name != "steps_per_epoch"}
    grid = Grid("Grid", per_method("rslr"), per_task(["Ar2Cl"]), ["Ar2Cl"], base)
    run(Study("mine", "Mine", [grid], keep=frozenset({"history", "embedding"})))
    record = json.loads(record_files()[0].read_text())
    assert len(record["embedding"]["x"]) == len(record["embedding"]["labels"]) == 40
    assert "target_accuracy" in record["history"][-1]
    assert reproduce("figure5", write=False, device="cpu").figures["figure5"].axes[0].patches


def test_names_differ_exactly_where_configurations_do():
    jobs = [job for study in find_studies(["all"]) for job in study.jobs("frozen") if isinstance(job, Run)]
    pairs = {(job.name.lower(), json.dumps(job.described)) for job in jobs if job.seed == 0}
    assert len(pairs) == len({name for name, _ in pairs}) == len({described for _, described in pairs})
    assert all(job.settings["mode"] == "frozen" for job in jobs if job.config.chosen_method.frozen_only)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": "rsrl"}, "Did you mean 'rslr'"),
        ({"methods": "dann"}, "method of this study"),
        ({"tasks": "A2X"}, "Unknown task"),
        ({"seeds": "2-0"}, "seeds"),
        ({"overrides": {"tua": 1}}, "Unknown override"),
        ({"overrides": {"noise": 0.2}}, "Unknown override"),
        ({"overrides": {"lnets": 1}}, "sets lnets itself"),
        ({"overrides": {"tau": 7}}, "between 0 and 1"),
    ],
)
def test_bad_requests_are_refused_before_any_run(options, message):
    with pytest.raises(InputError, match=message):
        sweep(narrow([table7()], **options), "results", mode="frozen")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("notebook", "task", "runs"), [("table5", "Ar2Cl", 6), ("table6", "Rw2Pr", 2), ("table3", "S2M", 8)]
)
def test_notebooks_run_through_on_miniatures(
    papermill, tiny_backbone, miniature_root, monkeypatch, notebook, task, runs
):
    monkeypatch.setenv("RSLR_DATA", str(miniature_root))
    settings = SHORT | {"warmup_epochs": 1} | ({"device": "cpu"} if notebook == "table3" else tiny_backbone)
    code, screen = papermill(f"paper/{notebook}.ipynb", tasks=task, methods="source_only,rslr", seeds=0, **settings)
    assert code == 0, screen
    assert len(record_files()) == runs
    assert Path(f"results/custom/{notebook}.md").read_text().count("(not the real data)") >= runs
    assert not Path(f"results/tables/{notebook}.md").exists()
