"""When activations are dropped, how many, and what the figures say of it."""

import json

import pytest
from conftest import needs
from recomputation_helpers import run, run_both

BUDGET = "--budget=80MiB"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.alone])])
def device(request):
    """Plans depend on how long kernels take, which other jobs on the GPU would distort."""
    return request.param


def test_just_enough_is_dropped_as_shapes_change(shell, device):
    # A GPU could send all of a small excess over the bus while it launches the operators.
    scale = 1 if device == "cpu" else 16
    source = f"""
    for _ in range(4):
        step(4 * {scale})
    for mib in (4, 4.5, 3.5, 1, 1.5, 4):
        with recomputes(0) as dropped, growth_of("spill_moved_bytes") as moved:
            step(mib * {scale})
        excess, dropped, moved = max(0, 28 * mib - 80), dropped.mib / {scale}, moved.mib / {scale}
        least = max(excess - 2 * mib - moved / 2, mib * (excess > 0))
        assert least <= dropped <= excess + 4 * mib * (excess > 0) or not is_managed, (mib, dropped, moved)
        assert figure("spilled_bytes") == 0 and figure("live_bytes") < 1
    """
    run_both(shell, source, f"--budget={80 * scale}MiB")


def test_it_stops_when_the_pressure_is_gone(shell, device):
    source = """
    with recomputes():
        for _ in range(4):
            step()
    with recomputes(0, 0):
        for _ in range(4):
            step(1)
    assert not elbowroom._native.is_offloading()
    """
    run(shell, source, BUDGET)


def test_passes_that_take_turns_each_get_a_plan(shell, device):
    source = """
    def other():
        hidden = data()
        for _ in range(30):
            hidden = (hidden + 1).abs()
        backward(hidden)
    for _ in range(12):
        step(), other()
        time.sleep(0.02)
    for work in (step, other):
        with recomputes(4):
            work()
    """
    run_both(shell, source, BUDGET)


SURPRISES = [
    "table.add_(1)",
    "hidden = hidden + (hidden[:1] * table).tanh().sum()",
    "show(hidden.grad_fn._saved_result[:7])",
    "kept.append(chain(hidden, 3))",
    "backward(chain(data(size), 3))",
    "hidden = torch.cat([hidden, hidden])[::2].sin()",
    "(thread := threading.Thread(target=lambda: backward(chain(data(size), 9)))).start(), thread.join()",
    "kept.append(chain(data(size), 40))",
]


def test_a_pass_may_leave_its_plan_at_any_layer(shell, device):
    """A planned pass tapes only some operators, and notes its saves several at a time."""
    # On a GPU, small tensors are quicker to copy than to recompute.
    size = 0.25 if device == "cpu" else 16
    source = f"""
    size, kept = {size}, []
    table = torch.randn(int(size * MiB) // 4, device=device)
    def train(surprise="", at=None):
        names = {{"hidden": data(size)}}
        for layer in range(120):
            names["hidden"] = ((names["hidden"] + table).sin() * 1.5).tanh()
            if layer == at:
                exec(surprise, globals(), names)
        backward(names.pop("hidden"))
        kept.clear()
    for _ in range(3):
        train()
    for surprise, at in zip({SURPRISES * 2!r}, range(7, 120, 7)):
        with recomputes(4):
            train(surprise, at), train()
    """
    run_both(shell, source, f"--budget={192 * size:.0f}MiB")


def test_dropped_tensors_count_as_live_and_replays_do_not(shell, device):
    source = """
    def measured():
        with elbowroom.measure() as usage:
            output = chain(data())
            live = figures()["live_bytes"]
            backward(output)
        return live, usage.peak_bytes
    first = measured()
    with recomputes():
        assert all(measured() == first for _ in range(4))
    assert figures()["peak_reserved_bytes"] <= 80 * MiB < first[0]
    """
    run(shell, source, BUDGET)


def test_holders_names_dropped_tensors_and_replays_none(shell, device):
    source = """
    for _ in range(4):
        step()
    output = chain(data())
    with recomputes(0, 0):
        found = elbowroom.holders()
        str(found), elbowroom.why(output), torch.cuda.empty_cache()
    assert found[0].path.startswith("output") and found[0].live_bytes >= 92 * MiB, found
    assert sum(holder.live_bytes for holder in found) == figures()["live_bytes"]
    with recomputes():
        backward(output)
    """
    run(shell, source, BUDGET)


def test_a_graph_that_is_never_run_leaves_nothing_behind(shell, device):
    source = """
    drop_everything()
    output = chain(data(), 8)
    del output
    step(0.25)
    torch.cuda.empty_cache() if device == "cuda" else elbowroom.reclaim()
    assert figure("live_bytes") < 1 and figure("reserved_bytes") <= 4
    """
    run(shell, source, BUDGET)


@pytest.mark.parametrize("way", ["flag", "variable", "argument"])
def test_it_can_be_switched_off_alone(shell, device, way):
    source = f"""
    if {way == "argument"}:
        elbowroom.install(recompute="off")
    with recomputes(0, 0):
        for _ in range(4):
            step()
    assert figure("spill_moved_bytes") > 0
    elbowroom.install(recompute="auto")
    with recomputes():
        for _ in range(4):
            step()
    """
    shell.environment |= {"ELBOWROOM_RECOMPUTE": " Off"} if way == "variable" else {}
    run(shell, source, BUDGET, *(["--recompute=off"] if way == "flag" else []))


