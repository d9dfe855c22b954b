"""Backbones that read class names, and backbones that are joined."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch

from rslr import Config, Model, run
from rslr.errors import InputError
from rslr.pretrained.image_text import ImageText
from rslr.pretrained.joined import extractor_of, load_any

CPU = torch.device("cpu")


@pytest.fixture
def folder(tiny_image_text):
    return Path(tiny_image_text["backbone"].removeprefix("open_clip:"))


def test_the_names_give_the_logits_that_open_clip_gives(tiny_image_text, tiny_backbone, folder, monkeypatch):
    monkeypatch.setattr("rslr.pretrained.features.cpu_has_bfloat16", lambda: False)
    pixels = np.random.default_rng(0).integers(256, size=(3, 3, 160, 160), dtype=np.uint8)
    backbone = load_any(f"{tiny_backbone['backbone']}+{tiny_image_text['backbone']}", 160)
    ours = extractor_of(backbone, CPU).compute(pixels, [], 0) @ backbone.name_weights(["Alarm_Clock", "Mug"]).T

    model = open_clip.create_model(f"local-dir:{folder}").eval()
    tokens = [[5, 6], [2, 3, 4, 2, 5, 6], [8], [2, 3, 4, 2, 8]]
    statistics = model.visual.trunk.pretrained_cfg
    mean, std = (torch.tensor(statistics[name]).view(3, 1, 1) for name in ("mean", "std"))
    with torch.no_grad():
        texts = model.encode_text(torch.tensor([row + [1] * (8 - len(row)) for row in tokens]), normalize=True)
        images = model.encode_image((torch.from_numpy(pixels) / 255 - mean) / std, normalize=True)
        theirs = model.logit_scale.exp() * images @ torch.nn.functional.normalize(texts[::2] + texts[1::2]).T
    assert np.allclose(ours, theirs, atol=1e-4)


def test_bfloat16_gives_nearly_the_same_features_and_has_its_own_cache(tiny_image_text, monkeypatch):
    pixels, found = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8), []
    for has_it in (False, True):
        monkeypatch.setattr("rslr.pretrained.features.cpu_has_bfloat16", lambda has_it=has_it: has_it)
        found.append(extractor_of(load_any(tiny_image_text["backbone"], 32), CPU).cached(pixels, ["a", "b"]))
    assert 0 < np.linalg.norm(found[0] - found[1]) < 0.02 * np.linalg.norm(found[0])


def test_names_alone_see_no_label(office_home, tiny_image_text):
    clean, noisy = (run(Config(task="Ar2Cl", method="names", noise=rate, **tiny_image_text)) for rate in (0, 0.9))
    assert np.array_equal(clean.fitted.probs, noisy.fitted.probs) and clean.fitted.probs.std() > 0


def test_a_joined_model_predicts_without_the_text_half(office_home, tiny_backbone, folder):
    shutil.copytree(folder, "towers")
    backbone = f"open_clip:towers+{tiny_backbone['backbone']}"
    result = run(Config(task="Ar2Cl", method="logistic", noise=0, backbone=backbone, image_size=32, out="out"))
    assert result.accuracy > 90 and result.record["config"]["backbone"] == "open_clip:towers+test_resnet.safetensors"
    shutil.rmtree("towers")
    probs = Model.load("out/model").predict_proba(result.benchmark.test)
    assert np.allclose(probs, result.fitted.probs, atol=0.01)
    script = "import sys, rslr; rslr.Model.load('out/model'); assert 'open_clip' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    Path("out/model/backbone-2.safetensors").unlink()
    with pytest.raises(InputError, match="not a whole rslr model"):
        Model.load("out/model")


def test_a_plus_in_a_path_joins_nothing(tiny_backbone):
    Path("c++").mkdir()
    assert load_any(shutil.copy(tiny_backbone["backbone"], "c++"), 32).architecture == "test_resnet"


def test_a_short_name_is_the_same_run():
    assert Config(task="D2A", backbone="dinov2").as_dict()["backbone"] == "vit_small_patch14_dinov2.lvd142m"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backbone": "siglip", "mode": "finetune"}, "always frozen"),
        ({"backbone": "dinov2+resnet18", "weights": "mine.safetensors"}, "no separate weights"),
        ({"backbone": "dinov2", "method": "names"}, "cannot read class names"),
    ],
)
def test_what_cannot_work_is_refused_at_once(settings, message):
    with pytest.raises(InputError, match=message):
        Config(task="D2A", **settings)


@pytest.mark.parametrize("missing", ["open_clip_model.safetensors", "tokenizer.json", "open_clip_config.json"])
def test_a_missing_file_is_named(folder, missing):
    shutil.copytree(folder, "towers", ignore=lambda *_: [missing])
    with pytest.raises(InputError, match=f"lacks {missing}"):
        ImageText("towers").name_vectors([f"no cache has {missing}"])


def test_another_kind_of_tower_is_refused(folder):
    file = shutil.copytree(folder, Path("towers")) / "open_clip_config.json"
    file.write_text(json.dumps({"model_cfg": {"vision_cfg": {"layers": 12}}}))
    with pytest.raises(InputError, match="Choose a SigLIP model"):
        ImageText("towers").image_tower(48)
