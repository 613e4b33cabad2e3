"""Another process takes the card, or CUDA fails for good."""

import textwrap

import pytest

from faults.common import TRAINING, run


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
        with pytest.raises(torch.AcceleratorError, match="CUDA error: device-side assert triggered") as caught:
            fail()
        assert caught.value.error_code == 710
    del caught, lent[:2]
    time.sleep(3)
    del graph
    gc.collect()
    torch.save(on_cpu, "rescued.pt")
    assert torch.equal(torch.load("rescued.pt"), torch.arange(MiB))
    """
    result = shell.run(TRAINING + textwrap.dedent(source), "--record=a.elbow")
    assert "peak live" in result.stderr and result.stderr.count("Exception ignored") <= 1, result.stderr
