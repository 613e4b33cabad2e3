"""Nothing is lost and nothing hangs after a fault. docs/faults.md lists them."""

import textwrap

import pytest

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
top_hooks = lambda: torch._C._autograd._top_saved_tensors_default_hooks(True)
def start_offloading():
    elbowroom.install(budget="16MiB")
    assert is_sound() and is_sound() and top_hooks()
def assert_nothing_is_held():
    gc.collect()
    elbowroom.reclaim()
    assert [figures()[name] for name in ("live_bytes", "spilled_bytes", "reserved_bytes")] == [0, 0, 0], figures()
"""

INTERRUPTS = """
signal.signal(signal.SIGINT, signal.default_int_handler)
moments, pipe = random.Random(7), os.pipe()
if os.fork() == 0:
    os.close(pipe[1])
    for line in open(pipe[0]):
        time.sleep(float(line))
        os.kill(os.getppid(), signal.SIGINT)
    os._exit(0)
def interrupt(work, times, within):
    '''Repeats `work` until another process presses Ctrl-C, and does that `times` times.'''
    for _ in range(times):
        deadline = time.monotonic() + 30
        try:
            os.write(pipe[1], b"%f\\n" % moments.uniform(0, within))
            while time.monotonic() < deadline:
                work()
            raise AssertionError("Ctrl-C was swallowed")
        except KeyboardInterrupt:
            pass
        yield
def interrupt_everywhere(work):
    '''Runs `work` once for each point in elbowroom's own code at which Python looks for signals.'''
    for point in itertools.count():
        points = itertools.count()
        def look(frame, event, _):
            is_ours = frame.f_globals["__name__"].startswith("elbowroom")
            if is_ours and event in ("call", "c_return") and next(points) == point:
                signal.raise_signal(signal.SIGINT)
        try:
            sys.setprofile(look)
            work()
        except KeyboardInterrupt:
            pass
        else:
            assert 0 < next(points) <= point, "Ctrl-C was swallowed"
            return
        finally:
            sys.setprofile(None)
        yield
"""

FORKING = """
def start_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    return child
status_of = lambda child: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
in_a_child = lambda work: status_of(start_child(work))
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


def test_ctrl_c_while_allocating_and_spilling(shell, device):
    source = """
    elbowroom.install(budget="16MiB")
    tensors = {}
    def churn():
        value = moments.randrange(12)
        tensors[value] = block(moments.uniform(0.01, 5), value)
    for _ in interrupt(churn, 40, 0.01):
        assert all(holds(tensor, value) for value, tensor in tensors.items())
    assert figures()["peak_spilled_bytes"] > 0
    tensors.clear()
    assert_nothing_is_held()
    """
    run(shell, INTERRUPTS, source)


def test_ctrl_c_while_offloading(shell, device):
    source = """
    start_offloading()
    def train():
        assert is_sound()
    for _ in interrupt(train, 25, 0.05):
        pass
    moved = figures()["spill_moved_bytes"]
    assert is_sound() and is_sound() and top_hooks() and figures()["spill_moved_bytes"] > moved
    assert_nothing_is_held()
    """
    run(shell, INTERRUPTS, source)


def test_ctrl_c_in_the_review_of_a_step_leaves_the_users_hooks(shell, device):
    source = """
    elbowroom.install(budget="16MiB")
    spilled, weight = block(18, 5), torch.ones((), device=device, requires_grad=True)
    def overflow():
        block(1)
        (weight * weight).backward()
    hooks = (lambda tensor: tensor.detach(), lambda tensor: tensor)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        for _ in interrupt_everywhere(overflow):
            assert top_hooks() == hooks
    assert top_hooks() not in (None, hooks) and holds(spilled, 5)
    del spilled
    assert is_sound()
    """
    run(shell, INTERRUPTS, source)


def test_ctrl_c_around_no_spill_leaves_spilling_on(shell, device):
    source = """
    elbowroom.install(budget="16MiB")
    def enter_and_leave():
        with elbowroom.no_spill():
            pass
    enter_and_leave()
    import contextlib
    with contextlib.ExitStack() as stack, pytest.raises(torch.OutOfMemoryError):
        stack.enter_context(elbowroom.no_spill())
        block(18)
    with pytest.raises(torch.OutOfMemoryError):
        elbowroom.no_spill()(block)(18)
    for _ in interrupt_everywhere(enter_and_leave):
        assert holds(block(18, 2), 2)
    """
    run(shell, INTERRUPTS, source)


