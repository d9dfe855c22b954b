import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import sklearn
import timm
import torch
from safetensors.torch import load_file, save_file

from rslr import Config, Model, problem, run
from rslr.algorithm.losses import summed_cross_entropy
from rslr.errors import InputError
from rslr.images.decoding import ImageSet
from rslr.pretrained.backbones import load_backbone
from rslr.runs.run import prepare

SHORT = {"warmup_epochs": 1, "epochs": 2}


@pytest.fixture
def go(office_home, tiny_backbone):
    return lambda **values: run(Config(**{"task": "Ar2Cl"} | tiny_backbone | SHORT | values), progress=False)


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_a_run_writes_a_record_predictions_and_a_model_that_agree(go, mode):
    result = go(mode=mode)
    record = json.loads((result.folder / "record.json").read_text())
    rows = list(csv.DictReader((result.folder / "predictions.csv").read_text().splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence"] and len(rows) == 40
    assert record["accuracy"] == pytest.approx(100 * np.mean([row["path"].startswith(row["label"]) for row in rows]))
    assert record["accuracy"] == record["history"][-1]["accuracy"] <= record["oracle_accuracy"]
    assert (record["format"], record["mode"], record["config"]["tau"]) == (1, mode, 0.6)
    probs = Model.load(result.folder / "model").predict_proba(result.benchmark.test)
    assert probs == pytest.approx(result.fitted.probs, abs=1e-4)
    assert mode in result._repr_html_()


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_same_seed_same_result_and_the_callers_generator_is_left_alone(go, mode):
    before = torch.get_rng_state()
    first = go(mode=mode).fitted.probs
    assert torch.equal(before, torch.get_rng_state())
    assert np.array_equal(first, go(mode=mode).fitted.probs)
    assert not np.array_equal(first, go(mode=mode, seed=1, noise_seed=0).fitted.probs)


@pytest.mark.parametrize("mode", ["frozen", "finetune"])
def test_shuffling_the_targets_labels_changes_no_prediction(go, office_home, tmp_path, monkeypatch, mode):
    # Features that another test cached were computed in other batches, and differ in their last bits.
    monkeypatch.setenv("RSLR_CACHE", str(tmp_path / "first cache"))
    before = go(mode=mode)
    target = shutil.copytree(office_home, tmp_path / "data" / "office_home") / "Clipart"
    files = sorted(target.rglob("*.jpg"))
    contents = [file.read_bytes() for file in files]
    for file, i in zip(files, np.random.default_rng(0).permutation(len(files)), strict=True):
        file.write_bytes(contents[i])
    monkeypatch.setenv("RSLR_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("RSLR_CACHE", str(tmp_path / "cache"))
    after = go(mode=mode)
    assert not np.array_equal(before.benchmark.truth.test, after.benchmark.truth.test)
    assert np.array_equal(before.fitted.probs, after.fitted.probs)


@pytest.mark.parametrize(
    "change",
    [
        {"lnets": 1},
        {"rebalance": False},
        {"rebalance": False, "rank_within_class": True},
        {"recycle": False},
        {"tnet_starts_as_lnet": False},
        {"optimizer": "adamw"},
        {"selector": "confidence", "confidence_threshold": 1},
        {"refine_labels": True},
        {"confidence_penalty": True},
        {"tnet_starts_on_source": True},
        {"preset": "authors"},
        {"views": 0},
        {"views": 3},
        {"tau": 1},
        {"noise_type": "mixed"},
        {"source_size": 1, "target_size": 1},
    ],
    ids=str,
)
def test_each_setting_runs_and_changes_the_result(go, change):
    base, changed = go(), go(**change)
    assert base.record["identity"] != changed.record["identity"]
    assert not np.array_equal(base.fitted.probs, changed.fitted.probs)


def test_without_recycling_no_noisy_sample_is_used(go):
    assert [go(recycle=on).record["history"][-1]["recycled_count"] > 0 for on in (True, False)] == [True, False]


def test_a_domain_read_from_disk_gives_the_same_result(go, monkeypatch):
    resident = go(mode="finetune").fitted.probs
    monkeypatch.setattr(problem, "RESIDENT_BYTES", 0)
    assert np.array_equal(resident, go(mode="finetune").fitted.probs)


def test_cached_images_are_not_decoded_again_unless_they_change(go, office_home, tmp_path, monkeypatch):
    first, decoded, decode = go(), [], ImageSet.decode
    monkeypatch.setattr(
        ImageSet, "decode", lambda self, i, side: decoded.append(self.names[i]) or decode(self, i, side)
    )
    file = shutil.copytree(office_home, tmp_path / "office_home") / "Clipart/Pen/00000.jpg"
    monkeypatch.setenv("RSLR_DATA", str(tmp_path))
    assert go().record["identity"] == first.record["identity"] and not decoded
    file.write_bytes((office_home / "Product/Mug/00000.jpg").read_bytes() + b"\0")
    assert go().record["identity"] != first.record["identity"] and decoded == ["Pen/00000.jpg"]


def test_other_weights_are_another_run_with_other_features(go, tiny_backbone, tmp_path):
    other = tmp_path / "test_resnet.safetensors"
    save_file({name: value * 2 for name, value in load_file(tiny_backbone["backbone"]).items()}, other)
    first, second = go(), go(backbone=other)
    assert first.record["config"] == second.record["config"] and first.record["identity"] != second.record["identity"]
    assert not np.array_equal(first.fitted.probs, second.fitted.probs)


def test_finetuning_resnet50_moves_its_first_layer(go, tmp_path):
    weights = timm.create_model("resnet50").state_dict()
    torch.save(weights, tmp_path / "weights.pth")
    result = go(backbone="resnet50", weights=tmp_path / "weights.pth", mode="finetune", source_size=8, epochs=1)
    trained = load_file(result.folder / "model/weights.safetensors")["extractor.model.conv1.weight"]
    assert not torch.equal(trained, weights["conv1.weight"])
    assert torch.cosine_similarity(trained.flatten(), weights["conv1.weight"].flatten(), dim=0) > 0.2


@pytest.mark.parametrize("frozen", [True, False])
def test_fine_tuning_keeps_the_pretrained_statistics_unless_told_not_to(go, tiny_backbone, frozen):
    result = go(mode="finetune", domain_statistics=True, **({} if frozen else {"freeze_statistics": False}))
    trained, before = load_file(result.folder / "model/weights.safetensors"), load_file(tiny_backbone["backbone"])
    assert torch.equal(trained["extractor.model.bn1.running_var"], before["bn1.running_var"]) == frozen
    assert not torch.equal(trained["extractor.model.bn1.weight"], before["bn1.weight"])
    assert result.record["config"]["freeze_statistics"] == frozen and "freeze_statistics" not in go().record["config"]


@pytest.mark.parametrize("has_instructions", [True, False])
def test_a_cpu_uses_bfloat16_only_while_fine_tuning_and_only_if_it_can(go, monkeypatch, has_instructions):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has_instructions})
    types = []

    def note(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            types.append(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        go(mode="finetune")
    assert (torch.bfloat16 in types) == has_instructions and types[-1] == torch.float32


@pytest.mark.parametrize(("task", "backbone"), [("S2M", None), ("M2S", "ganin_cnn")])
def test_syn_digits_end_to_end(syn_digits, task, backbone):
    result = run(Config(task=task, backbone=backbone, warmup_epochs=1, epochs=1, device="cpu"), progress=False)
    assert result.record["images"] == {"source": 60, "target": 60, "test": 30}
    assert np.bincount(result.benchmark.truth.test).tolist() == [3] * 10 and result.record["mode"] == "finetune"


def test_an_earlier_result_in_the_same_folder_is_kept(go):
    first, second = go(out="out"), go(out="out", seed=1)
    (earlier,) = Path("out/earlier").glob("*/record.json")
    assert json.loads(earlier.read_text()) == first.record
    assert json.loads(Path("out/record.json").read_text()) == second.record


def test_weights_are_never_random(tiny_backbone, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", offline)
    with pytest.raises(InputError, match=r"(?s)no network.*give its path"):
        load_backbone("test_resnet.r160_in1k", 32)
    with pytest.raises(InputError, match="does not hold weights for resnet18"):
        load_backbone("resnet18", 32, tiny_backbone["backbone"])
    with pytest.raises(InputError, match="Unknown backbone"):
        load_backbone("resnet51", 32)


def test_a_missing_device_or_unwritable_folder_is_refused_first():
    with pytest.raises(InputError, match="not available"):
        prepare(Config(task="D2A", device="cuda:99"))
    Path("file").touch()
    with pytest.raises(InputError, match="Cannot write"):
        run(Config(task="D2A", out="file/out"))


@pytest.mark.parametrize("method", ["logistic", "cleanlab", "skada"])
def test_the_usual_tools_learn_and_save_like_any_method(office_home, tiny_backbone, method):
    settings_before = sklearn.get_config()
    result = run(Config(task="Ar2Cl", method=method, noise=0, **tiny_backbone), progress=False)
    assert result.accuracy > 70 and sklearn.get_config() == settings_before
    probs = Model.load(result.folder / "model").predict_proba(result.benchmark.test)
    assert probs == pytest.approx(result.fitted.probs, abs=1e-4)


def test_on_real_office31_self_training_helps_and_source_only_does_not_memorise(real_data):
    real_data("office31")
    small = {"task": "D2W", "backbone": "resnet18.a1_in1k", "image_size": 96, "mode": "frozen", "device": "cpu"}
    ours, plain = (run(Config(**small, method=name), progress=False).record for name in ("rslr", "source_only"))
    assert ours["accuracy"] > ours["history"][ours["config"]["warmup_epochs"] - 1]["accuracy"]
    assert plain["accuracy"] > plain["oracle_accuracy"] - 3


def test_a_few_recycled_labels_do_not_weigh_as_much_as_a_clean_batch(go, monkeypatch):
    weights = []

    def weighed(logits, targets):
        if len(targets) == 3:
            probe = torch.zeros_like(logits, requires_grad=True)
            (grads,) = torch.autograd.grad(summed_cross_entropy(probe, targets), probe)
            weights.append([part.abs().sum().item() for part in grads.split([len(target) for target in targets])])
        return summed_cross_entropy(logits, targets)

    monkeypatch.setattr("rslr.algorithm.fit.summed_cross_entropy", weighed)
    last = go(noise=0.2, warmup_epochs=6, epochs=1, lnets=1, batch_size=16, gamma_start=0).record["history"][-1]
    clean, recycled, _ = np.sum(weights, axis=0)
    assert 1 <= last["recycled_count"] < 16 <= last["clean_count"]
    assert recycled / clean == pytest.approx(max(2, last["recycled_count"]) / 16)  # a batch holds two at least


def test_the_tnet_starts_where_the_lnets_are(go):
    slow = {"noise": 0, "warmup_epochs": 10, "epochs": 1, "lr_extractor": 0.003, "lr_head": 0.003}

    def last_two_epochs(copy):
        histories = [go(**slow, tnet_starts_as_lnet=copy, seed=seed).record["history"] for seed in range(10)]
        return np.mean([[epoch["accuracy"] for epoch in history[-2:]] for history in histories], axis=0)

    (lnet, copied), (_, fresh) = last_two_epochs(True), last_two_epochs(False)
    assert fresh + 20 < lnet <= copied + 5


def test_a_gpu_that_is_counted_but_unusable_is_refused(monkeypatch):
    def no_driver():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", no_driver)
    if torch.cuda.is_initialized():
        pytest.skip("this process already uses a real GPU")
    with pytest.raises(InputError, match=r"cuda is not available.*(too old|not compiled)"):
        prepare(Config(task="D2A", device="cuda"))
