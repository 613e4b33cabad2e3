"""Callbacks, `purge` and `destroy` with real fastai, Lightning and Transformers. Importing each is slow."""

from conftest import needs

COMMON = """
import warnings
def live():
    return figures()["live_bytes"]
def net():
    return nn.Sequential(nn.Linear(512, 512, bias=False), nn.ReLU(), nn.Linear(512, 512, bias=False))
rows = torch.utils.data.TensorDataset(torch.randn(2048, 512), torch.randn(2048, 512))
trouble, kept = [None], []
def make_trouble(output):
    if trouble[0] == "leak":
        kept.append(output.detach().clone())
    elif trouble[0]:
        hoard = block(50)
        raise trouble[0]("trouble")
# Libraries' workspaces are made once, and stay.
net().to(device)(torch.ones(8, 512, device=device)).sum().backward()
elbowroom.measure(lambda: None)()
"""


def test_fastai(shell, device):
    needs("fastai")
    source = """
from fastai.basics import Adam, Callback, DataLoaders, Learner, MSELossFlat
from fastai.callback.all import CSVLogger
from elbowroom.fastai import MemoryCallback
class Trouble(Callback):
    def after_loss(self):
        make_trouble(self.pred)
def learner(model=None):
    data = DataLoaders.from_dsets(rows, rows, bs=512, device=device, num_workers=0, shuffle=False)
    return Learner(data, model or net().to(device), MSELossFlat(), cbs=[MemoryCallback(), Trouble(), CSVLogger()])
start = live()
learn = learner()
with warnings.catch_warnings():
    warnings.simplefilter("error", RuntimeWarning)
    learn.fit_one_cycle(3)
log = learn.csv_logger.read_log()
assert list(log) == ["epoch", "train_loss", "valid_loss", "peak_memory_mib", "time"] and len(log) == 3
assert 10 < log.peak_memory_mib[2] - start / MiB < 20 and len(learn.validate()) == 1

assert ("learn.opt.state", "optimizer state") in [(row.path, row.kind) for row in elbowroom.holders()]
settled = live()
for trouble[0] in (torch.OutOfMemoryError, KeyboardInterrupt):
    with pytest.raises(trouble[0]) as caught:
        learn.fit(1)
    assert learn.pred is None and live() <= settled and "_do_epoch" not in vars(learn)
trouble[0] = ValueError
with pytest.raises(ValueError) as caught:
    learn.fit(1)
assert learn.pred is not None and elbowroom.purge(learn).freed_bytes > 53 * MiB
trouble[0] = "leak"
with pytest.warns(RuntimeWarning, match=r"(?s)keeps growing.*kept\\[\\*\\]"):
    learn.fit(3)
trouble[0] = None
kept.clear()

def two_heads(between):
    torch.manual_seed(0)
    heads = nn.ModuleList(nn.Linear(4, 1, device=device) for _ in range(2))
    optimizer = Adam(heads.parameters(), 0.1)
    for number in range(4):
        optimizer.zero_grad()
        heads[number % 2](torch.randn(8, 4, device=device)).sum().backward()
        optimizer.step()
        between(heads, optimizer)
    return heads[0].weight.tolist()
def purge_and_search(heads, optimizer):
    elbowroom.purge(heads)
    def step(n):
        heads[0](torch.randn(n, 4, device=device)).sum().backward()
        optimizer.step()
    elbowroom.fit_batch(step, largest=1)
elbowroom.install(budget="1GiB")
assert two_heads(purge_and_search) == two_heads(lambda *_: None)

second, alias = learner(learn.model), [learn]
assert "left intact" in str(elbowroom.destroy(learn))
second.fit(1)
with pytest.raises(RuntimeError, match="this Learner was destroyed"):
    alias[0].fit(1)
assert elbowroom.destroy(second).held == [] and live() == start, elbowroom.holders()
"""
    shell.run(COMMON + source)


def test_lightning(shell, device):
    source = """
import lightning
from elbowroom.lightning import MemoryCallback
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()
    def training_step(self, batch):
        output = self.net(batch[0])
        make_trouble(output)
        return nn.functional.mse_loss(output, batch[1])
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
def fit(module):
    global trainer
    trainer = lightning.Trainer(
        accelerator=device, devices=1, max_epochs=3, callbacks=MemoryCallback(), enable_checkpointing=False,
        enable_progress_bar=False, logger=lightning.pytorch.loggers.CSVLogger("."),
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, 512))
start, named = live(), Module()
with warnings.catch_warnings():
    warnings.simplefilter("error", RuntimeWarning)
    fit(named)
assert 10 < trainer.callback_metrics["peak_memory_mib"] - start / MiB < 20
assert open(f"{trainer.log_dir}/metrics.csv").read().count("\\n") == 4
elbowroom.purge(trainer)
assert named.net[0].weight.grad is None and "left intact" in str(elbowroom.destroy(trainer))

trouble[0] = torch.OutOfMemoryError
with pytest.raises(torch.OutOfMemoryError) as caught:
    fit(named)
assert live() < start + 8 * MiB
del named, caught
trouble[0] = "leak"
with pytest.warns(RuntimeWarning, match=r"(?s)keeps growing.*kept\\[\\*\\]"):
    fit(Module())
kept.clear()
result = elbowroom.destroy(trainer)
# Lightning itself frees cuBLAS's workspaces.
assert result.held == [] and live() <= start, elbowroom.holders()
"""
    shell.run(COMMON + source)


def test_transformers(shell, device):
    source = """
import transformers
from elbowroom.transformers import MemoryCallback
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()
    def forward(self, x, labels):
        output = self.net(x)
        make_trouble(output)
        return {"loss": nn.functional.mse_loss(output, labels)}
settings = transformers.TrainingArguments(
    ".", per_device_train_batch_size=512, num_train_epochs=3, logging_strategy="epoch", save_strategy="no",
    report_to=[], disable_tqdm=True, dataloader_pin_memory=False,
)
examples = [{"x": x, "labels": y} for x, y in rows]
start = live()
trainer = transformers.Trainer(Model(), settings, train_dataset=examples, callbacks=[MemoryCallback()])
with warnings.catch_warnings():
    warnings.simplefilter("error", RuntimeWarning)
    trainer.train()
logs = trainer.state.log_history
peaks = [entry["peak_memory_mib"] - start / MiB for entry in logs if "peak_memory_mib" in entry]
assert len(peaks) == sum("loss" in entry for entry in logs) == 3 and 10 < peaks[2] < 20, logs
assert "training_step" not in vars(trainer) and elbowroom.purge(trainer, keep_optimizer=False).freed_bytes >= 4 * MiB

trouble[0] = torch.OutOfMemoryError
with pytest.raises(torch.OutOfMemoryError) as caught:
    trainer.train()
assert live() < start + 8 * MiB
trouble[0] = "leak"
with pytest.warns(RuntimeWarning, match=r"(?s)keeps growing.*kept\\[\\*\\]"):
    trainer.train()
kept.clear()
result = elbowroom.destroy(trainer)
assert result.held == [] and live() == start, elbowroom.holders()
"""
    shell.run(COMMON + source)
