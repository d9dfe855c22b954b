"""One RSLR epoch written the usual way, from stock torchvision parts, as the reference for speed."""

import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.mixture import GaussianMixture
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

Item = Path | np.ndarray
Size = tuple[int, int]  # the samples of a set, and of one batch of it


def pil_views(size: int, *, digits: bool) -> dict[str, Callable]:
    """The plain, weak and strong transforms, from a PIL image to a normalised tensor."""
    resize = T.Resize((size, size) if digits else (size * 8 // 7,) * 2)
    shift = T.RandomCrop(size, padding=size // 8 if digits else 0, padding_mode="reflect")
    weak = [resize, shift] if digits else [resize, shift, T.RandomHorizontalFlip()]
    finish = [T.ToTensor(), T.Normalize([0.5] * 3, [0.25] * 3)]
    return {
        "plain": T.Compose([resize, T.CenterCrop(size), *finish]),
        "weak": T.Compose([*weak, *finish]),
        "strong": T.Compose([*weak, T.RandAugment(2), *finish, T.RandomErasing(1, (0.02, 0.25), (1, 1))]),
    }


class Images(Dataset):
    def __init__(self, items: list[Item], labels: Iterable[int], transform: Callable) -> None:
        self.items, self.labels, self.transform = items, list(labels), transform

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, i: int) -> tuple[Tensor, int]:
        item = self.items[i]
        image = Image.open(item) if isinstance(item, Path) else Image.fromarray(item)
        return self.transform(image.convert("RGB")), self.labels[i]


class ConventionalEpoch:
    """`sizes` fixes the samples and the batch of each set, so that the steps equal those of the run compared with."""

    def __init__(
        self, extractor: nn.Module, heads: list[nn.Module], views: dict[str, Callable], batch_size: int, workers: int
    ) -> None:
        self.extractor, (self.tnet, *self.lnets), self.views = extractor, heads, views
        self.batch_size, self.workers, self.device = batch_size, workers, next(extractor.parameters()).device
        self.networks = nn.ModuleList([extractor, *heads])
        self.optimizer = torch.optim.SGD(self.networks.parameters(), 0.001, momentum=0.9, weight_decay=4e-4)

    def loader(self, items: list[Item], labels: Iterable[int], view: str, **options: object) -> DataLoader:
        images = Images(items, labels, self.views[view])
        return DataLoader(images, self.batch_size, num_workers=self.workers, **options)  # type: ignore[arg-type]

    @torch.no_grad()
    def logits(self, items: list[Item], view: str, heads: list[nn.Module]) -> Tensor:
        outputs = []
        for images, _ in self.loader(items, [0] * len(items), view):
            features = self.extractor(images.to(self.device))
            outputs.append(sum(head(features) for head in heads).cpu())  # type: ignore[union-attr]
        return torch.cat(outputs)

    def select(self, items: list[Item], candidates: Iterable[int], count: int) -> tuple[list[Item], list[int]]:
        weak, strong = (self.logits(items, view, self.lnets).softmax(1) for view in ("weak", "strong"))
        by_class: dict[int, list[tuple[bool, float, int]]] = {}
        for i in candidates:
            label = int(weak[i].argmax())
            agrees, confidence = label == int(strong[i].argmax()), float(weak[i].max() + strong[i].max()) / 2
            by_class.setdefault(label, []).append((agrees, confidence, i))
        rounds = itertools.zip_longest(*(sorted(rows, reverse=True) for rows in by_class.values()))
        chosen = [row[2] for rows in rounds for row in rows if row][:count]
        return [items[i] for i in chosen], [int(weak[i].argmax()) for i in chosen]

    def train(self, head: nn.Module, sets: list[tuple[list[Item], list[int], str, int]]) -> None:
        self.networks.train()
        steps, loaders = math.ceil(len(sets[0][0]) / self.batch_size), []
        for items, labels, view, width in sets:
            if items:
                order = np.resize(np.random.default_rng(0).permutation(len(items)), (steps, width)).tolist()
                images = Images(items, labels, self.views[view])
                loaders.append(DataLoader(images, batch_sampler=order, num_workers=self.workers))
        for parts in zip(*loaders, strict=True):
            losses = [F.cross_entropy(head(self.extractor(x.to(self.device))), y.to(self.device)) for x, y in parts]
            loss = torch.stack(losses).sum()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            loss.item()

    def __call__(self, source: list[Item], labels: list[int], target: list[Item], sizes: list[list[Size]]) -> None:
        self.networks.eval()
        splits = []
        for lnet, ((n_clean, _), (n_recycled, _), _) in zip(self.lnets, reversed(sizes[:2]), strict=True):
            losses = F.cross_entropy(self.logits(source, "plain", [lnet]), torch.tensor(labels), reduction="none")
            scaled = ((losses - losses.min()) / (losses.max() - losses.min())).numpy()[:, None]
            mixture = GaussianMixture(2, tol=1e-2, reg_covar=5e-4).fit(scaled)
            order = np.argsort(-mixture.predict_proba(scaled)[:, mixture.means_.argmin()])
            clean = [source[i] for i in order[:n_clean]], [labels[i] for i in order[:n_clean]]
            splits.append((clean, self.select(source, order[n_clean:], n_recycled)))
        selected = self.select(target, range(len(target)), sizes[0][2][0])
        phases = [
            [(*clean, "weak"), (*recycled, "strong"), (*selected, "strong")] for clean, recycled in reversed(splits)
        ]
        for head, sets, its_sizes in zip(
            [*self.lnets, self.tnet], [*phases, [(*selected, "weak")]], sizes, strict=True
        ):
            self.train(head, [(*one, width) for one, (_, width) in zip(sets, its_sizes, strict=True)])
