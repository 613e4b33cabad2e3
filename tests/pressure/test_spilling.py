"""Past the budget, the job goes on, within a limit, and says so."""

import pytest
from conftest import needs

TIGHT = "--budget=64MiB"


def test_what_does_not_fit_spills_with_one_warning(shell, device):
    result = shell.run(
        """
    tensors = [block(10, value) for value in range(12)]
    assert all(holds(tensor, value) for value, tensor in enumerate(tensors))
    now = figures()
    assert now["peak_reserved_bytes"] <= 64 * MiB and now["live_bytes"] == 120 * MiB
    assert 56 * MiB <= now["spilled_bytes"] <= 60 * MiB and now["lost_seconds"] > 0
    """,
        TIGHT,
    )
    assert result.stderr.count("warning") == 1
    assert all(words in result.stderr for words in ("MiB so far", "slower", "Try:", "peak spilled"))


def test_a_leak_fails_at_the_spill_limit(shell, device):
    source = """
    leaked = []
    with pytest.raises(torch.OutOfMemoryError, match="spill limit is 32.0 MiB"):
        while True:
            leaked.append(block(4))
    assert len(leaked) == 24
    leaked.clear()
    block(90)
    """
    shell.run(source, TIGHT, "--spill=32MiB")


def test_no_spill_restores_plain_failure_on_every_thread(shell, device):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    with elbowroom.no_spill():
        with elbowroom.no_spill(), pytest.raises(torch.OutOfMemoryError):
            block(70)
        with pytest.raises(torch.OutOfMemoryError):
            ThreadPoolExecutor().submit(block, 70).result()
    assert holds(block(70, 3), 3)
    """
    shell.run(source, TIGHT)


def test_ranks_share_the_automatic_limit(shell, device):
    source = "block(1); print(figures()['spill_limit_bytes'])"
    alone, rank = (int(shell.run(source, TIGHT, env={"LOCAL_WORLD_SIZE": count}).stdout) for count in ("1", "8"))
    assert 0 < rank < alone / 4


def test_the_cpu_spills_only_under_a_budget_to_an_unlinked_file_on_disk(shell):
    shell.run("block(1); assert figures()['spill_limit_bytes'] == 0", "--spill=1G")
    source = """
    kept = block(100)
    (path,) = {line.split(maxsplit=5)[5] for line in open("/proc/self/maps") if " rw-s " in line and "deleted" in line}
    assert not path.startswith("/dev/shm"), path
    (file,) = [link for link in os.scandir("/proc/self/fd") if os.path.realpath(link) == path.strip()]
    assert os.stat(file).st_blocks * 512 >= 36 * MiB
    """
    shell.run(source, TIGHT, env={"TMPDIR": "/dev/shm"})


def test_a_full_disk_is_out_of_memory(shell):
    source = """
    import resource
    kept = block(60, 2)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MiB, 16 * MiB))
    with pytest.raises(torch.OutOfMemoryError, match="no room to spill"):
        block(40)
    assert holds(kept, 2) and holds(block(12, 3), 3)
    """
    shell.run(source, TIGHT)


def test_reviews_that_outlast_the_timers_tick_leave_the_program_its_time(shell, device):
    source = """
    # As slow as it is with some hundred thousand live tensors.
    end_step, reviews = elbowroom._native.end_step, []
    elbowroom._native.end_step = lambda: reviews.append(time.sleep(0.1)) or end_step()
    kept = block(100)
    while len(reviews) < 2:
        time.sleep(0.01)
    for _ in range(20):
        time.sleep(0.01)
    assert len(reviews) <= 3 and figures()["spilled_bytes"] > 0, len(reviews)
    """
    shell.run(source, TIGHT)


def test_spilled_tensors_go_back_to_disk_after_a_fork(shell):
    source = """
    private_file_pages = lambda: [line for line in open("/proc/self/maps") if " rw-p " in line and "/#" in line]
    kept = block(100, 4)
    if os.fork() == 0:
        os._exit(0)
    os.wait()
    kept += 1
    deadline = time.monotonic() + 60
    while private_file_pages() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not private_file_pages() and holds(kept, 5) and figures()["spilled_bytes"] > 0
    """
    shell.run(source, TIGHT)


def test_accelerates_search_sees_the_error(shell, device):
    needs("accelerate")
    source = """
    from accelerate.utils import find_executable_batch_size
    block(70)
    search = find_executable_batch_size(lambda size: block(size).numel() // MiB, starting_batch_size=128)
    assert 32 <= search() <= 64 and holds(block(70, 2), 2)
    """
    shell.run(source, TIGHT)


def test_lightnings_tuner_sees_the_error(shell, device):
    needs("lightning")
    source = """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.batch_size = nn.Parameter(torch.ones(1)), 2
        def training_step(self, batch):
            return self.weight * block(3 * len(batch))[0]
        def train_dataloader(self):
            return torch.utils.data.DataLoader(range(1000), self.batch_size)
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    trainer = lightning.Trainer(accelerator=device, devices=1, logger=False, max_epochs=1)
    assert 8 <= lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(Model()) <= 16
    assert figures()["peak_spilled_bytes"] == 0
    """
    shell.run(source, TIGHT)


@pytest.mark.gpu
def test_a_convolutions_workspace_spills_and_its_result_stays(shell):
    source = """
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(0)
    convolution, images = nn.Conv2d(64, 64, 5).cuda(), torch.randn(16, 64, 96, 96, device=device)
    convolution(images).square().sum().backward()
    print(convolution.weight.grad.double().sum().item().hex())
    """
    assert shell.run(source, "--budget=40MiB").stdout == shell.python(source).stdout


@pytest.mark.gpu
def test_a_memory_fraction_set_in_the_environment_still_raises(shell):
    source = "with pytest.raises(torch.OutOfMemoryError): block(0.02 * torch.cuda.mem_get_info()[1] / MiB)"
    shell.run(source, env={"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:0.01"})
