"""A save that is stopped at any point leaves the old checkpoint or the new one."""

import pytest
from checkpoint_helpers import run

# `everywhere` forks a process for each call that changes the file system, and strikes just before that call.
STRIKES = """
    import errno, itertools, shutil
    os.fsync = lambda _: None  # It is slow, and matters only if the whole machine stops.
    def fail(code):
        raise OSError(code, os.strerror(code))
    def handled():
        signal.raise_signal(signal.SIGTERM)
    def unhandled():
        signal.raise_signal(signal.SIGHUP)
    def killed():
        signal.raise_signal(signal.SIGKILL)
    def full():
        fail(errno.ENOSPC)
    def broken():
        fail(errno.EIO)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ENDINGS = {handled: [143], unhandled: [-signal.SIGHUP], killed: [-signal.SIGKILL], full: [0, 1], broken: [0, 1]}
    CHANGES = ("os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.symlink")
    def struck(work, strike, point):
        '''False if the work ended before that point. `broken` strikes every later call too.'''
        if (child := os.fork()) == 0:
            points, status = itertools.count(), 0
            def audit(event, arguments):
                if event in CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
                    if (now := next(points)) == point or (now > point and strike is broken):
                        strike()
            sys.addaudithook(audit)
            try:
                work()
            except SystemExit as error:
                status = error.code
            except OSError:
                status = 1
            except BaseException:
                sys.excepthook(*sys.exc_info())
                status = 2
            os._exit(status if status or next(points) > point else 99)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 99 or status in ENDINGS[strike], (strike, point, status)
        return status != 99
    def everywhere(prepare, work, strikes=ENDINGS):
        for strike in strikes:
            for point in itertools.count():
                prepare()
                if not struck(work, strike, point):
                    assert point > 1
                    break
                yield strike
    def forbid_links():
        os.link = os.symlink = lambda *_, **__: fail(errno.EPERM)
        os.O_TMPFILE = os.O_DIRECTORY
    def entries(directory):
        return {str(path.relative_to(directory)): path.is_symlink() for path in Path(directory).rglob("*")}
    def visible(directory):
        paths = (path for path in Path(directory).rglob("*") if ".elbowroom" not in str(path) and path.is_file())
        return {str(path.relative_to(directory)): path.read_bytes() for path in paths}
"""


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_is_old_or_new(shell, has_links):
    code = f"""
    old, new, loaded = network(), network(), network()
    os.mkdir("out")
    if not {has_links}:
        forbid_links()
    def prepare():
        elbowroom.save(old, "out/a.pt")
        assert os.listdir("out") == ["a.pt"]
    for strike in everywhere(prepare, lambda: elbowroom.save(new, "out/a.pt")):
        loaded.load_state_dict(torch.load("out/a.pt"))
        assert values(loaded) in (values(old), values(new))
        assert strike not in (handled, unhandled) or os.listdir("out") == ["a.pt"]

    # Halfway through the data.
    class Strikes:
        def __reduce__(self):
            strike()
    holder = torch.optim.SGD([{{"params": new.parameters(), "extra": Strikes()}}])
    for strike in (handled, unhandled, killed, full):
        prepare()
        assert struck(lambda: elbowroom.save(holder, "out/a.pt"), strike, -1)
        assert os.listdir("out") == ["a.pt"] or (strike is killed and not {has_links})
    """
    run(shell, STRIKES + code)


# A model is known by its class's name alone. Forking a process that has imported Transformers is slow.
DIRECTORIES = """
    import types
    class PreTrainedModel(nn.Linear):
        def __init__(self, version, *names):
            super().__init__(1, 1, bias=False)
            self.version, self.names = version, names
        def save_pretrained(self, directory):
            for name in self.names:
                Path(directory, name).parent.mkdir(exist_ok=True)
                Path(directory, name).write_text(str(self.version))
            if "model.safetensors" in self.names:
                save_file({"weight": torch.full((1, 1), self.version)}, Path(directory, "model.safetensors"))
    quiet = types.SimpleNamespace(is_progress_bar_enabled=lambda: False, disable_progress_bar=lambda: None)
    sys.modules["transformers.utils.logging"] = quiet
    sys.modules["transformers.modeling_utils"] = types.SimpleNamespace(PreTrainedModel=PreTrainedModel)
"""


