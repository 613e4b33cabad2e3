"""`load`, `save` and `export`."""

import sys

from checkpoint_helpers import run


def test_importing_needs_no_torch(shell):
    shell.call(sys.executable, "-c", "import sys, elbowroom; elbowroom.load; assert 'torch' not in sys.modules")


def test_every_layout_fills_the_existing_tensors(shell, device):
    code = """
    source, optimizer = trained()
    state = source.state_dict()
    prefixed = lambda prefix: {prefix + name: value for name, value in state.items()}
    layouts = [
        state,
        prefixed("module."),
        prefixed("_orig_mod.module."),
        {name.replace(".", "._orig_mod."): value for name, value in state.items()},
        {"ema": network().state_dict(), "model": state, "optimizer": optimizer.state_dict(), "epoch": 3},
        {"model_state_dict": prefixed("module."), "loss": torch.tensor(1.0)},
        {"run": {"anything": state}},
        (state, optimizer.state_dict()),
        {"pytorch-lightning_version": "2", "state_dict": prefixed("net.")},
        {name: value.t().contiguous().t().double() if value.ndim == 2 else value for name, value in state.items()},
    ]
    path = Path("my modèle 模型.pt")
    for layout in layouts:
        for zipped in (True, False):
            torch.save(layout, path, _use_new_zipfile_serialization=zipped)
            target, _ = trained()
            addresses = [parameter.data_ptr() for parameter in target.parameters()]
            result = elbowroom.load(target, path if zipped else str(path))
            assert values(target) == values(source) and not is_mapped(path.name)
            assert addresses == [parameter.data_ptr() for parameter in target.parameters()]
            assert result.freed_bytes == 74 * 4 and all(parameter.grad is None for parameter in target.parameters())

    torch.save(state, path)
    with zipfile.ZipFile(path) as plain, zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    wrapped = network()
    wrapped[1] = torch.compile(wrapped[1], backend="eager")
    wrapped = nn.DataParallel(wrapped)
    result = elbowroom.load(wrapped, "packed.pt")
    assert values(wrapped) == values(source)
    sizes = {"model_bytes": 90 * 4 + 8, "optimizer_bytes": 0, "freed_bytes": 0}
    assert result.to_dict() == {"path": "packed.pt", **sizes, "ignored": []}
    assert "packed.pt" in repr(result) and "packed.pt" in result._repr_html_()
    elbowroom.export(wrapped, path)
    assert list(torch.load(path)) == list(state)

    def nested():
        outer = nn.Linear(2, 2, device=device)
        outer.module = nn.Linear(2, 2, device=device)
        return outer
    source, target = nested(), nested()
    elbowroom.save(nn.DataParallel(source), path)
    elbowroom.load(target, path)
    assert values(target) == values(source) and not elbowroom._native.is_installed()
    """
    assert run(shell, code).stdout == ""


def test_safetensors_shards_and_ties(shell, device):
    code = """
    def tied():
        model = nn.Sequential(nn.Embedding(9, 4), nn.Conv2d(2, 3, 2), nn.Linear(4, 9)).to(device)
        model[2].weight = model[0].weight
        model[1].to(memory_format=torch.channels_last)
        model.register_buffer("mask", torch.rand(3, device=device) > 0.5)
        model.register_buffer("strided", torch.randn(4, 6, device=device).bfloat16()[1:, ::2])
        model.register_buffer("nothing", torch.empty(0, 2, device=device))
        return model
    source = tied()
    assert elbowroom.save(source, "one.safetensors").written_bytes == os.path.getsize("one.safetensors")
    stored = load_file("one.safetensors")
    expected = {name: value.tolist() for name, value in source.state_dict().items() if name != "2.weight"}
    assert {name: value.tolist() for name, value in stored.items()} == expected

    os.mkdir("shards")
    shard_of = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(stored)}
    for shard in set(shard_of.values()):
        save_file({name: stored[name].clone() for name in stored if shard_of[name] == shard}, f"shards/{shard}")
    index = Path("shards/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": shard_of}))
    for path in ("one.safetensors", "shards", index):
        target = tied()
        elbowroom.load(target, path)
        assert values(target) == values(source) and target[2].weight is target[0].weight

    last = Path("shards/part-1.safetensors")
    last.write_bytes(last.read_bytes()[:-1])
    refused(tied(), "shards", "part-1.safetensors is truncated")
    save_file({"other": torch.ones(1)}, last)
    refused(tied(), "shards", "part-1.safetensors lacks")
    last.unlink()
    refused(tied(), "shards", "missing: part-1.safetensors", error=FileNotFoundError)
    index.write_text(json.dumps({"weight_map": dict.fromkeys(stored, "../one.safetensors")}))
    refused(tied(), "shards", "outside its directory")
    """
    run(shell, code)