def test_ctrl_c_while_parking(shell, device):
    source = """
    elbowroom.install(budget="64MiB")
    tensors = [block(2.5, value) for value in range(4)]
    addresses = [tensor.data_ptr() for tensor in tensors]
    def there_and_back():
        elbowroom.park(tensors[1:])
        elbowroom.park()
        elbowroom.resume()
    there_and_back()
    for _ in interrupt(there_and_back, 20, 0.03):
        assert all(holds(tensor, value) for value, tensor in enumerate(tensors))
    assert elbowroom.resume().left_bytes == figures()["spilled_bytes"] == 0
    assert addresses == [tensor.data_ptr() for tensor in tensors]
    tensors.clear()
    assert_nothing_is_held()
    """
    run(shell, INTERRUPTS, source)


@pytest.mark.parametrize("name", ["a.pt", "a.safetensors"])
def test_ctrl_c_while_saving_leaves_a_whole_checkpoint(shell, device, name):
    source = f"""
    elbowroom.install()
    model, loaded, path = nn.Linear(64, 64).to(device), nn.Linear(64, 64).to(device), "out/{name}"
    def save():
        model.weight.data.fill_(value := moments.random())
        model.bias.data.fill_(value)
        elbowroom.save(model, path)
    save()
    for _ in itertools.chain(interrupt(save, 30, 0.005), interrupt_everywhere(save)):
        elbowroom.load(loaded, path)
        assert holds(loaded.weight, loaded.bias[0].item()) and os.listdir("out") == ["{name}"]
    """
    run(shell, INTERRUPTS, source)


def test_ctrl_c_is_not_swallowed_by_a_look_at_the_holders(shell):
    source = """
    elbowroom.install(budget="16MiB", spill="off")
    tensors = {str(key): block(0.01) for key in range(50)}
    elbowroom.holders()
    for _ in interrupt(elbowroom.holders, 2, 0.05):
        assert gc.isenabled()
    """
    run(shell, INTERRUPTS, source)


def test_the_first_look_lets_no_other_thread_run(shell):
    source = """
    elbowroom.install()
    kept, turns, holders = Net()(), [], elbowroom.holders
    def count():
        while True:
            turns.append(gc.isenabled())
            time.sleep(0)
    # The thread now gets a turn only if the GIL is given up.
    sys.setswitchinterval(100)
    threading.Thread(target=count, daemon=True).start()
    holders()
    assert all(turns), "a thread ran while the collector was paused for the walk"
    """
    run(shell, source)


def test_fork_while_other_threads_allocate_spill_record_and_look(shell):
    source = """
    start_offloading()
    kept, is_done = block(6, 9), False
    def fail():
        with pytest.raises(torch.OutOfMemoryError) as caught:
            torch.empty(2**50)
        str(caught.value)
    def spill():
        assert holds(block(14, 3), 3)
    def measure():
        with elbowroom.measure():
            elbowroom.mark("here")
            elbowroom.stats()
    def repeat(work):
        while not is_done:
            work()
    def use_everything():
        fail(), spill(), measure()
        assert gc.isenabled() and holds(kept, 9) and is_sound()
        kept.fill_(1)
    from concurrent.futures import ThreadPoolExecutor
    fail(), measure()
    with elbowroom.record("a.elbow"), ThreadPoolExecutor(4) as pool:
        others = [pool.submit(repeat, work) for work in (fail, spill, measure, lambda: torch.empty(100))]
        children = []
        for _ in range(4):
            time.sleep(0.02)
            children.append(start_child(use_everything))
        is_done = True
        [other.result() for other in others]
    assert list(map(status_of, children)) == [0] * 4
    assert holds(kept, 9) and is_sound() and elbowroom.report("a.elbow").peak_live_bytes > 16 * MiB
    """
    run(shell, FORKING, source)


