"""Runs `accelerator_checks.py` in a process of its own for each stand-in device, and for a real one if there is any."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from simulated_gpu import MODELS

REAL = [
    pytest.param(name, marks=pytest.mark.skipif(not backend.is_available(), reason=f"no real {name} device"))
    for name, backend in {"cuda": torch.cuda, "mps": torch.mps}.items()
]


@pytest.mark.parametrize("accelerator", [*MODELS, *REAL])
def test_every_method_mode_and_command(accelerator, tmp_path):
    checks = Path(__file__).with_name("accelerator_checks.py")
    command = [sys.executable, "-m", "pytest", checks, "--basetemp", tmp_path / "checks", "--tb=short"]
    done = subprocess.run(command, env=os.environ | {"ACCELERATOR": accelerator}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