def test_a_bad_file_changes_nothing(shell):
    code = """
    model, optimizer = trained()
    state = network().state_dict()
    files = {
        "Missing from the file: 2.bias": {name: value for name, value in state.items() if name != "2.bias"},
        "Not in the model: 3.weight": {**state, "3.weight": torch.ones(1)},
        r"2.bias has shape \\[3\\] in the file and \\[2\\]": {**state, "2.bias": torch.ones(3)},
        "2.bias is not a tensor": {**state, "2.bias": 1.0},
        "2.bias is torch.complex64": {**state, "2.bias": torch.ones(2) * 1j},
        "2.bias is torch.sparse_coo": {**state, "2.bias": torch.ones(2).to_sparse()},
        "meta device": {**state, "2.bias": torch.ones(2, device="meta")},
        "several states": {"student": state, "teacher": network().state_dict()},
        "no model weights": {"epoch": 1},
        "whole pickled torch.nn.modules.container.Sequential": network(),
    }
    path = Path("bad.pt")
    for message, contents in files.items():
        torch.save(contents, path)
        refused(model, path, message)
    for zipped in (False, True):
        torch.save(state, path, _use_new_zipfile_serialization=zipped)
        whole = path.read_bytes()
        for length in (30, len(whole) // 2, len(whole) - 1):
            path.write_bytes(whole[:length])
            refused(model, path, "truncated or corrupt")
    path.write_bytes(whole)
    with zipfile.ZipFile(path) as good, zipfile.ZipFile("short.pt", "w") as short:
        for name in good.namelist():
            short.writestr(name, good.read(name)[: -4 if name.endswith("data/7") else None])
    refused(model, "short.pt", "storage 7 is missing or short")
    texts = {"is empty": b"", "neither": b"<html>", "git lfs pull": b"version https://git-lfs", "weight_map": b"{}"}
    for message, text in {**texts, "plain pickle": pickle.dumps([1], 2), "protocol 4": pickle.dumps([1], 4)}.items():
        path.write_bytes(text)
        refused(model, path, message)
    refused(model, "absent.pt", "no checkpoint at .*absent.pt", error=FileNotFoundError)
    refused(model, None, "a path, not a NoneType", error=TypeError)
    refused("bad.pt", model, "cannot load into a str", model, TypeError)
    path.write_bytes(whole)
    with pytest.raises(ValueError, match="to_empty"):
        elbowroom.load(network().to("meta"), path)
    """
    run(shell, code)


def test_nothing_in_a_file_runs(shell):
    shell.write("open('imported', 'w').close()\nclass Settings: pass", "settings.py")
    code = """
    import argparse, enum, functools
    import numpy, settings
    class Call:
        def __init__(self, *call):
            self.call = call
        def __reduce__(self):
            return self.call
    source = network()
    for zipped in (True, False):
        for call in (Call(os.mkdir, ("ran",)), Call(exec, ("open('ran', 'w')",))):
            torch.save({"model": source.state_dict(), "x": call}, "a.pt", _use_new_zipfile_serialization=zipped)
            refused(network(), "a.pt", "asks to run .* Nothing was executed")

    Mode = enum.Enum("Mode", "FAST")
    junk = [settings.Settings(), argparse.Namespace(a=1), Path("x"), Mode.FAST, numpy.ones(2)]
    junk += [functools.partial(max, 1)]
    junk += [collections.defaultdict(list, a=[1]), collections.deque([1]), {1}, Call(Path.touch, (Path("ran"),))]
    torch.save({"state_dict": source.state_dict(), "hyper_parameters": junk}, "a.pt")
    del sys.modules["settings"]
    os.remove("imported")
    target, allowed = network(), set(torch.serialization.get_safe_globals())
    assert "settings.Settings" in elbowroom.load(target, "a.pt").ignored and values(target) == values(source)
    assert not os.path.exists("ran") and not os.path.exists("imported")
    assert set(torch.serialization.get_safe_globals()) == allowed
    """
    run(shell, code)