@pytest.mark.parametrize("has_links", [True, False])
def test_a_directory_is_old_or_new(shell, has_links):
    code = f"""
    has_links = {has_links}
    old = PreTrainedModel(1.0, "config.json", "model.safetensors", "model-00001-of-00002.safetensors")
    new = PreTrainedModel(2.0, "config.json", "model.safetensors", "part/added.json")
    def prepare():
        shutil.rmtree("out", ignore_errors=True)
        shutil.copytree("before", "out", symlinks=True)
    os.mkdir("before")
    old.save_pretrained("before")
    Path("before/notes.txt").write_text("mine")
    if has_links:
        os.rename("before/config.json", "blob")
        os.symlink("../blob", "before/config.json")
    else:
        forbid_links()
    prepare()
    elbowroom.save(new, "out")
    os.rename("out", "after")
    assert sorted(visible("after")) == ["config.json", "model.safetensors", "notes.txt", "part/added.json"]
    loaded, seen = nn.Linear(1, 1, bias=False), set()
    strikes = [handled, killed, full, broken] if has_links else [unhandled, killed, full]
    for strike in everywhere(prepare, lambda: elbowroom.save(new, "out"), strikes):
        elbowroom.load(loaded, "out")
        seen.add(loaded.weight.item())
        is_whole = visible("out") in (visible("before"), visible("after"))
        assert is_whole or (not has_links and strike is killed and "model.safetensors" not in visible("out"))
        assert strike not in (handled, unhandled) or entries("out") in (entries("before"), entries("after"))
        elbowroom.save(new, "out")
        assert (visible("out"), entries("out")) == (visible("after"), entries("after"))
    assert seen == {{1, 2}} and (not has_links or Path("blob").read_text() == "1.0")
    """
    run(shell, STRIKES + DIRECTORIES + code)


def test_a_new_directory_appears_whole(shell):
    code = """
    model = PreTrainedModel(1.0, "config.json", "model.safetensors")
    save = lambda: elbowroom.save(model, "runs/out")
    save()
    whole = visible("runs"), entries("runs")
    for strike in everywhere(lambda: shutil.rmtree("runs/out"), save, [unhandled, killed]):
        assert visible("runs") == whole[0] or not os.path.exists("runs/out")
        assert strike is killed or entries("runs") in ({}, whole[1])
        save()
        assert entries("runs") == whole[1]
    """
    run(shell, STRIKES + DIRECTORIES + code)


def test_processes_that_save_to_one_path_do_not_mix(shell):
    code = """
    names = ["model.safetensors", "config.json", "a.json", "b.json"]
    children = []
    for version in (1.0, 2.0, 3.0):
        if (child := os.fork()) == 0:
            for turn in range(20):
                elbowroom.save(model := PreTrainedModel(version, *names), f"out/{turn // 2}")
                elbowroom.save(model, f"out/{turn // 2}.pt")
            os._exit(0)
        children.append(child)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0, 0] and len(os.listdir("out")) == 20
    for turn in range(10):
        version = load_file(f"out/{turn}/model.safetensors")["weight"].item()
        assert entries(f"out/{turn}") == dict.fromkeys(names, False)
        assert {Path(f"out/{turn}", name).read_text() for name in names[1:]} == {str(version)}
    """
    run(shell, STRIKES + DIRECTORIES + code)