def test_a_wrong_choice_is_refused(shell):
    assert "Use auto or off" in shell.elbowroom("run", "--recompute=always", "x.py", code=2).stderr
    shell.python('with pytest.raises(ValueError, match="recompute: .*auto or off"): elbowroom.install(recompute=2)')


@pytest.mark.parametrize("fused", [True, False])
def test_without_it_a_fused_optimizers_state_takes_the_place_of_activations_on_a_gpu(shell, device, fused):
    scale = 1 if device == "cpu" else 16
    source = f"""
    weights = [nn.Parameter(torch.rand({scale} * MiB // 4, device=device)) for _ in range(8)]
    optimizer = torch.optim.AdamW(weights, fused={fused} or None)
    def loss(hidden):
        for weight in weights:
            hidden = (hidden * weight).sin()
        return hidden.sum()
    for _ in range(5):
        with growth_of("overflow_bytes") as overflow, growth_of("spill_moved_bytes") as moved:
            loss(torch.randn(8, len(weights[0]), device=device)).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
    left = figure("spilled_bytes") / {scale}
    show(*weights, *(state["exp_avg_sq"] for state in optimizer.state.values()))
    if is_managed:
        assert overflow.mib == 0 and moved.mib > 40 * {scale}, (overflow.mib, moved.mib)
        assert 8 < left < 17 if {fused} and device == "cuda" else left == 0, left
    """
    run_both(shell, source, f"--budget={100 * scale}MiB", "--recompute=off")


def test_no_spill_and_searches_still_mean_failure(shell, device):
    source = """
    with recomputes():
        for _ in range(4):
            step()
    with recomputes(0, 0):
        with elbowroom.no_spill(), pytest.raises(torch.OutOfMemoryError):
            step()
        assert 4 <= elbowroom.fit_batch(lambda n: chain(data(n / 2)).sum().backward()) <= 6
    """
    run(shell, source, BUDGET)


def test_what_was_dropped_comes_back_past_limits_that_were_set_since(shell, device):
    source = """
    drop_everything()
    middle = chain(data(), 8)
    node, output = middle.grad_fn, chain(middle, 4)
    del middle
    output = chain(output, 8)
    if is_managed:
        elbowroom.install("24MiB")
    with recomputes(32), elbowroom.no_spill():
        saved = node._saved_result[:4]
    show(saved)
    """
    run_both(shell, source, BUDGET)


def test_the_summary_the_warnings_and_the_report_show_it(shell, device):
    source = """
    for _ in range(5):
        step()
    """
    result = run(shell, source, BUDGET, "--summary=out.json", "--record=run.elbow")
    (figures,) = json.loads((shell.directory / "out.json").read_text())["devices"]
    assert figures["recomputed_bytes"] > 0 and "MiB recomputed, " in result.stderr
    assert "is dropping activations and computing them again" in result.stderr
    report = json.loads(shell.elbowroom("report", "run.elbow", "--format=json").stdout)
    assert report["inputs"][0]["devices"][0]["recomputed_bytes"] == figures["recomputed_bytes"]
    assert "recomputed" in shell.elbowroom("report", "run.elbow").stdout


LOOPS = {
    "transformers": """
    import transformers
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))
        def forward(self, x, labels=None):
            return {"loss": chain(x * self.weight).mean()}
    settings = transformers.TrainingArguments(
        "output", per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=1,
        save_strategy="no", report_to=[], disable_tqdm=True,
    )
    trainer = transformers.Trainer(model := Model(), settings, train_dataset=[{"x": x} for x in rows])
    trainer.remove_callback(transformers.PrinterCallback)
    fit = trainer.train
    """,
    "lightning": """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(()))
        def training_step(self, x):
            return chain(x * self.weight).mean()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    trainer = lightning.Trainer(max_epochs=1, devices=1, barebones=True, accumulate_grad_batches=2)
    model, fit = Model(), lambda: trainer.fit(model, torch.utils.data.DataLoader(rows))
    """,
}


@pytest.mark.parametrize("framework", LOOPS)
def test_a_frameworks_loop_with_accumulation(shell, framework):
    needs(framework)
    source = f"""
    rows = [torch.randn(()).expand(MiB) for _ in range(8)]
    {LOOPS[framework]}
    with recomputes(80):
        fit()
    show(model.weight)
    """
    run_both(shell, source, BUDGET)


def test_the_budget_can_be_removed_in_the_middle_of_a_step(shell, device):
    source = """
    weight = torch.ones((), device=device, requires_grad=True)
    for step in range(12):
        hidden = torch.ones(MiB, device=device) * weight
        for _ in range(24):
            hidden = hidden.sin()
        if step == 5 and "ELBOWROOM" in os.environ:
            assert figures()["peak_spilled_bytes"] > 0
            elbowroom.install(budget="off")
        hidden.sum().backward()
        print(weight.grad.item())
    assert "ELBOWROOM" not in os.environ or figures()["spilled_bytes"] == 0 < figures()["reserved_bytes"] - 90 * MiB
    """
    assert shell.run(source, "--budget=64MiB").stdout == shell.python(source).stdout