def test_fork_while_another_thread_has_paused_the_collector(shell):
    source = """
    is_looking, has_forked = threading.Event(), threading.Event()
    def stop_inside(*_):
        if not gc.isenabled():
            is_looking.set()
            has_forked.wait()
    threading.setprofile(stop_inside)
    threading.Thread(target=elbowroom.holders, daemon=True).start()
    def check():
        assert gc.isenabled()
    is_looking.wait()
    assert in_a_child(check) == 0
    """
    run(shell, FORKING, "elbowroom.install()", source)


def test_fork_while_a_warning_waits_for_a_full_pipe(shell):
    source = """
    elbowroom.install(budget="16MiB")
    # Python's own warning about forking with threads would wait for the pipe too.
    import warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    real, (reader, writer) = os.dup(2), os.pipe2(os.O_NONBLOCK)
    os.write(writer, bytes(MiB))
    os.set_blocking(writer, True)
    os.dup2(writer, 2)
    thread = threading.Thread(target=block, args=[18])
    thread.start()
    while not elbowroom.stats()["devices"] or not figures()["spilled_bytes"]:
        time.sleep(0.01)
    time.sleep(0.3)
    def warn_again():
        os.dup2(real, 2)
        Net()().backward()
    status = in_a_child(warn_again)
    os.read(reader, MiB)
    thread.join()
    os.dup2(real, 2)
    assert status == 0
    """
    assert "warning" in run(shell, FORKING, source).stderr


def test_a_fork_that_cannot_isolate_spilled_tensors_never_shares_them(shell):
    source = """
    elbowroom.install(budget="16MiB")
    kept = block(48, 4)
    leave_room_for(8)
    assert [in_a_child(lambda: kept.fill_(5)) for _ in range(2)] == [1, 1]
    leave_room_for(None)
    assert in_a_child(lambda: kept.fill_(6)) == 0 and holds(kept, 4)
    """
    assert run(shell, FORKING, LIMITS, source).stderr.count("Use the spawn start method") == 2


# Each keeps the GIL, since torch itself aborts if a thread is ended inside an operation that has given it up.
WHILE_EXITING = {
    "spilling": "storage.resize_(0), storage.resize_(18 * MiB)",
    "failing": "str(pytest.raises(torch.OutOfMemoryError, storage.resize_, 2**50).value)",
    "collecting": "Garbage(), storage.resize_(18 * MiB)",
}


@pytest.mark.parametrize("work", WHILE_EXITING.values(), ids=WHILE_EXITING)
def test_exit_while_a_thread_works_and_all_is_recorded(shell, device, work):
    source = f"""
    kept, storage, has_begun = block(6), block(1).untyped_storage(), threading.Event()
    gc.freeze()
    gc.disable()
    class Garbage:
        def __init__(self):
            self.me = self
        def __del__(self):
            has_begun.set()
            while threading.current_thread() is not threading.main_thread():
                time.sleep(0.001)
    def repeat():
        while True:
            {work}
            has_begun.set()
    threading.Thread(target=repeat, daemon=True).start()
    has_begun.wait()
    """
    result = shell.run(source, "--budget=16MiB", "--record=a.elbow", "--origins")
    assert "peak live" in result.stderr and "cut short" not in shell.elbowroom("report", "a.elbow").stdout


def test_finalizers_may_allocate_wherever_the_collector_starts_and_at_exit(shell, device):
    source = """
    start_offloading()
    outcomes = []
    class Garbage:
        def __init__(self):
            self.me, self.graph = self, (Net().weight * 2).sin()
        def __del__(self):
            outcomes.append(holds(block(4, 3), 3))
    def leave_garbage(phase, _):
        if phase == "stop" and pending:
            pending.pop()
    for threshold in (1, 3, 10, 30):
        pending = [Garbage() for _ in range(6)]
        gc.callbacks.append(leave_garbage)
        gc.set_threshold(threshold, 1, 1)
        assert is_sound()
        gc.set_threshold(700, 10, 10)
        gc.callbacks.remove(leave_garbage)
    del pending
    assert_nothing_is_held()
    assert outcomes == [True] * 24
    class Last:
        def __del__(self, kept=block(1), write=os.write):
            write(1, b"%d" % kept.repeat(20).count_nonzero().item())
    last = Last()
    """
    assert run(shell, source, ending="gc.unfreeze()").stdout == str(20 * 2**20)


