"""CUDA tensors sent through `torch.multiprocessing`."""

import textwrap

import pytest

pytestmark = pytest.mark.gpu

# `ask(source, tensor)` has a child run the source, with the tensor as `sent` and a list `kept`, and returns `answer`.
PAIR = """
import contextlib, torch.multiprocessing
def serve(requests, answers):
    names = globals() | {"kept": []}
    while True:
        try:
            source, names["sent"] = requests.get()
            exec(source, names)
        except Exception as error:
            names["answer"] = str(error)
        names.pop("sent", None)
        torch.cuda.synchronize()
        answers.put(names.pop("answer", None))
def ask(source, tensor=None):
    requests.put((source, tensor))
    return answers.get(timeout=100)
if __name__ == "__main__":
    context = torch.multiprocessing.get_context("spawn")
    requests, answers = context.Queue(), context.Queue()
    context.Process(target=serve, args=(requests, answers), daemon=True).start()
"""


def pair(source):
    return PAIR + textwrap.indent(textwrap.dedent(source), "    ")


def test_both_processes_see_each_others_writes_at_the_same_address(shell):
    source = """
    holes = [block(30.1) for _ in range(10)]
    del holes[::2]
    small, stitched, spilled = block(0.001, 2), block(120, 3), block(200, 4)
    assert figures()["moved_bytes"] > 0 and figures()["spilled_bytes"] > 0
    for value, tensor in enumerate([small, stitched, spilled], 2):
        address = tensor.data_ptr()
        torch.cuda._sleep(100_000_000)
        tensor += 10
        assert ask(f"answer = holds(sent, {value + 10}); sent += 10; kept.append(sent)", tensor) is True
        assert holds(tensor, value + 20) and tensor.data_ptr() == address
    assert all(holds(hole, 1) for hole in holes)
    assert ask("answer = sent.data_ptr() - kept[1].data_ptr()", stitched[1000:]) == 1000
    assert ask("answer = sent.shape", block(0)) == (0,)

    assert "sent to another process" in str(elbowroom.park()) and figures()["reserved_bytes"] >= 120 * MiB
    del holes
    elbowroom.resume()
    for tensor in (small, stitched, spilled):
        tensor.fill_(7)
    torch.cuda.synchronize()
    assert ask("answer = [holds(tensor, 7) for tensor in kept]") == [True] * 3
    """
    shell.run(pair(source), "--budget=320MiB", fresh=True)


def test_memory_is_reused_only_once_the_receiver_lets_go(shell):
    source = """
    assert ask("kept.append(sent)", block(100, 5)) is None
    with pytest.raises(torch.OutOfMemoryError):
        block(100, 6)
    assert ask("answer = holds(kept.pop(), 5)") is True
    block(100, 6)
    open_files = "len(os.listdir('/proc/self/fd'))"
    before = eval(open_files), ask(f"answer = {open_files}")
    for value in range(200):
        assert ask(f"answer = holds(sent, {value})", block(3, value)) is True
    assert eval(open_files) <= before[0] + 4 and ask(f"answer = {open_files}") <= before[1] + 4
    """
    shell.run(pair(source), "--budget=150MiB", "--spill=off", fresh=True)


def test_the_receiver_needs_no_install_and_older_tensors_travel_too(shell):
    source = """
    older = block(5, 1)
    elbowroom.install()
    for value, tensor in enumerate([older, block(5, 2), older + 2], 1):
        assert ask(f"answer = holds(sent, {value})", tensor) is True
    """
    shell.python(pair(source), fresh=True)


def test_a_tensor_whose_sender_has_ended_is_an_error_that_says_so(shell):
    shell.run("""
    from multiprocessing.reduction import ForkingPickler
    handle = block(1).untyped_storage()._share_cuda_()
    with open("handle", "wb") as file:
        file.write(ForkingPickler.dumps(handle))
    os._exit(0)
    """)
    shell.run("""
    import pickle
    *handle, _ = pickle.load(open("handle", "rb"))
    torch.cuda.init()
    with pytest.raises(RuntimeError, match="the process that sent it has ended"):
        torch.UntypedStorage._new_shared_cuda(*handle, False)
    assert holds(block(1), 1)
    """)
