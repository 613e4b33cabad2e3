"""A program that is correct on the stock allocator is correct on elbowroom's, whatever its streams do."""

import pytest
from conftest import ROOT

pytestmark = pytest.mark.gpu

# Makes the allocator behave as it does with a driver from before CUDA 12.5.
DRIVERS = pytest.mark.parametrize("env", [{}, {"ELBOWROOM_TEST_OLD_DRIVER": "1"}], ids=["new", "old"])


@DRIVERS
@pytest.mark.parametrize("flags", [[], ["--budget=600MiB"], ["--budget=600MiB", "--spill=off"]])
def test_another_stream_does_not_take_a_block_that_is_being_read(shell, flags, env):
    source = """
    maker, reader, loader = (torch.cuda.Stream() for _ in range(3))
    copy = block(256, 0)
    with torch.cuda.stream(maker):
        gradient = block(256, 1)
    torch.cuda._sleep(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(reader):
        torch.cuda._sleep(500_000_000)
        copy.copy_(gradient)
    del gradient
    waits = torch.cuda.memory_stats()["num_sync_all_streams"]
    with torch.cuda.stream(loader):
        batch = block(256, 7)
    has_waited = torch.cuda.memory_stats()["num_sync_all_streams"] > waits or torch.cuda.memory_reserved() < 768 << 20
    maker.wait_stream(reader)
    torch.cuda.synchronize()
    assert holds(copy, 1) and holds(batch, 7)
    assert figures()["budget_bytes"] or not has_waited, "it waited though there was room"
    """
    shell.run(source, *flags, env=env)


@DRIVERS
def test_offloading_waits_for_a_side_stream_that_reads_an_activation(shell, env):
    source = """
    layers, side = [nn.Linear(512, 512, device=device) for _ in range(16)], torch.cuda.Stream()
    for step in range(4):
        hidden, at_once, later = torch.randn(16384, 512, device=device), [], []
        for index, layer in enumerate(layers):
            hidden = layer(hidden).tanh()
            at_once.append(hidden.detach().sum())
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(300_000_000 * (index == 0))
                later.append(hidden.detach().sum())
        torch.cuda.current_stream().wait_stream(side)
        hidden.sum().backward()
        assert torch.equal(torch.stack(at_once), torch.stack(later))
    assert figures()["spill_moved_bytes"] > 500 * MiB
    """
    shell.run(source, "--budget=400MiB", env=env)


@DRIVERS
@pytest.mark.parametrize("flags", [[], ["--budget=200MiB"]], ids=["roomy", "tight"])
def test_a_pending_receive_whose_peer_waits_for_this_rank_does_not_deadlock(shell, flags, env):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = shell.elbowroom("run", *flags, *launcher, ROOT / "tests/real/pending_receive.py", env=env)
    assert result.stdout.count("done") == 2


def test_a_captured_collective_keeps_its_pages_even_in_park(shell):
    source = """
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    reduced, other = torch.ones(8 * MiB, device=device), block(32, 3)
    torch.distributed.all_reduce(reduced)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        torch.distributed.all_reduce(reduced)
        other.add_(1)
    assert elbowroom.park(reduced)[:2] == (0, 32 * MiB) and elbowroom.park(other).moved_bytes >= 28 * MiB
    graph.replay()
    assert holds(reduced, 1) and holds(other, 4)
    os._exit(0)
    """
    shell.run(source)


def test_the_stock_allocator_serves_a_job_that_registers_every_segment_with_nccl(shell):
    source = """
    kept = block(32)
    assert elbowroom.park().moved_bytes == 0 and torch.cuda.memory_allocated() == 32 * MiB
    """
    shell.run(source, env={"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"})