def test_a_limit_on_data_is_out_of_memory_and_spoils_nothing(shell):
    source = """
    elbowroom.install(spill="off")
    tensors = {value: block(4, value) for value in range(24)}
    pytest.raises(torch.OutOfMemoryError, torch.empty, 2**50)
    sizes, refusals = random.Random(1), 0
    leave_room_for(9)
    for _ in range(80):
        value = sizes.randrange(24)
        assert value not in tensors or holds(tensors.pop(value), value)
        try:
            tensors[value] = block(sizes.choice([2, 4, 4, 6, 12, 20]), value)
        except torch.OutOfMemoryError:
            refusals += 1
    leave_room_for(None)
    assert refusals > 0 and all(holds(tensor, value) for value, tensor in tensors.items())
    tensors.clear()
    assert holds(block(figures()["reserved_bytes"] // MiB, 7), 7) and is_sound()
    assert_nothing_is_held()
    """
    run(shell, LIMITS, source)


def test_a_leak_that_leaves_no_memory_for_the_diagnosis_still_raises(shell):
    source = """
    elbowroom.install()
    pytest.raises(torch.OutOfMemoryError, torch.empty, 2**50)
    gc.unfreeze()
    kept, leaked = block(1, 2), []
    leave_room_for(200)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        while True:
            leaked.append(torch.empty(MiB // 8))
    assert "is in live tensors" in str(caught.value)
    with pytest.raises(MemoryError, match="Free something first"):
        elbowroom.holders()
    leaked.clear()
    assert holds(kept, 2) and is_sound()
    """
    run(shell, LIMITS, source)


def test_a_stitched_tensor_is_freed_while_the_process_is_past_its_limit(shell):
    source = """
    elbowroom.install(budget="48MiB", spill="off")
    tensors = [block(4, value) for value in range(11)]
    del tensors[::2]
    stitched = block(20)
    assert figures()["moved_bytes"] > 0
    # As when other processes have used up what the kernel will commit.
    leave_room_for(-64)
    del stitched
    leave_room_for(None)
    assert all(holds(tensor, 3) for tensor in [block(4, 3) for _ in range(6)])
    """
    run(shell, LIMITS, source)


def test_a_limit_on_addresses_leaves_room_for_the_program(shell):
    source = """
    with open("/proc/self/statm") as statm:
        in_use = int(statm.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 4096 * MiB + 48 * MiB, -1))
    elbowroom.install()
    kept = block(8, 3)
    with pytest.raises(torch.OutOfMemoryError, match="ulimit -v"):
        torch.empty(4096 * MiB, dtype=torch.uint8)
    import mmap
    assert len(mmap.mmap(-1, 500 * MiB)) and holds(kept, 3) and is_sound()
    """
    run(shell, source)


def test_resuming_without_the_memory_leaves_tensors_parked(shell):
    source = """
    elbowroom.install()
    tensors = [block(3, value) for value in range(16)]
    elbowroom.park()
    for mib in (1, 3, 9):
        leave_room_for(mib)
        left = elbowroom.resume().left_bytes
        leave_room_for(None)
        assert left > 0 and all(holds(tensor, value) for value, tensor in enumerate(tensors))
    assert elbowroom.resume().left_bytes == 0 and all(holds(tensor, value) for value, tensor in enumerate(tensors))
    """
    run(shell, LIMITS, source)


LIMITS_ON_SPILLING = {
    "spill limit": "elbowroom.install(spill=mib * MiB)",
    "full disk": "resource.setrlimit(resource.RLIMIT_FSIZE, (mib * MiB, -1))",
}


