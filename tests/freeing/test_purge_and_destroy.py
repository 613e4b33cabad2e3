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


def test_purge_changes_no_training_however_the_loop_clears_gradients(shell, device):
    source = """
import copy, itertools
def zero_by_hand(model, _):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.zero_()
def drop_by_hand(model, _):
    for parameter in model.parameters():
        parameter.grad = None
def zero_data(_, optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        if parameter.grad is not None:
            parameter.grad.data.zero_()
def drop_if_present(model, _):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad = None
def delete(model, _):
    for parameter in model.parameters():
        del parameter.grad
clears = [drop_by_hand, zero_by_hand, zero_data, drop_if_present, delete]
for to_none in (True, False):
    clears.append(lambda model, _, to_none=to_none: model.zero_grad(to_none))
    clears.append(lambda _, optimizer, to_none=to_none: optimizer.zero_grad(set_to_none=to_none))
def train(clear, clears_first, clips, purges_at, then=lambda model: None, part=slice(None)):
    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(4, 1, device=device) for _ in range(2))
    optimizer = torch.optim.Adam(heads.parameters(), 0.1)
    for number in range(4):
        clear(heads, optimizer) if clears_first else None
        heads[number % 2](torch.randn(8, 4, device=device)).square().mean().backward()
        nn.utils.clip_grad_norm_(heads.parameters(), 0.1) if clips else None
        optimizer.step()
        clear(heads, optimizer) if not clears_first else None
        if number in purges_at:
            elbowroom.purge(heads[part])
            assert all(parameter.grad is None for parameter in heads[part].parameters())
            then(heads)
    return [parameter.tolist() for parameter in heads.parameters()]
elbowroom.install(budget="200MiB")
plain = torch.optim.Optimizer.zero_grad
for loop in itertools.product(clears, (True, False), (True, False)):
    assert train(*loop, [0, 1]) == train(*loop, []), loop
for clear in clears:
    assert train(clear, False, False, [0, 1], part=0) == train(clear, False, False, []), clear
def look(heads):
    elbowroom.summary(heads[0], torch.ones(2, 4, device=device))
    elbowroom.fit_batch(lambda n: (heads.zero_grad(), heads[0](torch.ones(n, 4, device=device))), largest=1)
    copy.deepcopy(heads)
assert train(clears[-1], True, False, [0], look) == train(clears[-1], True, False, [])
assert torch.optim.Optimizer.zero_grad is plain and not {"__setattr__", "grad"} & vars(nn.Parameter).keys()
"""
    shell.python(source)


def test_purge_keeps_flat_gradients_and_graphs_that_backward_has_yet_to_use(shell, device):
    source = """
class Ahead(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = layer(), layer()
    def forward(self, x):
        self.pending = {"loss": self.second(self.first(x).tanh().t()).sigmoid().sum()}
def gradients(purges):
    torch.manual_seed(0)
    model, flat = Ahead(), torch.ones(2, 512, 512, device=device).mul_(purges)
    model.first.weight.grad, model.second.weight.grad = flat
    model(torch.randn(512, 512, device=device))
    assert not purges or elbowroom.purge(model).freed_bytes == 3 * MiB
    model.pending["loss"].backward()
    return model, flat.clone()
model, flat = gradients(True)
assert flat.any() and flat.equal(gradients(False)[1])
elbowroom.purge(model)
assert model.pending["loss"].grad_fn is None

model(torch.randn(512, 512, device=device))
elbowroom.purge(model)
with torch.no_grad():
    model.second.weight.add_(1)
with pytest.raises(RuntimeError, match="modified by an inplace operation"):
    model.pending["loss"].backward()
"""
    shell.run(MODELS + source)


def test_purge_touches_only_its_own_optimizer_state(shell, device):
    source = """
import copy
kinds = "Adam AdamW NAdam RAdam ASGD Adadelta Adafactor Adagrad Adamax RMSprop Rprop".split()
options = {"Adam": {"amsgrad": True}, "RMSprop": {"momentum": 0.9, "centered": True}}
for name in kinds:
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    optimizer = getattr(torch.optim, name)(model.parameters(), **options.get(name, {}))
    model(torch.ones(2, 4, device=device)).sum().backward()
    optimizer.step()
    # A warm start has whole state at step 0.
    for entry in optimizer.state.values():
        entry["step"].zero_()
    before = copy.deepcopy(optimizer.state_dict()["state"])
    elbowroom.purge(model)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)
    if name != "Adagrad":
        own, other = optimizer.state[model[0].weight], optimizer.state[model[1].weight]
        own.popitem(), other.popitem(), before[2].popitem()
        elbowroom.purge(model[0])
        assert not own and other, name
    elbowroom.purge(model[0], keep_optimizer=False)
    after = optimizer.state_dict()["state"]
    torch.testing.assert_close([after[2], after[3]], [before[2], before[3]], rtol=0, atol=0)
    assert 1 not in after or not after[1]["sum"].any()
"""
    shell.run(source)


def test_destroy_spares_a_wrapped_part_of_a_live_model(shell):
    shell.python("""
    inner = nn.Linear(4, 4)
    model = nn.Sequential(nn.DataParallel(inner))
    assert "part of a live Sequential" in str(elbowroom.destroy(inner)) and model(torch.ones(4)).shape == (4,)
    """)


@pytest.mark.gpu
def test_purge_keeps_what_a_cuda_graph_writes_to(shell):
    source = """
model, x, graph = layer(), torch.ones(8, 512, device=device), torch.cuda.CUDAGraph()
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
stream = torch.cuda.Stream()
stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    step(model, optimizer)
torch.cuda.synchronize()
optimizer.zero_grad()
with torch.cuda.graph(graph):
    model(x).sum().backward()
assert "CUDA graph" in elbowroom.purge(model).notes[0]
graph.replay()
assert holds(model.weight.grad, 8)
with pytest.raises(RuntimeError, match="Delete the graph first"):
    elbowroom.purge(model, keep_optimizer=False)
"""
    shell.run(MODELS + source)
