"""`purge` and `destroy`, on plain models and optimizers."""

import pytest

MODELS = """
def layer():
    return nn.Linear(512, 512, bias=False, device=device)
def live():
    return figures()["live_bytes"]
def step(model, optimizer, rows=512):
    loss = model(torch.randn(rows, 512, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    return loss
"""


def test_training_goes_on_after_a_purge_as_it_would_have(shell, device):
    source = """
class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = layer(), nn.BatchNorm1d(512, device=device)
        self.tied = self.first.weight.t()
        self.carry = {"hidden": (torch.zeros(512, 512, device=device),)}
    def forward(self, x):
        hidden = self.norm(self.first(x) + self.carry["hidden"][0].detach()).tanh()
        self.carry["hidden"] = (hidden,)
        return hidden @ self.tied
def train(between):
    torch.manual_seed(0)
    model = Recurrent()
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        step(model, optimizer)
        model(torch.randn(512, 512, device=device))
        between(model, optimizer)
    return model.first.weight
def purge(model, optimizer):
    before = live()
    assert elbowroom.purge(model).freed_bytes == before - live() >= 3 * MiB and model.first.weight.grad is None
assert torch.equal(train(purge), train(lambda *_: None))

for kind in (torch.optim.Adam, torch.optim.Adagrad):
    def renew(model, optimizer):
        optimizer.load_state_dict(kind(model.parameters()).state_dict())
    def afresh(between):
        torch.manual_seed(0)
        model = layer()
        optimizer = kind(model.parameters())
        for _ in range(2):
            step(model, optimizer)
            between(model, optimizer)
            optimizer.zero_grad()
        return model.weight
    assert torch.equal(afresh(renew), afresh(lambda model, _: elbowroom.purge(model, keep_optimizer=False)))
with pytest.raises(TypeError, match="cannot purge a list. Pass an nn.Module"):
    elbowroom.purge([])
"""
    shell.run(MODELS + source)


@pytest.mark.parametrize("where", ["backward", "first optimizer step"])
def test_after_a_failed_step_the_retry_equals_a_clean_run(shell, device, where):
    source = f"""
from unittest import mock
def train(fails):
    torch.manual_seed(0)
    model = nn.Sequential(layer(), nn.ReLU(), layer())
    optimizer = torch.optim.Adam(model.parameters())
    clean = live()
    if fails:
        def fail(*_, **__):
            raise torch.OutOfMemoryError
        hook = model[0].weight.register_hook(fail if {where!r} == "backward" else lambda _: None)
        made = torch.zeros(512, 512, device=device)
        with pytest.raises(torch.OutOfMemoryError) as caught:
            with mock.patch("torch.zeros_like", side_effect=[made.clone(), torch.OutOfMemoryError]):
                step(model, optimizer)
        hook.remove()
        del made
        elbowroom.purge(model)
        assert live() == clean, elbowroom.holders()
    torch.manual_seed(1)
    step(model, optimizer)
    return model[2].weight.tolist()
assert train(False) == train(True)
"""
    shell.run(MODELS + source)


@pytest.mark.parametrize("is_installed", [True, False])
def test_destroy_frees_at_once_whoever_refers_to_the_model(shell, device, is_installed):
    source = f"""
from copy import copy
if {is_installed}:
    elbowroom.install()
model = nn.Sequential(layer(), nn.ReLU(), layer())
optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
loss, registry, forward = step(model, optimizer), [model], model.forward
try:
    model(torch.ones(512, 512, device=device), "too many")
except TypeError as error:
    stored = error
result = elbowroom.destroy(model)
assert (result.freed_bytes, result.held) == (7 * MiB, []), result
for use in (lambda: registry[0](1), lambda: model.eval(), lambda: model[0], lambda: forward(1), lambda: copy(model)):
    with pytest.raises(RuntimeError, match="this Sequential was destroyed"):
        use()
assert repr(model) == "<destroyed Sequential>" and elbowroom.destroy(model).freed_bytes == 0
assert elbowroom.destroy(optimizer).freed_bytes == 0 and loss.item() > 0

model = layer()
optimizer = torch.optim.Adam(model.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
step(model, optimizer)
weights = model.weight.clone()
assert 2 * MiB <= elbowroom.destroy(optimizer).freed_bytes <= 2 * MiB + 4 and torch.equal(model.weight, weights)
with pytest.raises(RuntimeError, match="this Adam was destroyed"):
    optimizer.step()
"""
    assert shell.python(MODELS + source).stdout == ""


def test_destroy_spares_and_reports_whatever_is_still_in_use(shell, device):
    source = """
model = nn.Sequential(*(layer() for _ in range(8)))
optimizer = torch.optim.Adam(model.parameters())
copies = [part.weight.detach().clone() for part in model]
view, array = model[0].weight[3], model[1].weight.detach()
if device == "cpu":
    array = array.numpy()
other, tied, named = nn.Sequential(model[2]), nn.Linear(512, 512, bias=False, device="meta"), model[4].weight
tied.weight = model[3].weight
x = torch.ones(512, 512, device=device, requires_grad=True)
pending = (x * model[5].weight + model[6].weight).sum()

result = elbowroom.destroy(model)
assert result.freed_bytes == 2 * MiB and result.held_bytes == 6 * MiB, result
paths = " ".join(row.path for row in elbowroom.holders()) + str(result)
assert all(name in paths for name in ("view", "array", "other", "tied")), paths
pending.backward()
kept = [view, torch.as_tensor(array), other[0].weight, tied.weight, named, x.grad]
assert all(map(torch.equal, kept, [copies[0][3], *copies[1:6]]))
step(other, optimizer)
assert not torch.equal(other[0].weight, copies[2])

result = elbowroom.destroy(other[0])
assert result.freed_bytes == 0 and "part of a live Sequential" in str(result) and other(x).shape == (512, 512)
inner = layer()
compiled = torch.compile(inner, backend="eager")
compiled(x)
assert elbowroom.destroy(inner).freed_bytes == MiB
parallel = nn.DataParallel(layer())
assert elbowroom.destroy(parallel.module).freed_bytes == MiB
averaged = torch.optim.swa_utils.AveragedModel(layer())
result = elbowroom.destroy(averaged.module)
assert result.freed_bytes == 0 and "part of a live AveragedModel" in str(result) and averaged(x).shape == (512, 512)
"""
    shell.run(MODELS + source)
