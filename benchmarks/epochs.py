"""An epoch of RSLR against the conventional loop, and of DANN against skada."""

from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from rslr import Config
from rslr.datasets.photos import domain_folder
from rslr.networks import digit_network, three_layer_head
from rslr.problem import Problem
from rslr.runs.run import Prepared, prepare
from rslr.runs.setup import build_problem
from rslr.training import Trainer, batches

from .conventional import ConventionalEpoch, Item, Size, pil_views
from .timing import DEVICE, LOADER_WORKERS, ON_GPU, now, report_ratio, seconds


class WatchedTrainer(Trainer):
    """Keeps the time of each epoch and the sizes of RSLR's streams in each phase."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[list[Size]] = []
        self.drawn: list[Size] = []
        self.seconds: list[float] = []

    def epochs(self, *args: Any, **options: Any) -> Any:
        for epoch in super().epochs(*args, **options):
            started = now()
            yield epoch
            self.seconds.append(now() - started)

    def descend(self, *args: Any, **options: Any) -> None:
        self.sizes.append(self.drawn)
        self.drawn = []
        super().descend(*args, **options)

    def batches(self, idx: Tensor, *args: int) -> Tensor:
        rows = batches(idx, *args)
        self.drawn.append((len(idx), rows.shape[1]))
        return rows


def train(config: Config) -> tuple[Prepared, Problem, WatchedTrainer]:
    prepared, trainer = prepare(config), WatchedTrainer()
    problem = build_problem(prepared.benchmark.inputs, prepared.config, prepared.backbone)
    with patch("rslr.algorithm.fit.batches", trainer.batches):
        config.chosen_method.load()(problem, prepared.config.settings, trainer)
    return prepared, problem, trainer


def stock_digit_cnn() -> nn.Sequential:
    """The digit CNN in the usual order, ReLU before pooling, on inputs that the loader has normalised."""
    _, conv1, pool1, relu1, conv2, pool2, relu2, *rest = digit_network("digit_cnn")
    return nn.Sequential(conv1, relu1, pool1, conv2, relu2, pool2, *rest)


def compare_rslr(name: str, config: Config, target: float) -> None:
    prepared, problem, trainer = train(replace(config, domain_statistics=False, freeze_statistics=False))  # as the peer
    inputs, items = prepared.benchmark.inputs, list[list[Item]]()
    for images, domain in ((inputs.source, "webcam"), (inputs.target, "amazon")):
        if problem.digits:
            items.append([np.asarray(images.open(i)) for i in range(len(images))])
        else:
            folder = domain_folder("office31", domain)
            items.append([folder / path for path in images.names])
    extractor = prepared.backbone.build().model if prepared.backbone else stock_digit_cnn()
    heads = [three_layer_head(problem.feature_dim, problem.n_classes, digits=problem.digits) for _ in range(3)]
    views = pil_views(config.data.image_size, digits=problem.digits)
    epoch = ConventionalEpoch(
        extractor.to(DEVICE), [head.to(DEVICE) for head in heads], views, config.settings.batch_size, LOADER_WORKERS
    )
    labels = inputs.noisy_labels.tolist()
    peer = seconds(lambda: epoch(items[0], labels, items[1], trainer.sizes[-3:]), repeats=1 + ON_GPU)
    report_ratio(name, trainer.seconds[-1], peer, 5 if ON_GPU else target)


def digit_epoch() -> None:
    config = Config(task="M2U", source_size=3000, target_size=3000, warmup_epochs=2, epochs=1, gamma_start=0.5)
    compare_rslr("RSLR epoch, digit CNN, 3,000 + 3,000 images", config, 2)


def resnet_epoch() -> None:
    size = 0 if ON_GPU else 48
    config = Config(task="W2A", mode="finetune", source_size=size, target_size=size, warmup_epochs=1, epochs=1)
    name = f"RSLR epoch, fine-tuned ResNet-50, {f'{size} + {size} images' if size else 'all of W2A'}"
    compare_rslr(name, config, 1.7)


def dann_epoch() -> None:
    from skada.deep import DANN

    config = Config(task="M2U", method="dann", source_size=2560, target_size=2560, epochs=2, batch_size=64)
    _, problem, trainer = train(replace(config, steps_per_epoch=40))
    views = [
        domain.view(problem.source_idx, "plain").float().cpu() / 255 for domain in (problem.source, problem.target)
    ]

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.features, self.head = stock_digit_cnn(), three_layer_head(128, 10, digits=True)

        def forward(self, images: Tensor, sample_weight: object = None) -> Tensor:
            return self.head(self.features(images))

    peer = DANN(
        Network(), "features", num_features=128, batch_size=64, max_epochs=1, train_split=None, verbose=0, device=DEVICE
    )
    x, y = torch.cat(views).numpy(), np.concatenate([problem.noisy_labels.cpu(), np.full(2560, -1)])
    timed = seconds(lambda: peer.fit(x, y, sample_domain=np.repeat([1, -2], 2560)), repeats=2)
    report_ratio(
        "DANN epoch, digit CNN, 40 steps, against skada (which does not augment)", trainer.seconds[-1], timed, 2
    )
