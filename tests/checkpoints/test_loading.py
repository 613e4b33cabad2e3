"""`load` takes the model's own weights, checks them first, and is not stopped halfway."""

from checkpoint_helpers import run

STATES = """
    def state(value, prefix=""):
        return {f"{prefix}weight": torch.full((2, 2), float(value)), f"{prefix}bias": torch.zeros(2)}
    model = nn.Linear(2, 2)
    def loaded(contents, **options):
        torch.save(contents, "a.pt")
        elbowroom.load(model, "a.pt", **options)
        return model.weight[0, 0].item()
    lightning = {"pytorch-lightning_version": "2"}
"""


def test_a_copy_is_never_taken_for_the_models_own_weights(shell):
    code = """
    copies = ["ema", "EMA", "model_ema", "modelEMA", "ema_state_dict", "state_dict_ema", "emamodel", "ema_0.999"]
    copies += ["teacher", "swa_model", "averaged_model", "avg", "shadow", "target_net", "momentum_encoder", "best"]
    deep = lambda value: {"checkpoint": {"model": {"net": {"module": {"weights": {"state_dict": value}}}}}}
    for name in copies:
        assert loaded({name: state(2), "model": state(1)}) == 1, name
        assert loaded({name: state(2), "model": {"state_dict": state(3)}}) == 3, name
        assert loaded({name: {"model": state(2)}, **deep(state(4))}) == 4, name
        assert loaded({"model": {name: state(2), "state_dict": state(5, "module.")}}) == 5, name
        assert loaded({**lightning, "state_dict": state(2, f"{name}.") | state(6, "model.")}) == 6, name
    assert loaded({"G_ema": state(2), "G": state(1)}) == 1
    assert loaded({"ema": state(2), "non_ema": state(3)}) == 3
    assert loaded({**lightning, "state_dict": state(4, "backbone."), "callbacks": {"EMA": state(2)}}) == 4
    assert loaded({**lightning, "state_dict": state(2), "current_model_state": state(5), "averaging_state": {}}) == 5
    assert loaded({"params_ema": state(6), "epoch": 3}) == 6
    one = state(7)
    assert loaded({"first": one, "second": dict(one)}) == 7

    average = torch.optim.swa_utils.AveragedModel(model)
    torch.save({"model": state(1), "swa": state(2, "module.") | {"n_averaged": torch.tensor(3)}}, "a.pt")
    elbowroom.load(average, "a.pt")
    assert holds(average.module.weight, 2) and average.n_averaged == 3
    """
    run(shell, STATES + code)


