"""Garbage is collected before anything fails or spills, and collecting never deadlocks."""

import pytest

CYCLE = """
gc.disable()
class Cycle:
    def __init__(self, mib, finalize=None):
        self.tensor, self.finalize, self.me = block(mib), finalize, self
    def __del__(self):
        self.finalize and self.finalize()
"""
TIGHT = ("--budget=64MiB", "--spill=off")


@pytest.mark.parametrize("spill", ["off", "auto"])
def test_garbage_never_causes_failure_or_spilling(shell, device, spill):
    source = """
class Hungry(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x + 1)
    backward = staticmethod(lambda _, gradient: gradient + block(40)[0])

def in_a_thread():
    from concurrent.futures import ThreadPoolExecutor
    ThreadPoolExecutor().submit(lambda: block(40).numel()).result()

with_the_gil_held = lambda: torch.UntypedStorage(40 * MiB, device=device)
in_backward = lambda: Hungry.apply(torch.ones((), device=device, requires_grad=True)).backward()
for allocate in [lambda: block(40), with_the_gil_held, in_backward, in_a_thread] * 2:
    Cycle(40)
    allocate()
assert figures()["collections"] == 8 and figures()["peak_spilled_bytes"] == 0 and not gc.isenabled()
"""
    assert "warning" not in shell.run(CYCLE + source, "--budget=64MiB", f"--spill={spill}").stderr


def test_finalizers_may_allocate_and_free_even_past_the_budget(shell, device):
    source = """
outcomes = []
def finalize():
    outcomes.append(holds(block(4, 7), 7))
    with pytest.raises(torch.OutOfMemoryError):
        block(60)
    outcomes.append(True)
Cycle(40, finalize)
assert holds(block(40, 2), 2) and outcomes == [True, True]
"""
    shell.run(CYCLE + source, *TIGHT)


def test_it_backs_off_while_spilling_but_still_collects_before_failing(shell, device):
    source = """
gc.unfreeze()  # The pause between collections is a multiple of what one takes.
kept = block(64)
for _ in range(200):
    block(1)
assert figures()["collections"] <= 3
for _ in range(5):
    Cycle(24)
"""
    shell.run(CYCLE + source, "--budget=64MiB", "--spill=32MiB")


def test_a_finalizer_that_needs_the_generators_lock_does_not_deadlock(shell):
    source = """
weights, state = torch.ones(1, 3 * MiB), torch.get_rng_state()
assert len(state) == 5056, "GENERATOR_STATES in relief.rs is out of date"
Cycle(44, lambda: torch.set_rng_state(state))
assert torch.multinomial(weights, 2, replacement=True).shape == (1, 2)
"""
    shell.run(CYCLE + source, "--budget=64MiB")


def test_a_thread_that_waits_for_the_generators_lock_with_the_gil_does_not_deadlock(shell):
    source = """
weights, done = torch.ones(1, 3 * MiB), threading.Event()
def reseed():
    while not done.is_set():
        torch.default_generator.manual_seed(1)
        torch.get_rng_state()
thread = threading.Thread(target=reseed)
thread.start()
kept = block(52)
for _ in range(4):
    assert torch.multinomial(weights, 2, replacement=True).shape == (1, 2)
done.set()
"""
    shell.run(source, "--budget=64MiB")


def test_a_forked_child_has_a_budget_of_its_own_and_collects_too(shell):
    source = """
torch.set_num_threads(1)
Cycle(40)
Cycle(40)
if os.fork() == 0:
    Cycle(50)
    os._exit(0 if holds(block(60, 3), 3) and figures()["collections"] == 2 else 1)
assert os.wait()[1] == 0
"""
    shell.run(CYCLE + source, *TIGHT)


@pytest.mark.gpu
def test_a_capture_spills_and_collects_nothing(shell):
    source = """
source = block(20, 1)
Cycle(30)
graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    graph.capture_begin()
    results = [source + 1, source + 2]
    graph.capture_end()
assert figures()["collections"] == 0 and figures()["spilled_bytes"] >= 20 * MiB
source.fill_(5)
graph.replay()
assert holds(results[0], 6) and holds(results[1], 7) and figures()["peak_reserved_bytes"] <= 64 * MiB
del graph, results
gc.collect()
torch.cuda.empty_cache()
assert figures()["spilled_bytes"] == 0
"""
    shell.run(CYCLE + source, "--budget=64MiB")


def test_a_collection_that_a_busy_machine_starves_is_waited_for(shell):
    source = """
import subprocess
gc.freeze()
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
def starve():
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)
    end = time.thread_time() + 0.025
    while time.thread_time() < end:
        pass
hog = subprocess.Popen(["timeout", "1.5", "sh", "-c", "while :; do :; done"])
Cycle(40, starve)
assert holds(block(40), 1)
hog.wait()
"""
    shell.run(CYCLE + source, *TIGHT)
