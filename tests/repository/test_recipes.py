"""The guide's recipes run as they are written, and do what the guide says."""

import re
from xml.etree import ElementTree

from conftest import ROOT, needs


def recipe(heading, language="py"):
    section = (ROOT / "docs/guide.md").read_text().partition(f"\n### {heading}\n")[2].partition("\n### ")[0]
    (block,) = re.findall(rf"^```{language}\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    return block


def test_fine_tuning_a_language_model(shell, device):
    needs("transformers")
    # A directory of the model's name is used before the hub.
    before = """
os.environ["HF_HUB_OFFLINE"] = "1"
import numpy as np, transformers
first = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=2000))
first.save_pretrained("openai-community/gpt2")
(np.arange(20_000) % 50).astype(np.uint16).tofile("tokens.bin")
"""
    after = """
# The answer has no margin, so a later step on a GPU may spill what its layout strands.
assert 1 < batch < 64 and figures()["peak_spilled_bytes"] <= (0 if device == "cpu" else 2 * MiB), (batch, figures())
assert {state["step"].item() for state in optimizer.state.values()} == {19_999 // (256 * batch)}
tuned = transformers.AutoModelForCausalLM.from_pretrained("tuned")
with torch.no_grad():
    text = torch.arange(50)[None]
    assert tuned(text, labels=text).loss < first.eval()(text, labels=text).loss
"""
    shell.run(before + recipe("Fine-tuning a language model") + after, "--budget=200MiB")


def test_the_largest_3d_patch(shell, device):
    before = """
class Level(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.mix = nn.Conv3d(2, 2, 1)
        self.down = nn.Sequential(nn.MaxPool3d(2), Level(depth - 1), nn.Upsample(scale_factor=2)) if depth else None
    def forward(self, x):
        x = self.mix(x).relu()
        return x + self.down(x) if self.down else x
model = nn.Sequential(nn.Conv3d(1, 2, 1), Level(4)).to(device)
optimizer = torch.optim.Adam(model.parameters())
"""
    after = """
assert 32 < training_side < inference_side and not optimizer.state and model.training
for work, side in ((predict, inference_side), (train, training_side)):
    with elbowroom.no_spill():
        work(side)
        with pytest.raises(torch.OutOfMemoryError):
            work(side + 16)
"""
    shell.run(before + recipe("The largest 3D patch") + after, "--budget=200MiB")


def test_memory_limits_in_ci(shell, device):
    suite = f"""
import pytest, torch
device = {device!r}
@pytest.fixture
def model():
    return torch.nn.Linear(1024, 8, device=device)
def test_too_large():
    torch.empty(101 * 2**18, device=device)
"""
    shell.write(recipe("Memory limits in CI", "ini"), "pytest.ini")
    shell.write(suite + recipe("Memory limits in CI"), "test_suite.py")
    output = shell.python("sys.exit(pytest.main(['-p', 'no:cacheprovider']))", code=1).stdout
    assert "1 failed, 1 passed" in output and "101.0 MiB, over the limit of 100.0 MiB" in output
    figures = ElementTree.parse(shell.directory / "junit.xml").findall(".//*[@name='test_training_step']//property")
    assert {one.get("name"): int(one.get("value")) for one in figures}["elbowroom_fixture_bytes"] == 1025 * 8 * 4


def test_a_leaking_service(shell, device):
    before = "import json, subprocess\nmodel = nn.Linear(256, 256).to(device)\n"
    after = """
for request in range(300):
    handle(request, torch.ones(64, 256, device=device))
    time.sleep(0.01)
ask = lambda *words: subprocess.run([sys.executable, "-m", "elbowroom", *words], capture_output=True, text=True).stdout
assert str(os.getpid()) in ask("status")
grown = json.loads(ask("holders", str(os.getpid()), "--format=json", "--timeout=60"))["growth"][0]["holders"][0]
assert grown["path"] == "embeddings[*]" and grown["origin"]["line"] == line_of("embeddings[")
assert ".clone()" in grown["fix"]
"""
    shell.run(before + recipe("A leaking service") + after, "--origins")
