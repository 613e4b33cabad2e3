"""Which process writes which summary, and when."""

import json
import sys
import time

import pytest
from conftest import ELBOWROOM

MiB = 2**20


def peaks(shell):
    files = sorted(shell.directory.glob("out*"))
    return {
        path.name: [entry["peak_live_bytes"] // MiB for entry in json.loads(path.read_text())["devices"]]
        for path in files
    }


def test_the_file_equals_stats_even_after_a_change_of_directory(shell, device):
    code = "kept = block(3); os.chdir('/'); import json; print(json.dumps(elbowroom.stats()))"
    printed = json.loads(shell.run(code, "--summary", "out.json").stdout)
    assert printed == json.loads((shell.directory / "out.json").read_text())
    assert printed["devices"][0]["live_bytes"] == 3 * MiB


def test_a_script_without_tensors_leaves_an_empty_summary(shell):
    (shell.directory / "out.json").write_text("an earlier run's")
    shell.elbowroom("run", "--summary", "out.json", shell.write("pass"))
    assert peaks(shell) == {"out.json": []}


def test_a_killed_job_leaves_its_figures(shell):
    script = shell.write("import time, torch; kept = torch.ones(5 * 2**18); time.sleep(200)")
    with shell.start(*ELBOWROOM, "run", "--summary", "out.json", script) as job:
        deadline = time.monotonic() + 120
        while peaks(shell) != {"out.json": [5]} and time.monotonic() < deadline:
            time.sleep(0.05)
        job.kill()
    assert peaks(shell) == {"out.json": [5]}


LOADER = """
class Large(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index):
        block(64)
        return figures()["peak_live_bytes"]

def load(method):
    loader = torch.utils.data.DataLoader(Large(), batch_size=None, num_workers=1, multiprocessing_context=method)
    assert min(loader) >= 64 * MiB
"""


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_are_covered_but_stay_silent(shell, method):
    result = shell.run(LOADER + f"if __name__ == '__main__': block(2); load({method!r})", "--summary", "out.json")
    assert peaks(shell) == {"out.json": [2]}
    assert result.stderr.count("peak live") == 1


def test_each_rank_of_torchrun_has_its_own_file(shell):
    shell.run("")
    with (shell.directory / "script.py").open("a") as script:
        script.write(LOADER + "block(2 + int(os.environ['RANK'])); load('fork')")
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    result = shell.elbowroom("run", "--summary", "out.json", "--", *torchrun, "script.py")
    assert peaks(shell) == {"out.rank0.json": [2], "out.rank1.json": [3]}
    assert result.stderr.count("peak live") == 2


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_ranks_that_the_script_starts_have_their_own_files(shell, method):
    code = f"""
    def work(rank):
        torch.distributed.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
        block(2 + rank)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    if __name__ == "__main__":
        torch.multiprocessing.start_processes(work, nprocs=2, start_method={method!r})
    """
    shell.run(code, "--summary", "out.json", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert peaks(shell) == {"out.rank0.json": [2], "out.rank1.json": [3]}


def test_a_summary_that_cannot_be_written_does_not_stop_the_job(shell):
    (shell.directory / "gone").mkdir()
    result = shell.run("import shutil; shutil.rmtree('gone'); block(1); time.sleep(1.2)", "--summary", "gone/out.json")
    assert result.stderr.count("cannot write the summary") == 1