def test_modules_that_load_in_their_own_way(shell, device):
    code = """
    class Note:
        pass
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.randn(3, device=device))
            self.register_buffer("seen", torch.zeros(0))
            self.extra = None
            self.register_load_state_dict_pre_hook(Custom.upgrade)
        def upgrade(self, state, prefix, *_):
            if prefix + "gamma" in state:
                state[prefix + "scale"] = state.pop(prefix + "gamma")
            self.seen = state[prefix + "seen"]
        def get_extra_state(self):
            return self.extra
        def set_extra_state(self, extra):
            self.extra = extra
    old = {"module.0.gamma": torch.ones(3), "module.0.seen": torch.arange(2.0)}
    old["module.0._extra_state"] = {"counts": torch.arange(3)}
    model = nn.Sequential(Custom())
    changes = {"not fit": {"module.0.gamma": torch.ones(4)}, "Note": {"module.0._extra_state": Note()}}
    for message, change in changes.items():
        torch.save(old | change, "old.pt")
        with pytest.raises(ValueError, match=message):
            elbowroom.load(model, "old.pt")
        assert model[0].extra is None and model[0].seen.numel() == 0
    with torch.serialization.safe_globals([Note]):
        elbowroom.load(model, "old.pt")
    assert type(model[0].extra) is Note
    torch.save(old, "old.pt")
    elbowroom.load(model, "old.pt")
    assert not is_mapped("old.pt")
    loaded = (model[0].scale, model[0].seen, model[0].extra["counts"])
    assert [tensor.tolist() for tensor in loaded] == [[1] * 3, [0, 1], [0, 1, 2]]

    source, _ = trained()
    torch.save({name: value for name, value in source.state_dict().items() if "tracked" not in name}, "old.pt")
    lazy = nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, 3)).to(device)
    with pytest.raises(ValueError, match="2.weight has shape"):
        elbowroom.load(lazy, "old.pt")
    assert lazy[0].has_uninitialized_params()
    lazy[2] = nn.Linear(8, 2, device=device)
    elbowroom.load(lazy, "old.pt")
    assert torch.equal(lazy[0].weight, source[0].weight) and torch.equal(lazy[1].running_var, source[1].running_var)

    state = source.state_dict()
    network().load_state_dict(state, assign=True)
    torch.save(state, "assigned.pt")
    weight = lazy[0].weight
    elbowroom.load(lazy, "assigned.pt")
    assert lazy[0].weight is weight
    """
    run(shell, code)


def test_training_resumes_exactly(shell, device):
    code = """
    import numpy
    source, source_optimizer = trained()
    source_optimizer.param_groups[0]["lr"] = numpy.float64(0.25)
    torch.save({"model": source.state_dict(), "optimizer": source_optimizer.state_dict()}, "run.pt")
    model, optimizer = trained()
    result = elbowroom.load(optimizer, "run.pt")
    assert (result.optimizer_bytes, result.freed_bytes) == (74 * 8 + 6 * 4, 74 * 12 + 6 * 4)
    elbowroom.load(model, "run.pt")
    assert not is_mapped("run.pt") and optimizer.param_groups[0]["lr"] == 0.25
    Path("run.pt").write_bytes(b"")
    step(source, source_optimizer)
    step(model, optimizer)
    assert values(model) == values(source)

    elbowroom.save(optimizer, "adam.pt")
    assert torch.load("adam.pt")["state"][0]["step"] == 2
    wider, wider_optimizer = trained(9)
    refused(wider_optimizer, "adam.pt", r"exp_avg of parameter 0 has shape \\[8, 4\\], not \\[9, 4\\]", wider)
    assert len(wider_optimizer.state) == 6
    refused(torch.optim.SGD(model.parameters()), "adam.pt", "another kind of optimizer", model)
    refused(torch.optim.Adam(model[0].parameters()), "adam.pt", r"groups of \\[6\\] parameters, not \\[2\\]", model)
    elbowroom.save(model, "weights.pt")
    refused(optimizer, "weights.pt", "no optimizer state", model)
    with pytest.raises(TypeError, match="Export the model"):
        elbowroom.export(optimizer, "adam.pt")
    """
    run(shell, code)


