import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace

import pytest

from rslr import Config, Method, register
from rslr.errors import InputError
from rslr.options import parse_settings


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"task": "D2X"}, "Choose from demo, A2W"),
        ({"method": "rsrl"}, "Did you mean 'rslr'"),
        ({"noize": 0.2}, "Did you mean 'noise'"),
        ({"noise": 40}, "between 0 and 1"),
        ({"noise": -0.1}, "between 0 and 1"),
        ({"noise": "nan"}, "between 0 and 1"),
        ({"noise_type": "uniform"}, "symmetric, pair, mixed"),
        ({"epochs": 0}, "at least 1"),
        ({"seed": 1.5}, "whole number"),
        ({"rebalance": "maybe"}, "true or false"),
        ({"method": "source_only", "tau": 0.5}, "Unknown source_only setting 'tau'"),
        ({"device": "gpu"}, "cuda"),
        ({"preset": "paper"}, "authors"),
        ({"task": "U2M", "mode": "frozen"}, "from scratch"),
        ({"task": "U2M", "image_size": 64}, "takes image_size 32"),
        ({"task": "U2M", "noise_type": "mixed"}, "erases a digit"),
        ({"method": "nowhere:METHOD"}, "PYTHONPATH"),
    ],
)
def test_a_mistake_is_refused_with_the_fix(values, message):
    with pytest.raises(InputError, match=message):
        Config(**values)


@pytest.mark.parametrize(
    ("task", "batch_size", "gamma_start"), [("D2A", 32, 0.4), ("Ar2Cl", 32, 0.4), ("S2M", 128, 0.1)]
)
def test_defaults_are_the_papers(task, batch_size, gamma_start):
    s = Config(task=task).settings
    assert (s.momentum, s.weight_decay) == (0.9, 0.0004)
    assert (s.lr_extractor, s.lr_head) == ((0.002, 0.02) if task == "S2M" else (0.01, 0.1))  # a marked departure
    assert (s.batch_size, s.gamma_start, s.gamma_step, s.gamma_limit, s.tau) == (
        batch_size,
        gamma_start,
        0.05,
        0.8,
        0.6,
    )


def test_own_value_beats_the_preset_which_beats_the_default():
    settings = Config(task="M2S", noise_type="pair", preset="authors", tau=0.7).settings
    assert (settings.tau, settings.lr_head, settings.batch_size, settings.confidence_penalty) == (0.7, 0.02, 128, True)


def test_config_is_a_frozen_value():
    config = Config(task="D2A", tau=0.5)
    assert {config} == {pickle.loads(pickle.dumps(config)), replace(Config(tau=0.5), task="D2A")}
    with pytest.raises(FrozenInstanceError):
        config.seed = 1


def test_a_built_in_method_cannot_be_replaced():
    with pytest.raises(InputError, match="built-in"):
        register(Method("rslr", print))


def test_stray_word_on_the_command_line_is_refused():
    with pytest.raises(InputError, match="Unexpected argument 'D2A'"):
        parse_settings(["D2A"])


def test_configuration_and_command_line_import_nothing_heavy():
    code = "import sys, rslr.cli; rslr.Config(); print(*{'torch', 'numpy', 'sklearn', 'nbdev'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
