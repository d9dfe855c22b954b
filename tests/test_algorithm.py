"""Which data each of RSLR's networks trains on."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from rslr import RSLR
from rslr.algorithm.labelling import Proposals
from rslr.errors import TrainingError
from rslr.networks import BOTTLENECK_WIDTH, bottleneck
from rslr.problem import Problem
from rslr.settings import RSLRSettings
from rslr.training import Trainer

SIZE, SOURCE, TARGET = 24, 0, 1
VIEWS = ["plain", "weak", "strong"]
EVEN, ODD = set(range(0, SIZE, 2)), set(range(1, SIZE, 2))
GIVEN_LABEL, PSEUDO_LABEL = 0, 1


@dataclass
class Tagged:
    """A domain whose "features" say which domain, sample and view they are."""

    tag: int
    device, batch_size = torch.device("cpu"), 100

    def __len__(self):
        return SIZE

    def view(self, idx, kind):
        return torch.stack([torch.full_like(idx, self.tag), idx, torch.full_like(idx, VIEWS.index(kind))], 1).float()


class Spy(Trainer):
    """Keeps, for each phase of the last epoch, the (domain, view, label) of every sample in each stream."""

    def descend(self, name, loss_of, drawn, steps, **options):
        drawn = [list(batches) for batches in drawn]
        self.seen[name], self.heads[name] = [], options["networks"][1]
        for batches in drawn:
            inputs, labels = (torch.cat(column).long() for column in zip(*batches, strict=True))
            kinds = {
                (tag, VIEWS[view], label)
                for (tag, _, view), label in zip(inputs.tolist(), labels.tolist(), strict=True)
            }
            self.seen[name].append((kinds, set(inputs[:, 1].tolist())))
        super().descend(name, loss_of, drawn, steps, **options)


def label_all_alike(logits_of, settings):
    count = len(logits_of("weak"))
    return Proposals(np.full(count, PSEUDO_LABEL), np.ones(count), np.ones(count, bool))


def train(settings=None, **parts):
    """The first LNet trusts the even samples and the second the odd ones. The first ten that pass are selected."""
    verdicts = iter([np.arange(SIZE) % 2 == 0, np.arange(SIZE) % 2 == 1])
    parts = {
        "divide": lambda losses, settings: next(verdicts),
        "test": label_all_alike,
        "select": lambda labels, *_: np.arange(min(10, len(labels))),
    } | parts
    problem = Problem(
        Tagged(SOURCE), torch.full([SIZE], GIVEN_LABEL), Tagged(TARGET), 2, lambda: bottleneck(3), BOTTLENECK_WIDTH
    )
    spy = Spy()
    spy.seen, spy.heads = {}, {}
    settings = RSLRSettings(warmup_epochs=0, epochs=1, batch_size=12, **settings or {})
    return spy, RSLR.variant("spied", **parts).load()(problem, settings, spy)


@pytest.fixture(scope="module")
def trained():
    return train()


def test_each_lnet_trains_on_the_others_split(trained):
    seen = trained[0].seen
    (_, first_clean), (_, first_recycled), _ = seen["lnet1"]
    (_, second_clean), (_, second_recycled), _ = seen["lnet2"]
    assert (first_clean, second_clean) == (ODD, EVEN)
    assert (first_recycled, second_recycled) == (set(range(0, 20, 2)), set(range(1, 20, 2)))


@pytest.mark.parametrize("lnet", ["lnet1", "lnet2"])
def test_given_labels_are_learnt_on_the_weak_view_and_pseudo_labels_on_the_strong(trained, lnet):
    assert [kinds for kinds, _ in trained[0].seen[lnet]] == [
        {(SOURCE, "weak", GIVEN_LABEL)},
        {(SOURCE, "strong", PSEUDO_LABEL)},
        {(TARGET, "strong", PSEUDO_LABEL)},
    ]


def test_the_tnet_learns_from_the_selected_target_alone_and_is_the_result(trained):
    spy, predictor = trained
    assert spy.seen["tnet"] == [({(TARGET, "weak", PSEUDO_LABEL)}, set(range(10)))]
    assert isinstance(predictor.head, nn.Sequential) and predictor.head is spy.heads["tnet"]
    assert len({id(head) for head in spy.heads.values()}) == 3


def test_without_a_selected_target_the_tnet_learns_from_the_clean_source():
    spy, _ = train(select=lambda *_: [])
    assert spy.seen["tnet"] == [({(SOURCE, "weak", GIVEN_LABEL)}, EVEN)]


def test_a_single_lnet_trains_on_its_own_split():
    spy, _ = train({"lnets": 1})
    assert spy.seen["lnet1"][0][1] == EVEN and "lnet2" not in spy.seen


def test_the_gamma_of_the_schedule_reaches_the_selection():
    shares = []
    train(gamma=lambda epoch, settings: 0.123, select=lambda labels, confidence, gamma, *_: shares.append(gamma) or [0])
    assert shares == [0.123] * 3


@pytest.mark.parametrize(
    ("part", "function"),
    [
        ("divide", lambda losses, settings: losses + 2),
        ("divide", lambda losses, settings: np.full(len(losses), np.nan)),
        ("divide", lambda losses, settings: 0.5),
        ("test", lambda logits_of, settings: logits_of("weak").argmax(1)),
        ("select", lambda labels, *_: labels == PSEUDO_LABEL),
        ("select", lambda labels, *_: [len(labels)]),
        ("gamma", lambda epoch, settings: 40),
        ("gamma", lambda epoch, settings: None),
        ("test", lambda logits_of, settings: Proposals.of(*logits_of("weak").max(1), logits_of("weak")[:, 0] > 0)),
    ],
)
def test_a_part_that_returns_the_wrong_thing_is_named(part, function):
    with pytest.raises(TrainingError, match=f"part `{part}` must return"):
        train(**{part: function})