def test_peaks(shell, device):
    code = """
    def anonymous():
        return next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("RssAnon"))
    model = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(12))).to(device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    model(torch.ones(1024, device=device)).sum().backward()
    optimizer.step()
    for obj, path in [(model, "a.pt"), (model, "a.safetensors"), (optimizer, "sgd.pt")]:
        with elbowroom.measure() as saving:
            elbowroom.save(obj, path)
        assert saving.devices.get("cuda:0", saving.to_dict())["peak_bytes"] == 0
    torch.save(model.state_dict(), "legacy.pt", _use_new_zipfile_serialization=False)
    torch.save({name: value.half() for name, value in model.state_dict().items()}, "half.pt")
    elbowroom.load(model, "half.pt")

    seen = []
    model.register_load_state_dict_post_hook(lambda *_: seen.append(anonymous()))
    for path in ("a.pt", "a.safetensors", "legacy.pt", "half.pt"):
        before = anonymous()
        with elbowroom.measure() as loading:
            elbowroom.load(model, path)
        assert loading.peak_bytes <= 4 * MiB and seen.pop() - before <= 5 * MiB, path

    with elbowroom.measure() as loading:
        elbowroom.load(optimizer, "sgd.pt")
        elbowroom.load(optimizer, "sgd.pt")
    assert loading.peak_bytes <= max(loading.net_bytes, 0) + 4 * MiB
    """
    run(shell, code)


def test_a_failed_write_leaves_the_old_file(shell):
    code = """
    def interrupt_once(*_):
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        raise error
    os.mkdir("out")
    small, large = network(), network(4096)
    for path in ("out/a.pt", "out/a.safetensors"):
        elbowroom.save(small, path)
        old, listing = Path(path).read_bytes(), os.listdir("out")
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))
        for error in (OSError, KeyboardInterrupt, SystemExit):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN if error is OSError else interrupt_once)
            with pytest.raises(error):
                elbowroom.save(large, path)
            assert Path(path).read_bytes() == old and os.listdir("out") == listing
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    os.chmod("out/a.pt", 0o640)
    os.symlink("out/a.pt", "latest.pt")
    elbowroom.save(large, "latest.pt")
    assert os.path.islink("latest.pt") and os.stat("out/a.pt").st_mode & 0o777 == 0o640
    assert torch.equal(torch.load("out/a.pt")["0.weight"], large[0].weight)
    with pytest.raises(IsADirectoryError, match="path of a file"):
        elbowroom.save(small, "out")
    with pytest.raises(ValueError, match="no values to write"):
        elbowroom.save(nn.LazyLinear(2), "latest.pt")
    assert elbowroom.export(small, "new/deep/a.pt").written_bytes == os.path.getsize("new/deep/a.pt")
    """
    run(shell, code)