def test_an_unclear_choice_names_the_keys(shell):
    code = """
    incomplete = {"weight": torch.ones(2, 2)}
    unclear = [
        ({"student": state(1), "teacher": state(2)}, {"student": 1, "teacher": 2}),
        ({"model": state(1), "smoothed": state(2)}, {"model": 1, "smoothed": 2}),
        ({"model": {"state_dict": state(1)}, "other": state(2)}, {"model.state_dict": 1, "other": 2}),
        ({"model": state(1), "state_dict": state(2)}, {"model": 1, "state_dict": 2}),
        ([state(1), state(2)], {"0": 1, "1": 2}),
        ({"model": incomplete, "ema": state(2)}, {"ema": 2}),
        ({"model": {"weight": torch.ones(3, 3), "bias": torch.ones(3)}, "other": state(3)}, {"other": 3}),
        ({"model": {"kernel": torch.ones(2, 2)}, "teacher": state(4)}, {"teacher": 4}),
        ({"model": nn.Linear(2, 2), "ema": state(5)}, {"ema": 5}),
        ({**lightning, "state_dict": state(1, "q.") | state(2, "k.")}, {"state_dict.q": 1, "state_dict.k": 2}),
        ({**lightning, "state_dict": state(3, "ema.") | {"net.kernel": torch.ones(2, 2)}}, {"state_dict.ema": 3}),
        ({"state_dict": state(1), "ema_state_dict": state(2), "message_hub": {}}, {"ema_state_dict": 2}),
    ]
    for contents, keys in unclear:
        torch.save(contents, "a.pt")
        for key in keys:
            refused(model, "a.pt", f"several states.*'{key}'.*key=")
        assert {key: loaded(contents, key=key) for key in keys} == keys

    nested = {"model": state(1), "ema": {"decay": 0.9, "module": state(2)}, "runs": [state(3)], "a.b": state(4)}
    assert [loaded(nested, key=key) for key in ("ema", ("runs", 0), "a.b", "ema.module")] == [2, 3, 4, 2]
    with pytest.raises(ValueError, match="nothing under the key 'emma'. It has 'model'"):
        loaded(nested, key="emma")
    with pytest.raises(TypeError, match="key must name"):
        loaded(nested, key=1.5)

    os.mkdir("run")
    save_file(state(5, "net.") | state(6, "ema."), "run/ema.safetensors")
    torch.save(state(1), "run/model.pt")
    refused(model, "run", "holds ema.safetensors, model.pt")
    elbowroom.load(model, "run/ema.safetensors", key="ema")
    assert holds(model.weight, 6)

    (_, first), (_, second), (target, optimizer) = trained(), trained(), trained()
    second.param_groups[0]["lr"] = 0.5
    torch.save({"generator": first.state_dict(), "critic": second.state_dict()}, "a.pt")
    refused(optimizer, "a.pt", "'generator', 'critic'.*key=", target)
    elbowroom.load(optimizer, "a.pt", key="critic")
    assert optimizer.param_groups[0]["lr"] == 0.5
    """
    run(shell, STATES + code)


def test_a_changed_bit_is_refused(shell):
    code = """
    def flip(path, record):
        data = bytearray(Path(path).read_bytes())
        with zipfile.ZipFile(path) as archive:
            found = next(it for it in archive.infolist() if it.filename.endswith(record))
        start = found.header_offset
        start += 30 + sum(int.from_bytes(data[start + at : start + at + 2], "little") for at in (26, 28))
        data[start + found.compress_size // 2] ^= 0x10
        Path("bad.pt").write_bytes(data)
    model, optimizer = trained()
    torch.save({"model": network().state_dict(), "optimizer": trained()[1].state_dict()}, "good.pt")
    with zipfile.ZipFile("good.pt") as plain, zipfile.ZipFile("packed.pt", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    for path in ("good.pt", "packed.pt"):
        for record in ("data.pkl", "data/0", "data/26"):
            flip(path, record)
            refused(model, "bad.pt", "corrupt")
            refused(optimizer, "bad.pt", "corrupt", model)
    assert len(optimizer.state) == 6

    large = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))
    elbowroom.save(large, "large.pt")
    for number in range(3):
        flip("large.pt", f"data/{number}")
        with pytest.raises(ValueError, match=f"checksum of .*data/{number} is wrong"):
            elbowroom.load(large, "bad.pt")
    assert gc.isenabled() and threading.active_count() == 1

    source = network()
    torch.serialization.set_crc32_options(False)
    torch.save(source.state_dict(), "unchecked.pt")
    elbowroom.load(model, "unchecked.pt")
    assert values(model) == values(source)
    """
    run(shell, code)


OPTIMIZERS = """
    import itertools
    from torch.overrides import TorchFunctionMode
    def contents(optimizer):
        states = [{name: it.tolist() for name, it in state.items()} for state in optimizer.state.values()]
        return states, optimizer.param_groups[0]["lr"]
    source, source_optimizer = trained()
    step(source, source_optimizer)
    source_optimizer.param_groups[0]["lr"] = 0.5
    torch.save({"model": source.state_dict(), "optimizer": source_optimizer.state_dict()}, "run.pt")
    new = contents(source_optimizer)
    class AtCopy(TorchFunctionMode):
        '''Calls `act` with the number of each copy of a tensor, before it is made.'''
        def __init__(self, act):
            self.act, self.numbers = act, itertools.count()
        def __torch_function__(self, function, _, arguments=(), keywords=None):
            if function.__name__ in ("clone", "copy_", "to"):
                self.act(next(self.numbers))
            return function(*arguments, **keywords or {})
"""