def test_the_directory_itself_and_its_permissions_stay(shell):
    code = """
    synced = []
    os.fsync = lambda descriptor: synced.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    model = lambda version: PreTrainedModel(version, "config.json", "model.safetensors")
    root = os.getcwd()
    for path in ("a/out", "b/c.pt"):
        synced.clear()
        elbowroom.save(model(1.0), path)
        assert {root, os.path.dirname(f"{root}/{path}")} <= set(synced)

    os.symlink("a/out", "latest")
    os.chmod("a/out", 0o750)
    os.chmod("a/out/config.json", 0o600)
    before = os.stat("a/out")
    os.chdir("latest")
    for version, path in [(2.0, "."), (3.0, f"{root}/latest")]:
        synced.clear()
        elbowroom.save(model(version), path)
        assert Path("config.json").read_text() == str(version) and f"{root}/a/out" in synced
    assert os.path.samestat(os.stat("."), before) and os.path.islink(f"{root}/latest")
    assert (os.stat(".").st_mode, os.stat("config.json").st_mode & 0o777) == (before.st_mode, 0o600)

    os.access = lambda path, _: os.stat(path).st_mode & 0o200  # As for any user but root.
    os.chmod("model.safetensors", 0o444)
    files = visible(".")
    for path in (".", "model.safetensors"):
        with pytest.raises(PermissionError, match="read-only"):
            elbowroom.save(model(4.0), path)
    assert visible(".") == files and sorted(os.listdir()) == ["config.json", "model.safetensors"]
    """
    run(shell, STRIKES + DIRECTORIES + code)


def test_the_frameworks_own_loaders_after_a_kill(shell):
    code = """
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerState, TrainingArguments
    def trainer(version):
        model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1, tag=version))
        made = Trainer(model, TrainingArguments("logs", report_to=[], use_cpu=True))
        made.create_optimizer_and_scheduler(10)
        model.transformer.ln_f.bias.data.fill_(version)
        made.optimizer.param_groups[0]["lr"] = made.state.global_step = version
        return made
    def adapter(version):
        lora = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, lora_alpha=version)
        model = peft.get_peft_model(trainer(0).model, lora)
        model.transformer.h[0].attn.c_attn.lora_B.default.weight.data.fill_(version)
        return model
    def resumed(path):
        target._load_from_checkpoint(path)
        target._load_optimizer_and_scheduler(path)
        model, state = GPT2LMHeadModel.from_pretrained(path), TrainerState.load_from_json(f"{path}/trainer_state.json")
        weights = [it.transformer.ln_f.bias[0].item() for it in (target.model, model)]
        return frozenset([*weights, model.config.tag, target.optimizer.param_groups[0]["lr"], state.global_step])
    def adapted(path):
        model = peft.PeftModel.from_pretrained(trainer(0).model, path)
        weight = model.transformer.h[0].attn.c_attn.lora_B.default.weight
        return frozenset([weight[0, 0].item(), model.peft_config["default"].lora_alpha])

    # What a kill leaves is what is on the disk at that moment.
    target, copies, is_watching = trainer(0), [], False
    def copy_directory(event, _):
        global is_watching
        if is_watching and event == "os.rename":
            is_watching = False
            copies.append(shutil.copytree(path, f"{path}-{len(copies)}", symlinks=True))
            is_watching = True
    sys.addaudithook(copy_directory)
    for path, make, read in [("run", trainer, resumed), ("adapter", adapter, adapted)]:
        elbowroom.save(make(1), path)
        new, is_watching, copies = make(2), True, []
        elbowroom.save(new, path)
        is_watching = False
        assert set(map(read, copies)) == {frozenset([1]), frozenset([2])}

    # A disk that fills up in any of the writers.
    before, limits, new = visible("run"), resource.getrlimit(resource.RLIMIT_FSIZE), trainer(3)
    for size in {len(data) - 10 for data in before.values()}:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        with pytest.raises(OSError, match="cannot write run.*unchanged"):
            elbowroom.save(new, "run")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert visible("run") == before and entries("run").keys() == before.keys()
    """
    run(shell, STRIKES + code, "transformers", "peft")
