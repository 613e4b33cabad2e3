"""Each test makes the change that a message names, and sees the symptom go."""

import re
import textwrap

import pytest
from conftest import needs

PRELUDE = """
import re, traceback
import torch.nn.functional as F
def mlp(layers, width=1024, dtype=None):
    pairs = ((nn.Linear(width, width, dtype=dtype), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*(layer for pair in pairs for layer in pair)).to(device)
def leave(mib):
    # The libraries' workspaces come on top.
    mlp(1, 8)(torch.ones(8, 8, device=device)).sum().backward()
    gc.collect()
    elbowroom.install(budget=int(mib * MiB) + figures()["live_bytes"])
def message(program, *arguments, **options):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        program(*arguments, **options)
    text = str(caught.value)
    traceback.clear_frames(caught.tb)
    del caught
    gc.collect()
    print(text, file=sys.stderr)
    return text
def first_remedy(text):
    return text.rpartition("Try: ")[2].split("; ")[0]
def found(pattern, text):
    return re.search(pattern, text).group(1)
def check_estimate(text, program, *arguments, **options):
    base = figures()["live_bytes"]
    with elbowroom.measure() as used:
        program(*arguments, **options)
    said, needed = float(found(r"needs about ([\\d.]+) MiB", text)) * MiB, base + used.peak_bytes
    assert 0.8 * needed < said < 1.35 * needed, (said / MiB, needed / MiB)
def gpt(vocabulary, width=64, layers=2):
    from transformers import GPT2Config, GPT2LMHeadModel
    config = GPT2Config(vocab_size=vocabulary, n_embd=width, n_layer=layers, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).to(device)
"""


def run(shell, source, spill="off"):
    return shell.run(PRELUDE + textwrap.dedent(source), f"--spill={spill}")


