"""Augmentation, feature extraction and the estimator, each beside its usual counterpart."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import transforms as T

from rslr import Config, RSLRPlusClassifier
from rslr.base.devices import keep_freed_memory
from rslr.baselines.catalogue import LogisticSettings
from rslr.baselines.linear import logistic_regression, scaled_features
from rslr.datasets.photos import domain_folder
from rslr.images.decoding import cached_pixels, decode_all, from_files
from rslr.images.folders import find_images
from rslr.images.views import N_DRAWS, strong_view
from rslr.pretrained.backbones import load_backbone
from rslr.pretrained.features import FeatureExtractor
from rslr.runs.run import prepare
from rslr.runs.setup import build_problem, stored_side

from .conventional import Images, pil_views
from .timing import DEVICE, LOADER_WORKERS, ON_GPU, empty_cache, report, report_ratio, seconds

RESNET50_GFLOP = 8.2  # 4.1 G multiply-adds at 224 px


def _compare_augmentation(size: int, batch: int, count: int, target: float) -> None:
    folder, digits = domain_folder("office31", "amazon"), size == 32
    pixels = decode_all(from_files(folder, find_images(folder)[:count]), range(count), stored_side(size, digits=digits))
    pictures = [Image.fromarray(image.transpose(1, 2, 0)) for image in pixels]
    # Both sides start from decoded, resized pixels and end with a batch of bytes.
    _, *weak, operations, _, _, cutout = pil_views(size, digits=digits)["strong"].transforms  # type: ignore[attr-defined]
    transform = T.Compose([*weak, operations, T.PILToTensor(), cutout])

    def ours() -> None:
        for images in torch.from_numpy(pixels).split(batch):
            strong_view(images, torch.rand(len(images), N_DRAWS), size=size, mirror=not digits)

    def peer() -> None:
        for start in range(0, count, batch):
            torch.stack([transform(picture) for picture in pictures[start : start + batch]])

    report_ratio(
        f"Strong augmentation, {count:,} images of {size} px, one thread", seconds(ours, 5), seconds(peer, 5), target
    )


def augmentation() -> None:
    keep_freed_memory()
    torch.set_num_threads(1)  # Pillow uses one
    _compare_augmentation(32, batch=128, count=2560, target=5)
    _compare_augmentation(224, batch=32, count=320, target=2)


@torch.no_grad()
def extraction() -> None:
    folder = domain_folder("office31", "webcam").parent
    names = [name for name in find_images(folder) if name.startswith(("amazon", "dslr", "webcam"))][
        :: 1 if ON_GPU else 16
    ]
    backbone = load_backbone("resnet50.tv_in1k", 224)
    stock = backbone.build().model.eval().to(DEVICE)
    images = Images([folder / name for name in names], [0] * len(names), pil_views(224, digits=False)["plain"])
    stock(torch.zeros(32, 3, 224, 224, device=DEVICE))
    peer = seconds(lambda: [stock(x.to(DEVICE)).cpu() for x, _ in DataLoader(images, 32, num_workers=LOADER_WORKERS)])

    extractor = FeatureExtractor(backbone, DEVICE)
    extractor.compute(np.zeros((8, 3, 256, 256), np.uint8), [], view=0)

    def extract() -> None:
        files = from_files(folder, names)
        extractor.cached(cached_pixels(files, 256), files.keys)

    with empty_cache():
        ours = seconds(extract)
    report_ratio(f"ResNet-50 features, {len(names)} Office-31 files to the cache", ours, peer, 2)
    if not ON_GPU:
        square = torch.randn(2048, 2048)
        as_image = square.view(1, 2048, 1, 2048).permute(0, 3, 1, 2)
        products = (lambda: square @ square, lambda: F.conv2d(as_image, square[..., None, None]))  # MKL's and oneDNN's
        limit = 2 * 2048**3 / 1e9 / min(seconds(product, 5) for product in products)
        rate = RESNET50_GFLOP * len(names) / ours
        speeds = f"{rate:.0f} GFLOP/s", f"{limit:.0f} GFLOP/s"
        report("The same, against the best matrix product", *speeds, f"{rate / limit:.0%}", "80%", rate >= 0.8 * limit)


def _compare_estimator(task: str, backbone: str) -> None:
    from cleanlab.classification import CleanLearning

    prepared = prepare(Config(task=task, method="rslr_plus", backbone=backbone, device="cpu"))
    x_s, x_t, _ = scaled_features(build_problem(prepared.benchmark.inputs, prepared.config, prepared.backbone))
    labels = prepared.benchmark.inputs.noisy_labels
    ours = seconds(lambda: RSLRPlusClassifier().fit(x_s, labels, X_target=x_t), 2)
    in_process = {"n_jobs": 1}  # cleanlab's own pool fails in a spawned process
    learner = partial(CleanLearning, logistic_regression(LogisticSettings()), find_label_issues_kwargs=in_process)
    peer = seconds(lambda: learner(seed=0).fit(x_s, labels), 2)
    report_ratio(
        f"`RSLRPlusClassifier.fit`, {task}, {x_s.shape[1]} features, one thread, against cleanlab", ours, peer, 2
    )


def estimator() -> None:
    threadpool_limits(1)  # cleanlab is several times slower on two threads, and ours is no faster
    for backbone in ("resnet50.tv_in1k", "vit_small_patch14_dinov2.lvd142m"):
        for task in ("A2D", "W2A"):
            _compare_estimator(task, backbone)
