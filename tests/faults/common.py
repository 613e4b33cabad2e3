"""The training step that each fault strikes, and a limit on its memory."""

import textwrap

# A step needs 27 MiB. `is_sound` compares every byte of its gradient with what the stock allocator gave.
TRAINING = """
import contextlib, itertools, random, resource, signal, subprocess, zlib
torch.set_num_threads(1)
gc.freeze()  # Collecting among torch's own objects would be most of each test's time.
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(0, 1, MiB // 4, device=device))
    def forward(self, layers=24):
        hidden = self.weight * 2
        for _ in range(layers):
            hidden = hidden.sin()
        return hidden.sum()
def step():
    model = Net()
    model().backward()
    return zlib.crc32(model.weight.grad.cpu().numpy())
STOCK = step()
torch.cuda.empty_cache()
is_sound = lambda: step() == STOCK
is_offloading = elbowroom._native.is_offloading
def start_offloading():
    elbowroom.install(budget="16MiB")
    assert is_sound() and is_sound() and is_offloading()
def assert_nothing_is_held():
    gc.collect()
    elbowroom.reclaim()
    assert [figures()[name] for name in ("live_bytes", "spilled_bytes", "reserved_bytes")] == [0, 0, 0], figures()
"""

LIMITS = """
def data_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
def leave_room_for(mib):
    resource.setrlimit(resource.RLIMIT_DATA, (-1 if mib is None else data_bytes() + int(mib * MiB), -1))
"""


def run(shell, *parts, ending="os._exit(0)"):
    """Python's shutdown is slow, so only the tests that are about it go through it."""
    result = shell.python(TRAINING + "".join(map(textwrap.dedent, parts)) + ending)
    assert "Exception ignored" not in result.stderr, result.stderr
    return result