def test_fastai(shell):
    code = """
    from fastai.basics import Adam, DataLoaders, Datasets, Learner, MSELossFlat, OptimWrapper, TensorBase, load_learner
    from fastai.basics import L, partial, ranger
    import fastai.callback.schedule
    rows = TensorBase(torch.randn(16, 4))
    def learner(width=8, opt_func=Adam):
        columns = [[lambda at: rows[at]], [lambda at: rows[at, :2]]]
        data = Datasets(range(16), columns, splits=[range(12), range(12, 16)])
        halves = lambda model: [list(model[:2].parameters()), list(model[2].parameters())]
        loaders = data.dataloaders(bs=4, shuffle=False, num_workers=0)
        return Learner(loaders, network(width), MSELossFlat(), opt_func, splitter=halves, path="home")

    for opt_func in (partial(OptimWrapper, opt=torch.optim.AdamW), ranger, Adam):
        source, target = learner(opt_func=opt_func), learner(opt_func=opt_func)
        source.fit_one_cycle(1, slice(1e-3, 1e-2))
        source.save("theirs")
        assert elbowroom.load(target, "theirs").optimizer_bytes >= 74 * 8 and not is_mapped("theirs.pth")
        assert list(target.opt.hypers) == list(source.opt.hypers)
        source.fit(2, 0.01), target.fit(2, 0.01)
        assert values(target) == values(source)
    assert type(target.opt.hypers) is L

    assert elbowroom.save(source, "ours").path == "home/models/ours.pth"
    with pytest.raises(ValueError, match="delete its optimizer state"):
        elbowroom.export(source, "home/models/ours.pth")
    target = learner().load("ours")
    assert values(target) == values(source) and target.opt.state[target.model[0].weight]["step"] == 9
    plain = network()
    elbowroom.load(plain, "home/models/ours.pth")
    assert values(plain) == values(source)
    other = learner()
    other.splitter = lambda model: list(model.parameters())
    refused(other, "ours", "6 parameters in 2 groups, not 6 in 1")
    assert other.opt is None

    optimizer, data = source.opt, source.dls
    assert elbowroom.export(source, "export.pkl").path == "home/export.pkl"
    served = load_learner("home/export.pkl")
    assert values(served) == values(source) and served.opt is None and len(served.dls.train_ds) == 0
    source.unpicklable = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        elbowroom.export(source, "export.pkl")
    assert source.opt is optimizer and source.dls is data and sorted(os.listdir("home")) == ["export.pkl", "models"]
    source.fit(1)

    pairs = [(row, row[:2]) for row in rows]
    simple = Learner(DataLoaders.from_dsets(pairs, pairs, bs=4), network(), MSELossFlat())
    assert values(load_learner(elbowroom.export(simple, "simple.pkl").path)) == values(simple)
    """
    run(shell, code, "fastai")


def test_lightning(shell, device):
    code = """
    import argparse, lightning
    class Task(lightning.LightningModule):
        def __init__(self, rate=0.1, options=None):
            super().__init__()
            self.save_hyperparameters()
            self.net = network()
        def training_step(self, batch):
            return self.net(batch).square().sum()
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
    def fitted(task, epochs, callbacks=None, **options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=epochs, callbacks=callbacks, **quiet)
        trainer.fit(task, torch.utils.data.DataLoader(torch.randn(8, 4), 4), **options)
        return trainer
    moments = lambda trainer: [state["exp_avg"].tolist() for state in trainer.optimizers[0].state.values()]

    source, target = fitted(Task(options=argparse.Namespace(a=Path("b"))), 2), fitted(Task(), 1)
    source.save_checkpoint("theirs.ckpt")
    assert "argparse.Namespace" in elbowroom.load(target, "theirs.ckpt").ignored and not is_mapped("theirs.ckpt")
    assert values(target.model) == values(source.model) and moments(target) == moments(source)
    assert target.optimizers[0].param_groups[0]["lr"] == 0.025
    assert target.lr_scheduler_configs[0].scheduler.last_epoch == 2
    for model in (Task(), network()):
        elbowroom.load(model, "theirs.ckpt")
        assert values(model) == values(source.model)

    elbowroom.save(target, "ours.ckpt")
    resumed = fitted(Task(), 2, ckpt_path="ours.ckpt")
    assert next(iter(resumed.optimizers[0].state.values()))["step"] == 6
    with pytest.raises(ValueError, match="delete its optimizer state"):
        elbowroom.export(target, "ours.ckpt")
    elbowroom.export(target, "served.ckpt")
    assert "optimizer_states" not in torch.load("served.ckpt")
    assert values(Task.load_from_checkpoint("served.ckpt")) == values(source.model)
    with pytest.raises(ValueError, match="Pass the LightningModule"):
        elbowroom.load(lightning.Trainer(logger=False), "ours.ckpt")

    if averaging := getattr(lightning.pytorch.callbacks, "WeightAveraging", None):
        elbowroom.save(fitted(Task(), 1, [averaging(use_buffers=False)]), "averaged.ckpt")
        saved = torch.load("averaged.ckpt")
        saved["state_dict"] = {name: value + 1 for name, value in saved["state_dict"].items()}
        torch.save(saved, "averaged.ckpt")
        for key, entry in [(None, "current_model_state"), ("state_dict", "state_dict")]:
            elbowroom.load(model, "averaged.ckpt", key=key)
            assert values(model) == [value.tolist() for value in saved[entry].values()]
    """
    run(shell, code, "lightning")


