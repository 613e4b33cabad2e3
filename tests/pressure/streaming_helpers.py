"""A model of 64 MiB for a budget of 48 MiB, and a comparison of a program's results with the stock allocator's."""

import textwrap

BUDGET = "--budget=48MiB"

PRELUDE = """
import zlib
import torch.nn.functional as F
# cuBLAS's usual workspace would take most of the budget.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
torch.backends.cudnn.deterministic = True
torch.set_num_threads(1)
torch.manual_seed(0)
gc.freeze()
is_managed = "ELBOWROOM" in os.environ
class Layer(nn.Linear):
    def __init__(self):
        super().__init__(1024, 1024, device=device)
    def forward(self, x):
        return x + super().forward(x).tanh()
def layers(count=16):
    return nn.Sequential(*(Layer() for _ in range(count)))
def batch(rows=8):
    return torch.randn(rows, 1024, device=device)
def bits(tensor):
    return zlib.crc32(tensor.detach().flatten().view(torch.uint8).to("cpu", copy=True).numpy())
def show(*tensors):
    assert all(tensor.isfinite().all() for tensor in tensors)
    print(*map(bits, tensors))
def infer(model, passes=4):
    with torch.no_grad():
        for _ in range(passes):
            show(model(batch()))
def staged():
    return figures()["staged_bytes"] if is_managed else 0
"""


def run_both(shell, source, budget=BUDGET, **options):
    """Asserts that the program prints the same under the budget as on the stock allocator."""
    source = PRELUDE + textwrap.dedent(source)
    stock = shell.python(source, **options).stdout.splitlines()
    assert stock and shell.run(source, budget, **options).stdout.splitlines() == stock


def streams_the_same(shell, source, budget=BUDGET, **options):
    """As `run_both`, for a program whose weights must have been streamed."""
    source = textwrap.dedent(source) + "\nassert staged() > 0 or not is_managed, figures()\n"
    run_both(shell, source, budget, **options)
