"""What one LNet step asks of a GPU, counted on the tests' stand-in. A count is not a time."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from rslr import RSLR
from rslr.pretrained.backbones import Pretrained
from rslr.problem import PixelDomain, Problem
from rslr.settings import RSLRSettings
from rslr.training import Trainer

from .timing import report

# Launches do not depend on the images' size. Half of them are clean, which makes a phase of about 10 steps, as on DSLR.
IMAGES, SIDE, CLASSES = 640, 16, 4


def count_step(gpu: Any, architecture: str) -> tuple[dict[str, float], dict[str, float]]:
    """The counts of a mean step in an LNet's phase of self-training, and those of its augmentation alone."""
    whole, augmentation, steps_taken = Counter[str](), Counter[str](), []

    class CountedDomain(PixelDomain):
        def view(self, *arguments: Any) -> torch.Tensor:
            before = gpu.counts.copy()
            views = super().view(*arguments)
            augmentation.update(gpu.counts - before)
            return views

    class OnePhase(Trainer):
        def descend(self, name: str, loss_of: Any, drawn: Any, steps: int, **options: Any) -> None:
            augmentation.clear()
            before = gpu.counts.copy()
            super().descend(name, loss_of, drawn, steps, **options)
            whole.update(gpu.counts - before)
            steps_taken.append(steps)
            raise InterruptedError

    device, rng = torch.device("cuda"), np.random.default_rng(0)
    domain = CountedDomain(
        rng.integers(256, size=(IMAGES, 3, SIDE, SIDE), dtype=np.uint8), device, size=SIDE, mirror=True
    )
    network = Pretrained(architecture, SIDE).to(device=device, memory_format=torch.channels_last)
    labels = torch.as_tensor(rng.integers(CLASSES, size=IMAGES), device=device)
    problem = Problem(domain, labels, domain, CLASSES, lambda: network, network.model.num_features, frozen=False)
    with suppress(InterruptedError):
        RSLR.load()(problem, RSLRSettings(warmup_epochs=0, lr_extractor=0, lr_head=0), OnePhase())
    step, its_augmentation = (
        {name: n / steps_taken[0] for name, n in counts.items()} for counts in (whole, augmentation)
    )
    return step, its_augmentation


def launches() -> None:
    from tests.simulated_gpu import simulated

    with simulated("H100") as gpu:
        step, augmentation = count_step(gpu, "resnet50")
    share, uploads = augmentation["launches"] / step["launches"], step["uploads"]
    work = "An LNet step of ResNet-50 on a simulated H100"
    report(f"{work}: launches", f"{step['launches']:.0f}", "", f"{share:.0%} are augmentation", "22%", share <= 0.22)
    report("The same: uploads", f"{uploads:.1f}", "", "", "12", uploads <= 12)
