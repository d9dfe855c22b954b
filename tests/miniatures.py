"""Small generated data sets in the official formats."""

import json

import numpy as np
from PIL import Image
from scipy.io import savemat

from rslr.datasets.fonts import render_digit

COLOURS = {"Alarm_Clock": (220, 40, 40), "Bike": (40, 200, 40), "Mug": (40, 40, 220), "Pen": (220, 220, 40)}


def write_domain(folder, *, per_class=10, seed=0, classes=COLOURS):
    """Class folders of speckled pictures, one colour to a class."""
    rng = np.random.default_rng(seed)
    for name, colour in classes.items():
        (folder / name).mkdir(parents=True)
        for i in range(per_class):
            pixels = rng.normal(np.add(colour, rng.normal(0, 12, 3)), 25, (40, 48, 3)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{i:05}.jpg")
    return folder


def write_office_home(root):
    for seed, domain in enumerate(("Art", "Clipart", "Product", "Real World")):
        write_domain(root / "OfficeHomeDataset_10072016" / domain, seed=seed)


def write_image_text(folder):
    """A seeded model with SigLIP's files and layout, which knows the words of `COLOURS`."""
    import open_clip
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unk>", "</s>", "a", "photo", "of", "alarm", "clock", "bike", "mug", "pen"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "</s>"}))
    vision = {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "token", "timm_proj": "none"}
    text = {"context_length": 8, "vocab_size": len(words), "width": 16, "heads": 2, "layers": 1}
    text |= {"no_causal_mask": True, "pool_type": "last", "tokenizer_kwargs": {"clean": "canonicalize"}}
    config = {"embed_dim": 64, "custom_text": True, "vision_cfg": vision, "text_cfg": text}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    torch.manual_seed(0)
    save_file(open_clip.create_model(f"local-dir:{folder}").state_dict(), folder / "open_clip_model.safetensors")
    return folder


def write_syn_digits_and_mnist(root):
    rng = np.random.default_rng(0)
    (root / "MNIST" / "raw").mkdir(parents=True)
    for split, stem, count in (("train", "train", 60), ("test", "t10k", 30)):
        labels = np.arange(count, dtype=np.uint8) % 10
        pictures = [render_digit(int(label), rng) for label in labels]
        savemat(root / f"synth_{split}_32x32.mat", {"X": np.stack(pictures, axis=3), "y": labels[:, None]})
        grey = np.stack([picture.convert("L").resize((28, 28)) for picture in pictures])
        for name, array in ((f"{stem}-images-idx3-ubyte", grey), (f"{stem}-labels-idx1-ubyte", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (root / "MNIST" / "raw" / name).write_bytes(header + array.tobytes())
