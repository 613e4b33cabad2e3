"""The `memory` marker and `--elbowroom`."""

import re
import sys

import pytest

SUITE = """
import gc, logging, os, unittest, pytest, torch
MiB = 2**20
def block(mib):
    return torch.empty(mib * MiB, dtype=torch.uint8, device=os.environ["TEST_DEVICE"])
kept, setups = [], []

@pytest.fixture
def weights():
    setups.append(1)
    return block(50)

@pytest.mark.memory(limit="10MiB", check_leaks=True)
def test_within(weights):
    assert len(block(10)) and len(setups) == 1

@pytest.mark.memory(limit="10MiB")
def test_over():
    small = block(4)
    large = block(30)
    kept.append("the body ran on")

@pytest.mark.memory(check_leaks=True)
def test_leaking():
    kept.append(block(1))

@pytest.mark.memory(limit="plenty")
def test_bad_limit():
    pass

@pytest.mark.memory(limit=MiB)
def test_own_failure():
    assert len(block(2)) == "its own message"

@pytest.mark.memory(limit="1GiB")
def test_fails_at_once():
    loop = [block(150)]
    loop.append(loop)
    del loop
    gc.disable()
    with pytest.raises(torch.OutOfMemoryError):
        block(150)
    gc.enable()
    gc.collect()

@pytest.mark.memory(limit="5MiB")
class TestOldStyle(unittest.TestCase):
    def test_over(self):
        block(6)

@pytest.mark.memory(limit="5MiB")
class TestAsync(unittest.IsolatedAsyncioTestCase):
    async def test_over(self):
        block(6)

@pytest.mark.memory(check_leaks=True, steps=8)
def test_what_pytest_keeps(monkeypatch):
    held = block(1)
    logging.getLogger().warning("%.0s", held[:1])
    monkeypatch.setattr(os, "held", held, raising=False)
    with pytest.raises(KeyError) as caught:
        {}[0]

def test_unmarked():
    block(70)
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_marker_and_the_table(shell, device, workers):
    shell.write(SUITE, "test_suite.py")
    arguments = ["-n", workers, "--elbowroom", "--strict-markers", "-rA", "-p", "no:cacheprovider"]
    output = shell.run(f"sys.exit(pytest.main({arguments}))", "--budget=256MiB", code=1).stdout
    outcomes = {name: outcome for outcome, name in re.findall(r"^(PASSED|FAILED) test_suite.py::(\S+)", output, re.M)}
    passed = {name for name, outcome in outcomes.items() if outcome == "PASSED"}
    assert (
        passed == {"test_within", "test_fails_at_once", "test_unmarked", "test_what_pytest_keeps"}
        and len(outcomes) == 10
    ), output
    for pattern in [
        r"peaked at 34.0 MiB, over the limit of 10.0 MiB",
        r"30.0 MiB .* test_suite.py:5 +test_over\(\) → large\n +4.0 MiB .* test_over\(\) → small",
        r"Leaking 1.0 MiB per step.*\n.*\n.*test_suite.kept\[\*\]",
        r"marker is wrong: limit: \"plenty\" is not a size",
        r"its own message",
        r"the tests that use the most tensor memory",
        r"peaked at 6.0 MiB, over the limit of 5.0 MiB",
        r"Test\n +150.0 MiB .*test_fails_at_once\n +70.0 MiB .*test_unmarked",
    ]:
        assert re.search(pattern, output), f"{pattern}\n{output}"


def test_the_marker_installs_what_it_needs(shell, device):
    shell.write(SUITE, "test_suite.py")
    output = shell.python(
        "sys.exit(pytest.main(['-k', 'test_over or within', '-p', 'no:cacheprovider']))", code=1
    ).stdout
    assert "3 failed, 1 passed" in output and "peaked at 34.0 MiB" in output and "use the most" not in output


def test_a_suite_that_uses_neither_is_untouched(shell):
    source = """
import sys
def test_plain(request):
    assert "torch" not in sys.modules and request.config.pluginmanager.has_plugin("elbowroom")
"""
    output = shell.call(sys.executable, "-m", "pytest", "-q", shell.write(source, "test_plain.py")).stdout
    assert "1 passed" in output and "elbowroom" not in output
