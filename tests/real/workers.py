"""Tensors that come from other processes: `workers.py fork|spawn|hogwild|producer`."""

import sys

import torch
import torch.multiprocessing as multiprocessing
from common import DEVICE, ON_GPU, ROWS, WIDTH, batch, mlp, show, train


class Noise(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.randn(ROWS, WIDTH).tanh()


def loader(method):
    options = {"num_workers": 2, "pin_memory": ON_GPU, "multiprocessing_context": method}
    data = torch.utils.data.DataLoader(Noise(), batch_size=None, **options)
    # The second epoch's workers start while memory is spilled.
    batches = (inputs.to(DEVICE, non_blocking=True) for _ in range(2) for inputs in data)
    return train(mlp(), lambda model, _: model(next(batches)).sin().mean().backward(), steps=8)


def learn(model):
    return train(model, lambda model, step: model(batch(step)).sin().mean().backward())


def learn_in_child(model):
    learn(model)
    torch.ones(1, device=DEVICE).item()


def hogwild():
    """A child trains the parent's weights in place, between the parent's own turns."""
    model = mlp().to(DEVICE).share_memory()
    learn(model)
    model.zero_grad()
    child = multiprocessing.get_context("spawn").Process(target=learn_in_child, args=(model,))
    child.start()
    child.join()
    assert child.exitcode == 0
    return learn(model)


def produce(queue, done):
    for step in range(6):
        queue.put(batch(step))
    done.wait()


def producer():
    context = multiprocessing.get_context("spawn")
    queue, done = context.Queue(2), context.Event()
    child = context.Process(target=produce, args=(queue, done))
    child.start()
    weights = train(mlp(), lambda model, _: model(queue.get(timeout=200)).sin().mean().backward(), steps=6)
    done.set()
    child.join()
    return weights


if __name__ == "__main__":
    name = sys.argv[1]
    show(loader(name) if name in ("fork", "spawn") else globals()[name]())