@pytest.mark.parametrize(
    ("device", "cause"),
    [("cpu", "spill limit"), ("cpu", "full disk"), pytest.param("cuda", "spill limit", marks=pytest.mark.gpu)],
)
def test_running_out_of_spill_pages_while_offloading_or_parking(shell, device, cause):
    source = f"""
    elbowroom.install(budget="16MiB")
    def allow(mib):
        {LIMITS_ON_SPILLING[cause]}
    allow(8)
    Net()(layers=16).backward()
    assert top_hooks()
    with pytest.raises(torch.OutOfMemoryError, match="no room to spill"):
        step()
    gc.collect()
    kept = block(12, 3)
    assert elbowroom.park().left_bytes > 0 and holds(kept, 3) and elbowroom.resume().left_bytes == 0
    del kept
    allow(100)
    assert is_sound() and is_sound()
    assert_nothing_is_held()
    """
    run(shell, source)


def test_a_review_that_keeps_failing_says_so_once(shell):
    source = """
    elbowroom.install(budget="16MiB")
    gc.freeze()
    failures = []
    elbowroom._native.end_step = lambda: failures.append(1) or 1 / 0
    kept = block(18, 2)
    while len(failures) < 3:
        time.sleep(0.01)
    assert holds(kept, 2)
    """
    assert shell.python(source).stderr.count("ZeroDivisionError") == 1


def test_no_descriptor_is_left_for_the_spill_file(shell):
    source = """
    elbowroom.install(budget="16MiB")
    kept = block(10, 2)
    pytest.raises(torch.OutOfMemoryError, torch.empty, 2**50)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    with pytest.raises(RuntimeError, match="Too many open files"):
        block(10)
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert holds(block(10, 3), 3) and holds(kept, 2)
    """
    run(shell, source)


@pytest.mark.gpu
@pytest.mark.alone
def test_another_process_takes_the_card_in_mid_run(shell):
    source = """
    HOG = '''
    import ctypes
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0
    assert cuda.cuMemAlloc_v2(ctypes.byref(crumbs := ctypes.c_void_p()), ctypes.c_size_t(64 << 20)) == 0
    for shift in range(37, 20, -1):
        while cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(1 << shift)) == 0:
            pass
    assert cuda.cuMemFree_v2(crumbs) == 0
    print(flush=True)
    input()
    '''
    elbowroom.install()
    kept, parked = block(8, 3), block(64, 4)
    assert is_sound() and holds(kept, 3) and elbowroom.park(parked).moved_bytes > 0
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOG], **pipes) as other:
        assert other.stdout.readline()
        assert all(is_sound() for _ in range(4)) and figures()["peak_spilled_bytes"] > 64 * MiB
        assert elbowroom.resume(parked).left_bytes > 0 and holds(parked, 4)
        with elbowroom.no_spill(), pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            block(1024)
        other.kill()
    deadline = time.monotonic() + 10
    while figures()["spilled_bytes"] and time.monotonic() < deadline:
        assert is_sound()
    assert figures()["spilled_bytes"] == 0 and holds(kept, 3) and holds(parked, 4)
    """
    run(shell, source)


@pytest.mark.gpu
@pytest.mark.parametrize("spill", ["auto", "off"])
def test_a_sticky_cuda_error_reaches_the_user_and_nothing_hangs(shell, spill):
    source = f"""
    on_cpu, side = torch.arange(MiB), torch.cuda.Stream()
    index, table = torch.tensor([9], device=device), torch.ones(2, device=device)
    elbowroom.install(budget="24MiB", spill="{spill}")
    graph = [step(), step(), Net()()] if "{spill}" == "auto" else []
    lent = [block(1) for _ in range(6)]
    [tensor.record_stream(side) for tensor in lent]
    del lent[:3]
    with pytest.raises(RuntimeError, match="device-side assert"):
        table[index]
        torch.cuda.synchronize()
    for fail in [lambda: block(256), torch.cuda.empty_cache, elbowroom.park, step]:
        with pytest.raises(RuntimeError, match="CUDA error: device-side assert triggered") as caught:
            fail()
        assert not isinstance(caught.value, torch.OutOfMemoryError)
    del caught, lent[:2]
    time.sleep(3)
    del graph
    gc.collect()
    torch.save(on_cpu, "rescued.pt")
    assert torch.equal(torch.load("rescued.pt"), torch.arange(MiB))
    """
    result = shell.run(TRAINING + textwrap.dedent(source), "--record=a.elbow")
    assert "peak live" in result.stderr and result.stderr.count("Exception ignored") <= 1, result.stderr
