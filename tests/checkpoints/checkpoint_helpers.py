"""What the scripts of the checkpoint tests start with."""

import textwrap

from conftest import needs

HELPERS = """\
import collections, copy, json, pathlib, pickle, resource, signal, zipfile
from pathlib import Path
from safetensors.torch import load_file, save_file
def network(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.Linear(width, 2)).to(device)
def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(24.0, device=device).view(6, 4).sin()).square().sum().backward()
    optimizer.step()
def trained(width=8):
    model = network(width)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    step(model, optimizer)
    return model, optimizer
def values(model):
    return [value.tolist() for value in model.state_dict().values()]
def refused(obj, path, message, model=None, error=ValueError):
    model = model or obj
    before, gradients = values(model), [id(parameter.grad) for parameter in model.parameters()]
    with pytest.raises(error, match=message):
        elbowroom.load(obj, path)
    assert values(model) == before and gradients == [id(parameter.grad) for parameter in model.parameters()]
def is_mapped(name):
    return name in Path("/proc/self/maps").read_text()
"""


def run(shell, code, *packages):
    needs("safetensors", *packages)
    return shell.python(HELPERS + textwrap.dedent(code))
