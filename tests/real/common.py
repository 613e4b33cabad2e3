"""What the programs here share. They know nothing of elbowroom, and print a digest of their results."""

import hashlib
import os

import torch
from torch import nn

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
ON_GPU = DEVICE == "cuda"
# The CPU is slow, and a GPU's fixed workspaces would dwarf small activations.
ROWS = 32768 if ON_GPU else 8192
WIDTH = 128

torch.use_deterministic_algorithms(True)
torch.manual_seed(0)


def show(tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        assert tensor.isfinite().all()
        digest.update(tensor.detach().cpu().contiguous().numpy().tobytes())
    print("result", digest.hexdigest(), flush=True)


def mlp(depth=8):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)) for _ in range(depth))
    )


def batch(step=0):
    return torch.randn(ROWS - step * 389 % 1000, WIDTH, device=DEVICE)


def train(model, backward, steps=4):
    model.to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for step in range(steps):
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()
    return list(model.parameters())
