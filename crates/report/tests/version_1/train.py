"""The job that made the files beside it. README.md has the commands."""

import contextlib
import gc

import elbowroom
import torch

# The recording refers to these lines by number.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 8))
optimizer = torch.optim.Adam(model.parameters())
history = []


def step(rows):
    output = model(torch.randn(rows, 64))
    output.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    history.append(output.detach()[:64].clone())


def mebibytes(count):
    return torch.ones(count << 18)


elbowroom.mark("training")
for number in range(500):
    step(64 + number * 37 % 101)

elbowroom.mark("holes")
pieces = [mebibytes(6) for _ in range(8)]
del pieces[::2]
pieces.append(mebibytes(20))
del pieces

elbowroom.mark("garbage")
gc.disable()
for _ in range(3):
    cycle = [mebibytes(30)]
    cycle.append(cycle)
    del cycle
gc.enable()
gc.collect()

elbowroom.mark("too large a batch")
step(30_000)
for _ in range(60):
    step(64)
cache = mebibytes(80)
with contextlib.suppress(torch.OutOfMemoryError):
    mebibytes(60)
