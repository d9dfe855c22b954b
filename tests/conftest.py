import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import miniatures
import pytest

REAL_DATA = os.environ.get("RSLR_DATA") and Path(os.environ["RSLR_DATA"]).absolute()


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """No test reads the user's data or cache, or downloads anything, unless it asks to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RSLR_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("RSLR_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("RSLR_DOWNLOAD", "0")
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def real_data(monkeypatch):
    """Call it with a path under RSLR_DATA. The test is skipped if that is missing."""

    def need(name):
        if not REAL_DATA or not (REAL_DATA / name).exists():
            pytest.skip(f"RSLR_DATA does not hold {name}")
        monkeypatch.setenv("RSLR_DATA", str(REAL_DATA))
        return REAL_DATA / name

    return need


def seeded_backbone(folder, architecture, **options):
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    file = folder / f"{architecture}.safetensors"
    save_file(timm.create_model(architecture, **options).state_dict(), file)
    return {"backbone": str(file), "image_size": 32}


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """Settings for a very small timm model with local, seeded weights."""
    return seeded_backbone(tmp_path_factory.mktemp("weights"), "test_resnet") | {"device": "cpu"}


@pytest.fixture(scope="session")
def tiny_transformer(tmp_path_factory):
    return seeded_backbone(tmp_path_factory.mktemp("weights"), "test_vit")


@pytest.fixture(scope="session")
def tiny_image_text(tmp_path_factory):
    return {"backbone": f"open_clip:{miniatures.write_image_text(tmp_path_factory.mktemp('towers'))}", "image_size": 32}


@pytest.fixture(scope="session")
def miniature_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("miniatures")
    miniatures.write_office_home(root)
    miniatures.write_syn_digits_and_mnist(root)
    return root


@pytest.fixture
def office_home(miniature_root, monkeypatch):
    monkeypatch.setenv("RSLR_DATA", str(miniature_root))
    return miniature_root / "OfficeHomeDataset_10072016"


@pytest.fixture
def syn_digits(miniature_root, monkeypatch):
    monkeypatch.setenv("RSLR_DATA", str(miniature_root))
    return miniature_root


@pytest.fixture
def papermill():
    """Run papermill on a notebook of nbs/ as a person does, in a terminal. Gives the exit code and the screen."""

    def call(notebook, *arguments, **parameters):
        words = [str(word) for name, value in parameters.items() for word in ("-p", name, value)]
        command = [Path(sys.executable).with_name("papermill"), Path(__file__).parents[1] / "nbs" / notebook]
        ours, theirs = pty.openpty()
        process = subprocess.Popen([*command, *arguments, *words], stdin=theirs, stdout=theirs, stderr=theirs)
        os.close(theirs)
        screen = b""
        with suppress(OSError):  # Linux ends a terminal's output with EIO
            while chunk := os.read(ours, 65536):
                screen += chunk
        os.close(ours)
        return process.wait(), screen.decode()

    return call