def test_no_grad_on_the_thread_that_evaluates(shell, device):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    pool = ThreadPoolExecutor(1)
    pool.submit(leave, 64).result()
    torch.set_grad_enabled(False)
    model = mlp(24, 64).eval()
    def predict():
        return model(torch.ones(16384, 64, device=device)).sum().item()
    text = message(lambda: pool.submit(predict).result())
    assert re.match(r"torch.no_grad.* in predict\\(\\).*thread", first_remedy(text)) and "batch" not in text
    pool.submit(torch.no_grad()(predict)).result()
    """
    run(shell, source)


def test_no_grad_in_a_validation_loop_but_not_for_training_in_eval_mode(shell, device):
    source = """
    leave(64)
    model = mlp(24, 64).eval()
    optimizer = torch.optim.SGD(model.parameters())
    def epoch(rows, validation_rows, guard=torch.enable_grad):
        for _ in range(2):
            model(torch.ones(rows, 64, device=device)).sum().backward()
            optimizer.step()
        for _ in range(2):
            with guard():
                model(torch.ones(validation_rows, 64, device=device)).sum().item()
    assert "no_grad" not in message(epoch, 16384, 8)
    assert first_remedy(message(epoch, 8, 16384)).startswith("torch.no_grad() around the model's call in epoch()")
    epoch(8, 16384, torch.no_grad)
    assert "no_grad" not in message(epoch, 16384, 8)
    """
    run(shell, source)


@pytest.mark.parametrize("rows", [2048, 3072, 8192])
def test_the_batch_that_is_named_fits_wherever_the_step_failed(shell, device, rows):
    source = f"""
    leave(150)
    model = mlp(8)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9, foreach=False)
    def train(rows):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.ones(rows, 1024, device=device)).square().mean().backward()
            optimizer.step()
    text = message(train, {rows} * 2)
    check_estimate(text, train, int(found(r"^a batch of (\\d+)", first_remedy(text))))
    """
    run(shell, source)


def test_frozen_weights_with_little_state_need_a_smaller_batch(shell, device):
    source = """
    leave(130)
    model = mlp(20).requires_grad_(False)
    model.insert(0, nn.Sequential(nn.Linear(1024, 8), nn.Linear(8, 1024)).to(device))
    optimizer = torch.optim.AdamW(model[0].parameters())
    def train(batch):
        model(torch.ones(batch, 192, 1024, device=device)).sum().backward()
        optimizer.step()
    train(1)
    text = message(train, 4)
    assert first_remedy(text).startswith("a batch of 2, which needs about") and "less state" not in text
    check_estimate(text, train, 2)
    """
    run(shell, source)


def test_a_batch_of_one_gets_a_smaller_volume_and_no_checkpointing_twice(shell, device):
    source = """
    from torch.utils.checkpoint import checkpoint_sequential
    leave(64)
    blocks = [(nn.Conv3d(channels, 8, 3, padding=1), nn.InstanceNorm3d(8), nn.LeakyReLU()) for channels in (1, 8, 8, 8)]
    net = nn.Sequential(*(layer for each in blocks for layer in each)).to(device)
    def train(side, call=net):
        call(torch.randn(1, 1, side, side, side, device=device)).sum().backward()
    text = message(train, 64)
    assert "batch" not in text and "checkpointing" in text
    train(int(found(r"^volumes of (\\d+)×", first_remedy(text))))
    text = message(train, 96, lambda volume: checkpoint_sequential(net, 4, volume, use_reentrant=False))
    assert "batch" not in text and "checkpointing" not in text
    """
    run(shell, source)


def test_an_optimizers_temporaries(shell, device):
    source = """
    leave(148)
    def train(**options):
        model = mlp(8)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        model(torch.ones(4, 1024, device=device)).sum().backward()
        optimizer.step()
    text = message(train, foreach=True)
    assert "temporaries of the optimizer's step" in text and "activations" not in text
    assert first_remedy(text) == "fused=True or foreach=False in AdamW(...)"
    train(fused=True), train(foreach=False)
    """
    run(shell, source)


def test_state_that_cannot_fit_is_not_blamed_on_temporaries_or_the_batch(shell, device):
    source = """
    leave(100)
    def train(kind, rows):
        model = mlp(8)
        optimizer = kind(model.parameters(), foreach=False)
        model(torch.ones(rows, 1024, device=device)).sum().backward()
        optimizer.step()
    for rows in (4, 8000):
        text = message(train, torch.optim.Adam, rows)
        assert "The weights need 32.0 MiB, their gradients 32.0 MiB and the optimizer's state 64.1 MiB" in text
        assert first_remedy(text).startswith("an optimizer with less state, such as Adafactor or SGD")
    train(torch.optim.Adafactor, 4), train(torch.optim.SGD, 4)
    """
    run(shell, source)


def test_a_checkpoint_that_is_read_whole(shell, device):
    source = """
    leave(60)
    model = mlp(10)
    torch.save(model.state_dict(), "model.pt")
    text = message(lambda: model.load_state_dict(torch.load("model.pt")))
    assert "the checkpoint being loaded" in text and not re.search(r"memo\\b|\\bdel ", text)
    assert first_remedy(text).startswith("elbowroom.load(model, path)")
    elbowroom.load(model, "model.pt")
    if device == "cuda":
        assert 'map_location="cpu"' in text
        model.load_state_dict(torch.load("model.pt", map_location="cpu"))
    """
    run(shell, source)


BUILDERS = {
    "generator": "nn.Sequential(*(layer() for _ in range(24)))",
    "map": "Net(lambda: nn.ModuleList(list(map(lambda _: layer(), range(24)))))",
    "loop": "Net(lambda: nn.ModuleList([layer() for _ in range(24)]))",
}


@pytest.mark.parametrize("builder", BUILDERS)
def test_a_model_that_is_being_built(shell, device, builder):
    source = f"""
    leave(64)
    class Net(nn.Module):
        def __init__(self, make):
            super().__init__()
            self.first, self.layers = nn.Linear(8, 8), make()
    def build(dtype=None):
        layer = lambda: nn.Linear(1024, 1024, device=device, dtype=dtype)
        return {BUILDERS[builder]}
    text = message(build)
    assert "the model being built" in text and "The weights need at least" in text
    assert not re.search(r"\\bold|<|\\bdel ", text) and "bfloat16 weights" in text and "--spill auto" in text
    build(torch.bfloat16)
    """
    run(shell, source)


def test_models_that_are_used_in_turn_are_not_old(shell, device):
    source = """
    leave(64)
    def later(dtype):
        encoder = mlp(10, dtype=dtype)
        denoiser = mlp(8, dtype=dtype)
        return encoder, denoiser
    def in_a_list():
        models = [mlp(7), mlp(7)]
        with torch.no_grad():
            for model in models:
                model(torch.ones(1500, 1024, device=device))
    text = message(later, torch.float32)
    assert re.search(r"The weights need (at least )?\\d", text) and not re.search(r"\\bold|\\bdel ", text)
    assert not re.search(r"\\bold|\\bdel |emptying", message(in_a_list))
    later(torch.bfloat16)
    """
    run(shell, source)


def test_everything_that_must_be_deleted_is_named(shell, device):
    source = """
    leave(64)
    old = alias = mlp(10)
    optimizer = torch.optim.SGD(old.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model = mlp(1)
    def train():
        model(torch.ones(2000, 1024, device=device)).sum().backward()
    remedy = first_remedy(message(train))
    assert set(remedy.removeprefix("del ").split(", ")) == {"old", "alias", "optimizer", "scheduler"}
    exec(remedy)
    gc.collect()
    train()
    """
    run(shell, source)


def test_the_logits_are_named_with_their_shape(shell, device):
    needs("transformers")
    source = """
    model = gpt(8192)
    leave(100)
    def train(batch):
        tokens = torch.zeros(batch, 128, dtype=torch.long, device=device)
        model(tokens, labels=tokens).loss.backward()
        model.zero_grad()
    for batch in (12, 32):
        text = message(train, batch)
        assert f"Most of it is the logits, of shape {batch}×128×8192" in text
        check_estimate(text, train, int(found(r"^a batch of (\\d+)", first_remedy(text))))
    """
    run(shell, source)


LOOKALIKES = {
    "attention over as many positions": ((16, 256), "(heads @ heads.mT).softmax(-1) @ heads"),
    "a transposed batch of as many tokens": ((4, 64), "(hidden.flatten(0, 1).T.sin().cos().T + 1).tanh()"),
}


@pytest.mark.parametrize("case", LOOKALIKES)
def test_other_tensors_as_wide_as_the_vocabulary_are_not_logits(shell, device, case):
    batch, mixing = LOOKALIKES[case]
    source = f"""
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(256, 128), nn.Linear(128, 256)
        def forward(self, tokens):
            hidden = self.embedding(tokens)
            for _ in range(200):
                heads = hidden.view(len(tokens), 2, -1, 64)
                hidden = ({mixing}).reshape(hidden.shape)
            return self.head(hidden)
    model = Model().to(device)
    leave(40)
    text = message(lambda: model(torch.zeros({batch}, dtype=torch.long, device=device)).sum().backward())
    assert "activations of this step" in text and "logits" not in text, text
    """
    run(shell, source)


def test_the_first_layer_of_an_evaluated_model_is_enough_to_tell(shell, device):
    source = """
    leave(64)
    model = nn.Sequential(nn.Linear(8, 1024), mlp(3)).to(device).eval()
    assert first_remedy(message(model, torch.ones(16000, 8, device=device))).startswith("torch.no_grad()")
    """
    run(shell, source)


def test_a_librarys_own_variables_count_as_its_work(shell, device):
    needs("transformers")
    source = """
    import copy
    model = gpt(100, 256, 4)
    leave(24)
    def generate(count):
        prompt = torch.ones(count, 16, dtype=torch.long, device=device)
        model.eval().generate(prompt, max_new_tokens=100, min_new_tokens=100, pad_token_id=0)
    text = message(generate, 32)
    assert "key-value cache" in text and first_remedy(text).startswith("fewer than 32 sequences")
    generate(8)
    text = message(lambda: [copy.deepcopy(model) for _ in range(3)])
    assert "the model being built" in text and "deepcopy" not in text
    def train(length):
        tokens = torch.ones(1, length, dtype=torch.long, device=device)
        model.train()(tokens, labels=tokens).loss.backward()
    model.gradient_checkpointing_enable()
    text = message(train, 1024)
    assert not re.search("batch|checkpointing|unpack_hook|growing", text)
    model.zero_grad()
    train(int(found(r"^inputs of length (\\d+)", first_remedy(text))))
    """
    run(shell, source)


def test_lightnings_predictions(shell, device):
    needs("lightning")
    source = """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 1024)
        def forward(self, batch):
            return self.layer(batch)
    leave(32)
    options = {"logger": False, "enable_progress_bar": False, "accelerator": device, "devices": 1}
    trainer, batches = lightning.Trainer(**options), [torch.ones(256, 8)] * 64
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    # On a GPU it gathers them on the CPU.
    if device == "cpu":
        assert first_remedy(message(trainer.predict, Model(), loader)).startswith("return_predictions=False")
    trainer.predict(Model(), loader, return_predictions=False)
    """
    run(shell, source)


TRAINER = """
    from transformers import Trainer, TrainingArguments
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(100, (48, 64))]
    def trainer(model, reduce=None, **options):
        options |= {"report_to": [], "disable_tqdm": True, "use_cpu": device == "cpu", "save_strategy": "no"}
        arguments = TrainingArguments("out", max_steps=2, **options)
        metrics = {"compute_metrics": lambda _: {}, "preprocess_logits_for_metrics": reduce}
        return Trainer(model, arguments, train_dataset=rows, **metrics)
