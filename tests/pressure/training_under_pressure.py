"""Short training that spills, offloads and parks on the device named, for `scripts/gpu-check sanitize`."""

import sys

import elbowroom
import torch
from torch import nn

device = sys.argv[1]


def train(parks):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(128, 128), nn.Tanh()))).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for rows in (8192, 8192, 9000, 7000, 8192):
        optimizer.zero_grad()
        model(torch.randn(rows, 128, device=device)).square().mean().backward()
        optimizer.step()
        if parks and rows == 9000:
            assert elbowroom.park().moved_bytes > 0
            elbowroom.resume()
    return [parameter.detach().cpu().numpy().tobytes() for parameter in model.parameters()]


def figures():
    return elbowroom.stats()["devices"][0]


elbowroom.install(device=device)
with_room = train(parks=False)
# The peak includes whatever workspaces the libraries keep. The activations are 64 MiB of it.
elbowroom.install(budget=figures()["peak_live_bytes"] - 32 * 2**20)
assert train(parks=True) == with_room, "the results differ"
assert figures()["peak_spilled_bytes"] > 0 and figures()["spill_moved_bytes"] > 100 * 2**20, figures()
print(figures())
