"""What release 0.1.0 stored must open in every later one. Do not edit these cases: add new ones."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from rslr import Model
from rslr.base.records import read_record
from rslr.errors import InputError
from rslr.images.decoding import from_array

MODEL_1 = {
    "format": 1,
    "classes": ["top", "bottom"],
    "size": 2,
    "stored_side": 2,
    "frozen": False,
    "extractor": [{"kind": "Standardise"}, {"kind": "Flatten", "start_dim": 1, "end_dim": -1}],
    "head": [{"kind": "Linear", "in_features": 12, "out_features": 2, "bias": False}],
}


def test_a_model_of_format_1_predicts_as_it_did():
    Path("model.json").write_text(json.dumps(MODEL_1))
    save_file({"head.0.weight": np.eye(12, dtype=np.float32)[[0, 2]]}, "weights.safetensors")
    bright_top = from_array("x", np.array([[[16, 16], [0, 0]]], np.uint8))  # standardised to ±0.5
    assert Model.load(".").predict_proba(bright_top)[0] == pytest.approx([0.7311, 0.2689], abs=1e-4)


def test_a_later_format_asks_for_an_upgrade():
    Path("model.json").write_text(json.dumps(MODEL_1 | {"format": 99}))
    with pytest.raises(InputError, match="upgrade rslr"):
        Model.load(".")
    with pytest.raises(InputError, match="Upgrade rslr"):
        read_record(Path("model.json"))


PLUS_ARRAYS_1 = {
    "centre": [0.0] * 12,
    "projection": np.eye(12)[:, [0, 1]],
    "offset": [0.1, 0.0],
    "lift": [0.5],
    "landmarks": [[0.6, 0.0, 0.8]],
    "width": [0.5],
    "mixing": [[1.0]],
    "coefficients": [[2.0, 0.0], [0.0, 1.0], [0.0, 0.5], [1.0, 0.0], [0.0, 0.2]],
    "bias": [0.0, 0.1],
    "anchors": [[0.6, 0.8, 0.0], [0.0, 0.0, 1.0], [-1.0, 0.0, 0.0]],
    "anchor_scores": [[3.0, 0.0], [0.0, 1.0], [0.0, 5.0]],
    "neighbours": [2.0],
    "smoothing": [0.85],
    "stay": [0.3],
    "known": [1.0, 1.0],
    "certainty": [0.9, 1.0],
}


def test_an_rslr_plus_model_of_format_1_predicts_as_it_did():
    arrays = {name: np.array(values, np.float32, order="C") for name, values in PLUS_ARRAYS_1.items()}
    head = {"kind": "PlusHead", "layout": {name: array.shape for name, array in arrays.items()}}
    Path("model.json").write_text(json.dumps(MODEL_1 | {"head": head}))
    save_file({f"head.array_{name}": array for name, array in arrays.items()}, "weights.safetensors")
    bright_top = from_array("x", np.array([[[16, 16], [0, 0]]], np.uint8))
    assert Model.load(".").predict_proba(bright_top)[0] == pytest.approx([0.7550, 0.2450], abs=1e-4)