"""


def test_the_trainers_evaluation_gathers_logits(shell, device):
    needs("transformers", "accelerate")
    source = """
    model = gpt(8192, 16, 1)
    leave(100)
    def evaluate(**options):
        trainer(model, per_device_eval_batch_size=1, **options).evaluate(rows)
    text = message(evaluate)
    assert "predictions gathered so far" in text and "nested_concat" not in text
    evaluate(reduce=eval(found(r"preprocess_logits_for_metrics=(.*?) in the Trainer", text)))
    if device == "cuda":
        evaluate(eval_accumulation_steps=int(found(r"^eval_accumulation_steps=(\\d)", first_remedy(text))))
    """
    run(shell, TRAINER + source)


def test_the_trainers_own_settings_are_named(shell, device):
    needs("transformers", "accelerate")
    source = """
    model = gpt(100, 64, 6)
    leave(100)
    def train(batch, **options):
        trainer(model, per_device_train_batch_size=batch, **options).train()
    text = message(train, 48)
    train(int(found(r"^per_device_train_batch_size=(\\d+)", first_remedy(text))))
    assert "gradient_checkpointing=True in TrainingArguments" in text
    train(48, gradient_checkpointing=True)
    """
    run(shell, TRAINER + source)


def test_finished_learners_are_purged_and_still_work(shell, device):
    needs("fastai")
    source = """
    from fastai.data.core import DataLoaders
    from fastai.learner import Learner
    leave(100)
    data = torch.utils.data.TensorDataset(torch.ones(8, 1024), torch.ones(8, 1024))
    learners = []
    def fit():
        loaders = DataLoaders.from_dsets(data, data, bs=8, num_workers=0, device=device)
        learn = Learner(loaders, mlp(2), loss_func=F.mse_loss)
        learn.fit(1)
        learners.append(learn)
    def sweep():
        while True:
            fit()
    for remedy in message(sweep).rpartition("Try: ")[2].split("; ")[:2]:
        assert re.fullmatch(r"elbowroom.purge\\(learners\\[\\d\\], keep_optimizer=False\\)", remedy)
        exec(remedy)
    fit()
    assert elbowroom.why(learners[0]).paths == ["learners[0]"]
    learners[0].fit(1)
    """
    run(shell, source)


def test_a_repeated_warning_gives_the_batch_from_the_whole_step(shell, device):
    source = """
    leave(100)
    model = mlp(8)
    def train(rows):
        model(torch.ones(rows, 1024, device=device)).sum().backward()
        model.zero_grad()
    train(int(os.environ.get("ROWS", 8192)))
    """
    last = run(shell, source, "auto").stderr.rpartition("warning")[2]
    assert "the latest step needs" in last, last
    shell.environment["ROWS"] = re.search(r"Try: a batch of (\d+)", last)[1]
    assert "warning" not in run(shell, source, "auto").stderr


def test_a_program_that_calls_install_is_given_its_argument(shell):
    errors = shell.python('elbowroom.install("8MiB")\nkept = block(12)').stderr
    assert 'use elbowroom.install(spill="off")' in errors and "--spill" not in errors


def test_a_tensor_that_later_code_reads_is_put_aside_and_not_deleted(shell, device):
    source = """
    leave(64)
    def work():
        return torch.ones(8 * MiB, device=device).sum().item()
    def forgets():
        table = torch.ones(12 * MiB, device=device)
        return work()
    def reads_later(is_put_aside):
        table = torch.ones(12 * MiB, device=device)
        if is_put_aside:
            torch.save(table, "table.pt")
            table = None
        total = work()
        return total + (torch.load("table.pt") if is_put_aside else table)[0].item()
    assert first_remedy(message(forgets)) == "del table"
    text = message(reads_later, False)
    assert first_remedy(text).startswith("keeping table ") and "del table" not in text
    assert reads_later(True) == 8 * MiB + 1
    """
    run(shell, source)
