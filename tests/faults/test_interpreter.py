"""What the interpreter does of itself: switching threads, running finalizers and hooks, and exiting."""

import pytest

from faults.common import run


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
    assert "peak live" in result.stderr and "is incomplete" not in shell.elbowroom("report", "a.elbow").stdout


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


def test_a_panic_in_the_timers_review_reaches_the_program(shell):
    source = """
    elbowroom.install(budget="16MiB")
    (Panic,) = [kind for kind in BaseException.__subclasses__() if kind.__name__ == "PanicException"][:1]
    def panic():
        raise Panic("in the middle of a move")
    elbowroom._native.end_step = panic
    with pytest.raises((RuntimeError, Panic)):
        kept = block(18, 2)
        for _ in range(3000):
            time.sleep(0.01)
    os._exit(0)
    """
    shell.python(source)