def test_transformers(shell, device):
    code = """
    import contextlib, io, peft
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, ViTConfig, ViTModel
    def gpt():
        return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    def trainer(steps=2):
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (8, 8))]
        arguments = TrainingArguments("out", max_steps=steps, save_steps=2, report_to=[], use_cpu=device == "cpu")
        return Trainer(gpt(), arguments, train_dataset=rows)
    moments = lambda trainer: [state["exp_avg"].tolist() for state in trainer.optimizer.state_dict()["state"].values()]

    source = trainer()
    source.train()
    Path("out/notes.txt").write_text("mine")
    Path("out/model-00001-of-00002.safetensors").write_text("stale")
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        elbowroom.save(source, "out")
        elbowroom.save(source, "whole.pt")
        elbowroom.export(source, "served")
    assert printed.getvalue() == "" and not os.path.exists("out/model-00001-of-00002.safetensors")
    assert Path("out/notes.txt").read_text() == "mine" and os.path.isdir("out/checkpoint-2")
    for path in ("out/checkpoint-2", "out", "whole.pt"):
        target = trainer()
        elbowroom.load(target, path)
        assert values(target.model) == values(source.model) and moments(target) == moments(source)
        assert target.model.lm_head.weight is target.model.transformer.wte.weight
    resumed = trainer(3)
    resumed.train(resume_from_checkpoint="out")
    assert resumed.optimizer.state_dict()["state"][0]["step"] == 3
    elbowroom.load(resumed, "out")
    assert resumed.lr_scheduler.last_epoch == 2
    assert sorted(os.listdir("served")) == ["config.json", "generation_config.json", "model.safetensors"]
    assert values(GPT2LMHeadModel.from_pretrained("served")) == values(source.model)

    files = lambda: {path: path.is_file() and path.read_bytes() for path in Path("out").rglob("*")}
    before = files()
    target.state.save_to_json = lambda _: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        elbowroom.save(target, "out")
    assert files() == before

    source.model.transformer.save_pretrained("base", max_shard_size=2000)
    model = gpt()
    elbowroom.load(model, "base")
    assert values(model) == values(source.model) and os.path.exists("base/model.safetensors.index.json")

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    vision, model = (ViTModel(ViTConfig(image_size=16, **sizes)) for _ in range(2))
    elbowroom.export(vision, "vision")
    elbowroom.load(model, "vision")
    assert values(model) == values(vision)

    lora = lambda: peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    adapted, model = (peft.get_peft_model(copy.deepcopy(source.model), lora()) for _ in range(2))
    elbowroom.save(adapted, "adapter")
    assert values(model) != values(adapted)
    elbowroom.load(model, "adapter")
    assert values(model) == values(adapted)
    """
    run(shell, code, "transformers", "peft")


def test_files_of_older_transformers(shell):
    code = """
    from transformers import BertConfig, BertForTokenClassification, LlamaConfig, LlamaModel
    sizes = dict(vocab_size=8, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    def shaken(model):
        for parameter in model.parameters():
            nn.init.normal_(parameter)
        return model
    tagger = lambda: shaken(BertForTokenClassification(BertConfig(**sizes)))
    source = tagger()
    old = lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
    state = {old(name): value for name, value in source.state_dict().items()}
    state["bert.embeddings.position_ids"] = torch.zeros(1, 512, dtype=torch.long)
    save_file(state, "old.safetensors")
    model = tagger()
    elbowroom.load(model, "old.safetensors")
    assert values(model) == values(source) and model.bert.embeddings.position_ids[0, 5] == 5

    base = tagger().bert
    refused(base, "old.safetensors", r"unchanged.\\n  Not in the model: classifier.bias, classifier.weight\\n")
    save_file({name: value for name, value in state.items() if "classifier" not in name}, "headless.safetensors")
    elbowroom.load(base, "headless.safetensors")
    assert values(base) == values(source.bert)

    source, model = (shaken(LlamaModel(LlamaConfig(**sizes))) for _ in range(2))
    save_file(source.state_dict() | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}, "rotary.safetensors")
    elbowroom.load(model, "rotary.safetensors")
    assert values(model) == values(source)
    save_file(source.state_dict() | {"layers.0.self_attn.inv_freq": torch.ones(2)}, "other.safetensors")
    refused(model, "other.safetensors", "Not in the model: layers.0.self_attn.inv_freq")
    """
    run(shell, code, "transformers")
