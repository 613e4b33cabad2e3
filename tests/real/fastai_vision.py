"""A fastai `vision_learner` with `lr_find` and `fine_tune`, on images of noise."""

from pathlib import Path

import numpy
import torch
from common import DEVICE, ON_GPU, show
from fastai.vision.all import ImageDataLoaders, Resize, resnet18, set_seed, vision_learner
from PIL import Image

BATCH, SIDE = (64, 160) if ON_GPU else (8, 64)

noise = numpy.random.default_rng(0)
for index in range(3 * BATCH):
    path = Path("images", "ab"[index % 2], f"{index}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(noise.integers(256, size=(32, 32, 3), dtype=numpy.uint8)).save(path)

# Adaptive max pooling has no kernel that is declared deterministic, though with one output it is.
torch.use_deterministic_algorithms(True, warn_only=True)
set_seed(0, reproducible=True)
data = ImageDataLoaders.from_folder(
    "images", valid_pct=0.25, seed=0, bs=BATCH, item_tfms=Resize(SIDE), device=torch.device(DEVICE), num_workers=0
)
learner = vision_learner(data, resnet18, pretrained=False)
with learner.no_bar():
    learner.lr_find(num_it=8, end_lr=1e-2, show_plot=False, suggest_funcs=None)
    losses = list(learner.recorder.losses)
    learner.fine_tune(1, 1e-3)
show([*losses, *learner.model.state_dict().values()])