def test_a_failure_leaves_the_optimizers_old_state_or_the_new(shell, device):
    code = """
    def interrupt(*_):
        raise KeyboardInterrupt
    for kind in ("pre", "post"):
        model, optimizer = trained()
        old = contents(optimizer)
        getattr(optimizer, f"register_load_state_dict_{kind}_hook")(interrupt)
        with pytest.raises(KeyboardInterrupt):
            elbowroom.load(optimizer, "run.pt")
        assert contents(optimizer) == (old if kind == "pre" else new)
        assert (model[0].weight.grad is not None) == (kind == "pre")
        step(model, optimizer)

    for point, lasts in itertools.product(range(18), (False, True)):
        def fail(number):
            if number == point or (lasts and number > point):
                raise torch.OutOfMemoryError("no room")
        model, optimizer = trained()
        with AtCopy(fail), pytest.raises(torch.OutOfMemoryError):
            elbowroom.load(optimizer, "run.pt")
        assert contents(optimizer) == new, (point, lasts)
        if not lasts:
            step(model, optimizer)

    model[2].register_load_state_dict_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        elbowroom.load(model, "run.pt")
    assert "only some of the weights" in caught.value.__notes__[0]
    """
    run(shell, OPTIMIZERS + code)


def test_a_signal_waits_until_everything_is_filled(shell, device):
    code = """
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, leave := lambda *_: sys.exit(143))
    for number, error in [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]:
        model, optimizer = trained()
        for obj in (model, optimizer):
            with AtCopy(lambda _: signal.raise_signal(number)), pytest.raises(error):
                elbowroom.load(obj, "run.pt")
        assert values(model) == values(source) and contents(optimizer) == new
    assert signal.getsignal(signal.SIGTERM) is leave and signal.getsignal(signal.SIGINT) is signal.default_int_handler

    # Handlers that C code installed stay, alone or in front of Python's.
    received = []
    signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
    with open("stacks", "w") as stacks:
        faulthandler.register(signal.SIGUSR1, stacks, all_threads=False, chain=True)
        faulthandler.register(signal.SIGUSR2, stacks, all_threads=False)
        elbowroom.save(model, "a.pt")
        elbowroom.load(model, "a.pt")
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR2)
    assert received == [signal.SIGUSR1] and Path("stacks").read_text().count("most recent call first") == 2
    """
    run(shell, OPTIMIZERS + code)


def test_a_hook_that_changes_tensors_in_place_does_so_once(shell):
    code = """
    def upgrade(_, state, *__):
        state["weight"] = state.pop("offset").add_(1)
    model = nn.Linear(2, 2, bias=False)
    model.register_load_state_dict_pre_hook(upgrade)
    for save, path in [(torch.save, "a.pt"), (save_file, "a.safetensors")]:
        save({"offset": torch.ones(2, 2)}, path)
        elbowroom.load(model, path)
        assert holds(model.weight, 2)
    """
    run(shell, code)


def test_shards_that_are_replaced_during_a_load_are_not_mixed(shell):
    code = """
    def write(value):
        for name, shape in [("weight", (2, 2)), ("bias", (2,))]:
            torch.save({name: torch.full(shape, value)}, "next")
            os.replace("next", f"{name}.pt")
    write(1.0)
    Path("index.json").write_text(json.dumps({"weight_map": {"bias": "bias.pt", "weight": "weight.pt"}}))
    pending = [2.0]
    def audit(event, arguments):
        if event == "open" and "weight.pt" in str(arguments[0]) and pending:
            write(pending.pop())
    sys.addaudithook(audit)
    elbowroom.load(model := nn.Linear(2, 2), "index.json")
    assert holds(model.weight, 2) and holds(model.bias, 2)
    """
    run(shell, code)
