import gzip
import json
import os
import pickle

import pytest
from conftest import ROOT

TRACE = ROOT / "bench/traces/unet3d.csv.gz"
SNAPSHOT = ROOT / "tests/snapshots/unet3d.pickle.gz"


def test_it_gives_the_peaks_and_the_bytes_moved(shell):
    report = json.loads(shell.elbowroom("replay", TRACE, "--format", "json").stdout)
    assert report["fits"] and report["peak_live_bytes"] == 5_262_181_264 <= report["peak_reserved_bytes"]
    assert len(report["steps"]) == 4 and report["moved_bytes"] == sum(step["moved_bytes"] for step in report["steps"])
    assert "peak live 4.90 GiB" in shell.elbowroom("replay", TRACE).stdout


def test_a_trace_that_does_not_fit_names_the_event(shell):
    trace = shell.write("event,id,bytes,stream\nalloc,7,3000000,0\nstep,,,\nalloc,8,3000000,0\n", "trace.csv")
    result = shell.elbowroom("replay", trace, "--budget", "4MiB", "--format", "json", code=1)
    assert "event 3 (line 4, alloc of id 8)" in result.stderr
    assert json.loads(result.stdout)["failure"]["id"] == 8


def test_a_long_run_lists_only_its_first_steps(shell):
    text = shell.elbowroom("replay", shell.write("event,id,bytes\n" + "step\n" * 1000, "trace.csv")).stdout
    assert f"per step: {' '.join(['0'] * 32)}, and then at most 0\n" in text


def test_it_spills_only_when_asked(shell):
    shell.elbowroom("replay", TRACE, "--budget=4G", code=1)
    shell.elbowroom("replay", TRACE, "--budget=4G", "--spill=100M", code=1)
    report = json.loads(shell.elbowroom("replay", TRACE, "--budget=4G", "--spill=auto", "--format=json").stdout)
    assert report["peak_reserved_bytes"] <= 2**32 and report["peak_spilled_bytes"] >= report["peak_live_bytes"] - 2**32


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_snapshot_of_any_protocol_gives_torchs_peak(shell, protocol):
    snapshot = pickle.loads(gzip.decompress(SNAPSHOT.read_bytes()))
    (shell.directory / "snapshot").write_bytes(pickle.dumps(snapshot, protocol))
    report = json.loads(shell.elbowroom("replay", "snapshot", "--format=json").stdout)
    assert (report["device"], report["peak_live_bytes"]) == ("cuda:0", 5_262_181_264)


def test_it_says_whether_a_snapshot_would_have_fitted(shell):
    assert "It fits in 12.00 GiB" in shell.elbowroom("replay", SNAPSHOT, "--budget=12GiB").stdout
    result = shell.elbowroom("replay", SNAPSHOT, "--budget=4GB", "--format=json", code=1)
    assert "does not fit" in result.stderr and json.loads(result.stdout)["failure"]["line"] is None


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_pickle_is_never_executed(shell, protocol):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(shell.directory / "made"),)

    (shell.directory / "snapshot").write_bytes(pickle.dumps({"segments": [Call()]}, protocol))
    assert '"posix.mkdir", and elbowroom never executes' in shell.elbowroom("replay", "snapshot", code=2).stderr
    assert not (shell.directory / "made").exists()


@pytest.mark.parametrize(
    ("contents", "flags", "words"),
    [
        (None, [], "No such file"),
        (b"some,other\ntable,1\n", [], "no header"),
        (b"\x80\x04pickle", [], "corrupt"),
        (pickle.dumps({"epoch": 3}), [], "not a memory snapshot"),
        (TRACE.read_bytes()[:5000], [], "cannot read it"),
        (b"event,id,bytes\n", ["--budget", "80%"], "real device"),
    ],
    ids=["absent", "wrong kind", "corrupt pickle", "other pickle", "truncated", "percent"],
)
def test_bad_input_names_the_cause(shell, contents, flags, words):
    if contents is not None:
        (shell.directory / "trace").write_bytes(contents)
    assert words in shell.elbowroom("replay", "trace", *flags, code=2).stderr
