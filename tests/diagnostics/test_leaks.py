"""`leaks`, `measure`, and the warning of a plain run."""

import json

import pytest
from conftest import ROOT, needs

CASES = ROOT / "tests/leaks"
EXPECTED = json.loads((CASES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_reported_leaks_are_named_and_their_lookalikes_pass(shell, device, name):
    if name == "ipython_out":
        needs("IPython")
    source = f"""
os.environ["CASE_DEVICE"] = device
sys.path.append({str(CASES)!r})
import {name} as case
print(elbowroom.leaks(case.step).to_json())
"""
    found, expected = json.loads(shell.python(source).stdout), EXPECTED[name]
    assert found["leaking"] == (expected["cause"] != "none")
    if found["leaking"]:
        assert found["bytes_per_step"] == pytest.approx(expected["mib_per_step"] * 2**20, rel=0.1)
        holder = next(row for row in found["holders"][:3] if any(word in row["path"] for word in expected["holder"]))
        lines = (CASES / f"{name}.py").read_text().splitlines()
        assert lines[holder["origin"]["line"] - 1].endswith("# origin") and holder["device"].startswith(device)
    else:
        assert found["holders"] == []


def test_growth_is_told_from_caches_patterns_and_noise(shell, device):
    source = """
import collections, itertools, random
random.seed(0)
def verdict(step, **options):
    turns, kept = itertools.count(), []
    return elbowroom.leaks(lambda: step(next(turns), kept), **options)
def flush_every_ten(turn, kept):
    kept.append(block(1))
    if turn % 10 == 9:
        kept.clear()
def random_batch(turn, kept):
    kept[:1] = [block(random.uniform(1, 9))]
def small_leak_under_noise(turn, kept):
    random_batch(turn, kept)
    kept.append(block(1 / 64))
def one_tensor_that_grows(turn, kept):
    kept[:] = [torch.cat([*kept, block(1 / 4)])]
def cycle(turn, kept):
    loop = [block(1)]
    loop.append(loop)
window = collections.deque(maxlen=30)

for healthy in (flush_every_ten, random_batch, lambda *_: window.append(block(random.uniform(0.1, 1)))):
    assert not verdict(healthy).leaking
assert verdict(lambda turn, kept: turn % 8 or kept.append(block(1))).bytes_per_step == MiB // 8
assert verdict(small_leak_under_noise).bytes_per_step == MiB // 64
found = verdict(one_tensor_that_grows)
assert found.holders[0].bytes_per_step == MiB // 4
assert str(found.holders[0].origin) == f"script.py:{line_of('kept[:] =')}"
assert verdict(cycle, steps=8).holders[0].cause == "cycle" and gc.isenabled()

scalars = lambda _, kept: kept.append(torch.ones((), device=device))
assert not verdict(scalars).leaking and verdict(scalars, tolerance=0).bytes_per_step == 4
assert not verdict(lambda _, kept: kept.append(block(1)), tolerance="1.5 MiB", steps=8).leaking
for error, words, options in [
    (ValueError, "from 4 up", {"steps": 1}),
    (ValueError, "tolerance.*not a size", {"tolerance": "lots"}),
    (ZeroDivisionError, "", {}),
]:
    with pytest.raises(error, match=words or None):
        elbowroom.leaks(lambda: 1 / 0, **options)
with pytest.raises(TypeError, match="Pass a plain function"):
    elbowroom.leaks(None)
assert gc.isenabled() and elbowroom.why(block(1)).origin is None
"""
    assert shell.python(source).stdout == ""


def test_tensors_that_no_allocator_counts_can_leak_too(shell):
    source = """
import collections, numpy
kept, recent = [], collections.deque(maxlen=2)
found = elbowroom.leaks(lambda: kept.append(torch.from_numpy(numpy.ones(MiB, "uint8"))), steps=8)
assert found.bytes_per_step == MiB and found.holders[0].path == "kept[*]"
assert not elbowroom.leaks(lambda: recent.append(torch.ones(MiB).share_memory_()), steps=8).leaking
"""
    shell.python(source)


def test_measure_is_exact_nests_and_decorates(shell, device):
    source = """
import asyncio, json
early = block(7)
block(50)
peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
with elbowroom.measure() as outer:
    kept = torch.empty(1001, dtype=torch.uint8, device=device)
    block(10)
    with elbowroom.measure() as inner:
        block(3)
        del early
    assert (outer.net_bytes, outer.peak_bytes) == (1001 - 7 * MiB, 1001 + 10 * MiB)
block(20)
assert (inner.net_bytes, inner.peak_bytes, outer.peak_bytes) == (-7 * MiB, 3 * MiB, 1001 + 10 * MiB)
assert device == "cpu" or torch.cuda.max_memory_allocated() == peak
assert str(inner) == "net -7.0 MiB, peak 3.0 MiB" and json.loads(inner.to_json())["peak_bytes"] == 3 * MiB

meter = elbowroom.measure()
@meter
def recurse(depth):
    held = block(1)
    return recurse(depth - 1) if depth else "result"
@elbowroom.measure
async def wait():
    await asyncio.sleep(0)
    block(2)
assert recurse(2) == "result" and (meter.net_bytes, meter.peak_bytes) == (0, 3 * MiB)
asyncio.run(wait())
assert wait.measurement.peak_bytes == 2 * MiB
with pytest.raises(KeyError), elbowroom.measure() as failed:
    {}[len(block(4))]
assert failed.peak_bytes == 4 * MiB
with elbowroom.measure() as both:
    torch.empty(5 * MiB, dtype=torch.uint8)
    block(6)
assert both.peak_bytes == 6 * MiB and both.devices["cpu"]["peak_bytes"] == (5 if device == "cuda" else 6) * MiB
"""
    shell.python(source)


def test_watching_imposes_no_budget_and_a_later_install_still_works(shell, device):
    source = """
with elbowroom.measure():
    block(1)
assert figures()["spill_limit_bytes"] == 0
elbowroom.install(budget="16MiB")
assert holds(block(32, 3), 3) and figures()["peak_spilled_bytes"] > 0
if device == "cuda":
    torch.ones(64 * MiB)
    assert elbowroom.stats()["devices"][0]["budget_bytes"] is None
"""
    shell.python(source)


@pytest.mark.parametrize("store", ["history.append", "recent.append"])
def test_a_plain_run_warns_once_of_growth(shell, device, store):
    source = f"""
import collections
model, history, recent = nn.Linear(64, 1024, device=device), [], collections.deque(maxlen=20)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(150):
    output = model(torch.randn(128, 64, device=device))
    output.sum().backward()
    optimizer.step()
    {store}(output.detach())
"""
    errors = shell.run(source).stderr
    assert errors.count("keeps growing") == (store == "history.append")
    assert ("by 0.5 MiB per optimizer step" in errors and "history[*]" in errors) == (store == "history.append")


def test_an_optimizer_compiles_as_under_stock(shell):
    source = """
weight = nn.Parameter(torch.ones(3))
weight.grad, optimizer = torch.ones(3), torch.optim.SGD([weight], lr=0.5)
torch.compile(optimizer.step, backend="eager")()
counters = torch._dynamo.utils.counters
print(weight.tolist(), dict(counters["stats"]), sum(counters["graph_break"].values()))
"""
    assert shell.run(source).stdout == shell.python(source).stdout
