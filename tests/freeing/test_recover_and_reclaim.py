"""`recover` and `reclaim`."""

import pytest

LIVE = """
import traceback
def live():
    return figures()["live_bytes"] // MiB
"""


def test_recover_frees_finished_frames_through_chains_groups_and_closures(shell, device):
    source = """
import asyncio
gc.disable()
def fail(mib):
    held = block(mib)
    snapshot = len(locals())
    def inner():
        raise ValueError(len(held))
    inner()
def stored(mib):
    callers = block(mib)
    def catch():
        try:
            fail(mib)
        except ValueError as error:
            return error
    return catch()
def tangle():
    try:
        fail(1)
    except ValueError:
        errors = [stored(2), stored(3)]
        raise RuntimeError("outer") from ExceptionGroup("both", errors) if sys.version_info >= (3, 11) else errors[0]

def main():
    mine = block(7)
    with pytest.raises(RuntimeError) as plain:
        tangle()
    assert live() > 10
    elbowroom.reclaim()
    with pytest.raises(RuntimeError) as caught, elbowroom.recover():
        tangle()
    assert live() == 7 and holds(mine, 1)
    assert "raise ValueError(len(held))" in "".join(traceback.format_exception(caught.value))
main()

error = KeyboardInterrupt()
@elbowroom.recover()
def decorated(argument):
    own = block(4)
    raise error
@elbowroom.recover
async def awaited(argument):
    own = block(4)
    raise ValueError
@elbowroom.recover()
def generated(argument):
    own = block(4)
    yield 1
    raise ValueError
gc.collect()
with pytest.raises(KeyboardInterrupt) as first:
    decorated(block(2))
with pytest.raises(ValueError) as second:
    asyncio.run(awaited(argument=block(2)))
with pytest.raises(ValueError) as third:
    list(generated(block(2)))
assert first.value is error and live() == 0 and decorated.__name__ == "decorated"
"""
    shell.run(LIVE + source)


def test_a_recovering_async_generator_releases_and_passes_everything_on(shell, device):
    source = """
import asyncio
gc.disable()
log = []
@elbowroom.recover
async def streamed(argument):
    own = block(4)
    try:
        log.append((yield block(1)))
        try:
            yield 2
        except KeyError:
            yield 3
        if argument is not None:
            raise ValueError
    finally:
        await asyncio.sleep(0)
        log.append("closed")
async def main():
    stream = streamed(block(2))
    await anext(stream)
    assert live() == 6 and await stream.asend("sent") == 2 and await stream.athrow(KeyError()) == 3
    with pytest.raises(ValueError) as caught:
        await anext(stream)
    assert live() == 0 and log == ["sent", "closed"]
    assert len([item async for item in streamed(None)]) == 2
    await anext(stream := streamed(None))
    await stream.aclose()
    assert log[2:] == [None, "closed", "closed"]
    await anext(left_open)
left_open = streamed(None)
asyncio.run(main())
assert log[5:] == ["closed"]
"""
    assert "Error" not in shell.run(LIVE + source).stderr


def test_running_and_suspended_frames_and_shared_closures_are_left_alone(shell, device):
    source = """
def worker():
    state = block(3)
    try:
        raise ValueError
    except ValueError as error:
        yield error
    yield holds(state, 1)
async def task():
    state = block(3)
    try:
        raise ValueError
    except ValueError as error:
        await Pause(error)
    return holds(state, 1)
class Pause:
    def __init__(self, error): self.error = error
    def __await__(self): yield self.error
def make():
    shared = block(2)
    def fail():
        raise ValueError(len(shared))
    readers.append(lambda: holds(shared, 1))
    fail()
readers, generator, coroutine = [], worker(), task()
for error in (next(generator), coroutine.send(None)):
    with pytest.raises(ValueError), elbowroom.recover():
        raise error
with pytest.raises(ValueError), elbowroom.recover():
    make()
assert elbowroom.reclaim().freed_bytes == 0 and next(generator) and readers[0]()
with pytest.raises(StopIteration, match="True"):
    coroutine.send(None)
"""
    shell.run(source)


@pytest.mark.parametrize("release", ["elbowroom.reclaim()", "elbowroom.purge(net)", "raise_again()"])
def test_a_mapping_kept_from_a_frame_is_not_emptied(shell, device, release):
    source = f"""
errors = []
def fail():
    try:
        raise ValueError
    except ValueError as error:
        errors.append(error)
def keep_view(width):
    fail()
    return sys._getframe().f_locals
class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.config, self.view = locals(), keep_view(width)
        scratch = block(4)
        fail()
def raise_again():
    for error in errors:
        with pytest.raises(ValueError), elbowroom.recover():
            raise error
net = Net()
before = dict(net.config)
{release}
assert live() == 0
for error in errors:
    traceback.StackSummary.extract(traceback.walk_stack(error.__traceback__.tb_frame), capture_locals=True)
assert net.config == before and net.view["width"] == 8
"""
    shell.run(LIVE + source)


@pytest.mark.parametrize("is_installed", [True, False])
def test_reclaim_says_what_each_measure_freed(shell, device, is_installed):
    source = f"""
import json
if {is_installed}:
    elbowroom.install()
gc.disable()
kept = block(5)
def fit():
    batch = block(7)
    raise ValueError
try:
    fit()
except ValueError as error:
    skipped = [error]
loop = [block(3)]
loop.append(loop)
del loop
block(60)
layer = nn.Linear(1024, 1024, bias=False, device=device)
with torch.autocast(device, torch.bfloat16):
    with torch.no_grad():
        layer(torch.ones(1, 1024, device=device))
    result = elbowroom.reclaim()
assert (result.tracebacks_bytes, result.garbage_bytes) == (7 * MiB, 3 * MiB), result
assert [row.path for row in result.held] == ["kept", "layer"] and json.loads(result.to_json())["held_bytes"] == 9 * MiB
if {is_installed} or device == "cuda":
    assert result.returned_bytes >= 60 * MiB and result.caches_bytes >= (3 if device == "cuda" else 2) * MiB, result
assert "stored tracebacks" in str(result) and elbowroom.reclaim().freed_bytes == 0
"""
    assert shell.python(source).stdout == ""


@pytest.mark.gpu
def test_reclaim_keeps_what_a_cuda_graph_may_use(shell):
    source = """
x, stream, graph = torch.randn(512, 512, device=device), torch.cuda.Stream(), torch.cuda.CUDAGraph()
def work():
    return torch.fft.rfft(x @ x).real
with torch.cuda.stream(stream):
    torch.cuda.synchronize()
    expected = work()
torch.cuda.synchronize()
with torch.cuda.graph(graph, stream=stream):
    output = work()
result = elbowroom.reclaim()
assert result.caches_bytes == 0 and "CUDA graph" in result.notes[0] and torch.backends.cuda.cufft_plan_cache.size > 0
graph.replay()
assert torch.equal(output, expected)
del graph, output
assert elbowroom.reclaim().caches_bytes > 0 and torch.backends.cuda.cufft_plan_cache.size == 0
"""
    shell.run(source)
