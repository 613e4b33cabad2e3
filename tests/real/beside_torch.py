"""Training whose memory something else also reaches or watches: `beside_torch.py NAME`."""

import sys

import numpy
import torch
from common import ON_GPU, ROWS, WIDTH, batch, mlp, show, train


def with_views(view_of, read):
    """Activations are read through a foreign view after later layers have run, and after the backward pass."""
    sums = []

    def backward(model, step):
        hidden, views = batch(step), []
        for index, layer in enumerate(model):
            hidden = layer(hidden)
            if index < 3:
                views.append(view_of(hidden.detach()))
        sums.extend(torch.tensor(read(view)) for view in views)
        hidden.sin().mean().backward()
        sums.extend(torch.tensor(read(view)) for view in views)

    return train(mlp(), backward) + sums


def dlpack():
    if not ON_GPU:
        return with_views(numpy.from_dlpack, lambda view: view[::97].copy())
    return with_views(torch.from_dlpack, lambda view: view[::97].cpu().numpy())


def cupy():
    import cupy

    read = lambda view: (view[::97] * 2).get()  # noqa: E731
    return with_views(cupy.asarray, read) + with_views(cupy.from_dlpack, read)


def triton():
    from triton_kernels import Cube

    def backward(model, step):
        hidden = batch(step)
        for layer in model:
            hidden = Cube.apply(layer(hidden).tanh())
        hidden.sin().mean().backward()

    return train(mlp(), backward)


def memory_pool():
    pool = torch.cuda.MemPool()

    def backward(model, step):
        hidden = model[:4](batch())
        with torch.cuda.use_mem_pool(pool):
            loss = model[4:](hidden).sin().mean()
        loss.backward()

    return train(mlp(), backward)


def raw_memory():
    class Raw:
        def __init__(self):
            self.address = torch.cuda.caching_allocator_alloc(ROWS * WIDTH * 4)
            layout = {"shape": (ROWS, WIDTH), "typestr": "<f4", "version": 2}
            self.__cuda_array_interface__ = layout | {"data": (self.address, False)}

        def __del__(self):
            torch.cuda.caching_allocator_delete(self.address)

    def backward(model, step):
        hidden = model(torch.as_tensor(Raw(), device="cuda").normal_())
        (hidden * torch.as_tensor(Raw(), device="cuda").normal_()).sin().mean().backward()

    return train(mlp(), backward)


def history():
    failures = []
    torch.cuda.memory._record_memory_history(stacks="python")
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: failures.append(figures))
    weights = train(mlp(), lambda model, step: model(batch()).sin().mean().backward())
    snapshot = torch.cuda.memory._snapshot()
    assert any(frame["name"] == "batch" for entry in snapshot["device_traces"][0] for frame in entry["frames"])
    assert failures == [] and torch.cuda.memory_stats()["num_ooms"] == 0
    return weights


show(globals()[sys.argv[1]]())
