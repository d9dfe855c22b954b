"""Choose the defaults of the gradient methods, with the same search for each: `tune.py NETWORK [METHOD ...]`.

It takes the settings in turn and prints the best settings last. Runs are kept in runs/tuning, so it resumes.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rslr.errors import InputError, check_choice
from rslr.paper.jobs import Records, Run
from rslr.paper.studies import DIGIT_METHODS, OFFICE_METHODS, REDUCED_SETTINGS, STAND_IN_SETTINGS
from rslr.paper.sweep.worker import Worker

Values = dict[str, Any]
SEED = 100  # of no table
CLEAR_GAIN = 0.5  # points of accuracy that a change must bring


def each(name: str, *values: Any) -> list[Values]:
    return [{name: value} for value in values]


def rates(*pairs: tuple[float, float]) -> list[Values]:
    return [{"lr_extractor": extractor, "lr_head": head} for extractor, head in pairs]


def together(first: list[Values], second: list[Values]) -> list[Values]:
    return [one | other for one in first for other in second]


LENGTHS = each("min_epoch_steps", 10, 30, 100)
# Two settings of each method's own, each with its starting value first.
TRANSFER, DECAY = each("transfer_weight", 1.0, 0.3, 3.0), each("weight_decay", 4e-4, 4e-3)
CONFIDENCE = each("confidence_threshold", 0.5, 0.35, 0.8)
OWN = {
    "source_only": [each("batch_size", 32, 16, 64), DECAY],
    "mentornet": [each("burn_in", 0.18, 0.08, 0.35), DECAY],
    "dan": [TRANSFER, DECAY],
    "rtn": [TRANSFER, each("entropy_weight", 0.1, 0.3)],
    "dann": [TRANSFER, DECAY],
    "adda": [each("source_share", 0.3, 0.15, 0.6), each("transfer_weight", 1.0, 0.3)],
    "mdd": [each("transfer_weight", 0.1, 0.03, 0.3), each("margin", 4.0, 2.0)],
    "atda": [CONFIDENCE, each("burn_in", 0.4, 0.2)],
    "tcl": [each("burn_in", 0.5, 0.3, 0.7), each("entropy_weight", 0.1, 0.0)],
    "butterfly": [CONFIDENCE, each("burn_in", 0.4, 0.2)],
    "gearnet": [each("burn_in", 0.5, 0.3, 0.7), each("entropy_weight", 0.1, 0.0)],
    "rda": [each("transfer_weight", 0.1, 0.03, 0.3), each("filter_share", 0.2, 0.4)],
    "rslr": [each("warmup_epochs", 5, 3, 8), each("gamma_start", 0.4, 0.2)],
}


@dataclass(frozen=True)
class Network:
    methods: tuple[str, ...]
    tasks: list[Values]
    shared: list[list[Values]]  # the alternatives that every method tries, starting values first


NETWORKS = {
    "frozen": Network(
        (*OFFICE_METHODS, "atda", "butterfly"),
        [{"task": task, "mode": "frozen", "noise": 0.4, "noise_type": "symmetric"} for task in ("A2W", "D2A")],
        [
            # A low rate needs a long run, so the two are searched together.
            together(rates((0.01, 0.01), (0.003, 0.003), (0.03, 0.03), (0.01, 0.1)), each("epochs", 5, 10, 20)),
            LENGTHS,
            each("domain_statistics", False, True),
        ],
    ),
    "mini_cnn": Network(
        DIGIT_METHODS,
        [
            {"task": task, "mode": "finetune", "noise": 0.3, "noise_type": kind, **STAND_IN_SETTINGS}
            for task, kind in (("M2F", "symmetric"), ("U2M", "pair"))
        ],
        [
            each("domain_statistics", True, False),
            rates((0.05, 0.05), (0.015, 0.015), (0.15, 0.15)),
            each("epochs", 10, 5, 16),
            each("momentum", 0.9, 0.5),
        ],
    ),
    "resnet18": Network(
        ("source_only", "rda", "rslr"),
        [{"task": "D2W", "mode": "finetune", "noise": 0.4, "noise_type": "symmetric", **REDUCED_SETTINGS}],
        [rates((0.0002, 0.03), (0.001, 0.01), (0.00005, 0.03), (0.0002, 0.1)), each("epochs", 10, 5, 16)],
    ),
}


def tune(method: str, network: Network, worker: Worker) -> Values:
    """The settings with the best mean accuracy on the network's tasks, after one turn for each setting."""

    def score(settings: Values) -> float:
        runs = [Run({**task, "method": method, "seed": SEED, **settings}) for task in network.tasks]
        outcomes = [worker.attempt(run, wait=True) for run in runs]
        scores = [(worker.records.current(run) or {}).get("accuracy", 0) for run in runs]  # a failed run scores 0
        failures = [outcome.detail for outcome in outcomes if outcome.status == "failed"]
        print(f"{method} {fmean(scores):.1f}", scores, *settings.values(), *failures, flush=True)
        return fmean(scores)

    # RSLR's epochs have no floor, so it spends those trials on its threshold.
    shared = [each("tau", 0.6, 0.3, 0.9) if method == "rslr" and turn is LENGTHS else turn for turn in network.shared]
    turns = shared + OWN[method]
    best = {name: value for start, *_ in turns for name, value in start.items()}
    best_score = score(best)
    for _, *alternatives in turns:
        scored = [(score(best | change), best | change) for change in alternatives]
        top_score, top = max(scored, key=lambda pair: pair[0])
        if top_score > best_score + CLEAR_GAIN:
            best_score, best = top_score, top
    return best


def main(name: str = "", *methods: str) -> None:
    try:
        check_choice("network", name, NETWORKS)
        for method in methods:
            check_choice("method", method, NETWORKS[name].methods)
    except InputError as error:
        sys.exit(str(error))
    worker = Worker(Records(Path("runs", "tuning").absolute()))
    for method in methods or NETWORKS[name].methods:
        print(f"Best for {method}: {tune(method, NETWORKS[name], worker)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
