import pickle
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace

import pytest

from rslr import Config, Method, register
from rslr.cli.options import parse_settings
from rslr.config import METHODS
from rslr.errors import InputError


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
        ({"preset": "mine"}, "paper, authors"),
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
@pytest.mark.parametrize("mode", ["auto", "finetune"])
def test_the_preset_paper_has_the_papers_values(task, batch_size, gamma_start, mode):
    s = Config(task=task, mode=mode, preset="paper").settings
    assert (s.optimizer, s.momentum, s.weight_decay, s.lr_extractor, s.lr_head) == ("sgd", 0.9, 0.0004, 0.01, 0.1)
    assert (s.batch_size, s.gamma_start, s.gamma_step, s.gamma_limit, s.tau) == (
        batch_size,
        gamma_start,
        0.05,
        0.8,
        0.6,
    )


@pytest.mark.parametrize("name", [name for name, method in METHODS.built_in.items() if not method.frozen_only])
@pytest.mark.parametrize("task", ["D2A", "own", "U2M"])
def test_pretrained_weights_are_fine_tuned_gently(name, task):
    resnet, transformer = (
        Config(task=task, method=name, mode="finetune", backbone=backbone).settings
        for backbone in ("resnet50.tv_in1k", "folder/vit_small_patch14_dinov2.safetensors")
    )
    assert resnet.optimizer == "sgd" and resnet.lr_extractor <= 0.003
    assert transformer.optimizer == "adamw" and transformer.lr_extractor <= 1e-5


def test_auto_does_not_fine_tune_a_method_that_no_one_has_seen_fine_tuned():
    register(Method("unseen", print))
    modes = [Config(task="D2A", method=name).automatic_mode(on_gpu=True) for name in ("unseen", "rslr")]
    assert modes == ["frozen", "finetune"]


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
    code = "import sys, rslr.cli.main; rslr.Config(); print(*{'torch', 'numpy', 'sklearn', 'nbdev'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
