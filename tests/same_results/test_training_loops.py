"""Results equal the stock allocator's, bit for bit, at every budget."""

import json

import pytest
from conftest import ROOT

ON_GPU = pytest.mark.gpu
GROUPS = [
    "plain autocast accumulation data_loader",
    "convolution attention checkpointing",
    "user_hooks retain_graph double_backward functional",
    "compiled",
]
RARER = ["recurrent scaled_and_averaged line_search", "scripted adversarial two_threads"]
CASES = [
    *(pytest.param("cpu", group, marks=pytest.mark.long) for group in RARER),
    *(pytest.param("cuda", group, marks=ON_GPU) for group in RARER),
    *(("cpu", group) for group in GROUPS),
    *(pytest.param("cuda", group, marks=ON_GPU) for group in [*GROUPS, "side_stream", "graphed", "reduce_overhead"]),
]


@pytest.mark.parametrize(("device", "group"), CASES)
def test_results_equal_stocks(shell, device, group):
    source = f"""
    sys.path.append({str(ROOT / "tests/real")!r})
    import training_loops
    training_loops.main({group.split()})
    """
    stock = shell.python(source).stdout
    for budget in [None, 72, 36] if device == "cpu" else [None, 300, 200]:
        flags = [f"--budget={budget}MiB"] if budget else []
        ours = shell.run(source, "--summary=out.json", *flags).stdout
        assert ours == stock, f"budget {budget}; stock equals itself: {shell.python(source).stdout == stock}"
        (figures,) = json.loads((shell.directory / "out.json").read_text())["devices"]
        assert (figures["peak_spilled_bytes"] > 0) == (budget is not None), f"budget {budget}: {figures}"
        assert budget is None or figures["peak_reserved_bytes"] <= budget * 2**20


@ON_GPU
def test_cudnn_benchmark_keeps_to_the_budget(shell):
    code = """
    convolution, images = nn.Conv2d(64, 64, 3).cuda(), torch.randn(32, 64, 96, 96, device=device)
    expected = convolution(images)
    torch.backends.cudnn.benchmark = True
    convolution(images).sum().backward()
    torch.testing.assert_close(convolution(images), expected, atol=1e-2, rtol=1e-2)
    assert figures()["peak_reserved_bytes"] <= 2**30
    """
    shell.run(code, "--budget=1G")
