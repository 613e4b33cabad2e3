"""Compiled code offloads, also while one large region runs, and the eager code around it recomputes."""

import textwrap

import pytest
import torch
from recomputation_helpers import run, run_both

# Each layer saves two tensors of 4 MiB, and its backward writes over one of them.
MODEL = """
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":16:8"
torch._dynamo.config.assume_static_by_default = True
class Layer(nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden).sin()
def layers(count=16):
    return nn.Sequential(*(Layer(64, 64, device=device) for _ in range(count)))
def rows(mib=4):
    return torch.randn(int(mib * MiB) // 256, 64, device=device)
def learn(model, loss=None, mib=4, **options):
    output = (loss or model)(rows(mib))
    output.sum().backward(**options)
    show(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    model.zero_grad()
    return output
def offloads_just_enough(work):
    with growth_of("overflow_bytes") as overflow, growth_of("spill_moved_bytes") as moved:
        with elbowroom.measure() as usage:
            work()
    excess = figure("live_bytes") + usage.peak_bytes / MiB - figure("budget_bytes")
    assert not is_managed or (overflow.mib == 0 and 0 < excess <= moved.mib / 2 <= excess + 20), (
        overflow.mib, excess, moved.mib
    )
"""
BUDGET = "--budget=80MiB"


@pytest.fixture(params=["aot_eager", "inductor"])
def backend(request):
    return request.param


def program(source, backend="aot_eager"):
    if torch.__version__ < "2.10" and (backend == "aot_eager" or " " in torch.__file__):
        pytest.skip("torch 2.9's aot_eager generates no code, and its Inductor cannot link from a path with a space")
    compiler = f"compile = lambda code, **options: torch.compile(code, backend={backend!r}, **options)\n"
    return MODEL + compiler + textwrap.dedent(source)


def compare(shell, source, backend="aot_eager", **options):
    return run_both(shell, program(source, backend), BUDGET, fresh=backend == "inductor", **options)


def test_a_whole_model_offloads_just_enough(shell, device, backend):
    source = """
    model = layers()
    loss = compile(lambda hidden: model(hidden).sum(), fullgraph=True)
    for _ in range(3):
        learn(model, loss)
    for _ in range(3):
        offloads_just_enough(lambda: learn(model, loss))
    assert figure("spilled_bytes") == 0 and figure("staged_bytes") == 0 and figure("live_bytes") < 80 / 2
    """
    compare(shell, source, backend)


def test_the_amount_follows_the_batch(shell, device, backend):
    source = """
    model = layers()
    loss = compile(lambda hidden: model(hidden).sum(), dynamic=True)
    for _ in range(3):
        learn(model, loss)
    for mib in (3.5, 5, 3, 4):
        offloads_just_enough(lambda: learn(model, loss, mib))
    with growth_of("spill_moved_bytes") as moved:
        learn(model, loss, 1)
    assert moved.mib == 0
    """
    compare(shell, source, backend)


@pytest.mark.parametrize("parts", [2, 16])
def test_several_regions_offload_and_start_no_streaming(shell, device, parts):
    """Each is compiled in the middle of the first pass, and one of them is running when the device fills."""
    source = f"""
    model, size = layers(), 16 // {parts}
    torch._dynamo.config.recompile_limit = 16
    regions = [compile(lambda x, at=at: model[at : at + size](x) + at) for at in range(0, 16, size)]
    def loss(hidden):
        for region in regions:
            hidden = region(hidden)
        return hidden.sum()
    for _ in range(3):
        learn(model, loss)
    offloads_just_enough(lambda: learn(model, loss))
    assert figure("staged_bytes") == 0
    """
    assert "streaming" not in compare(shell, source).stderr


def test_a_backward_that_leaves_its_weight_gradients_to_the_end_swaps_its_own_results(shell, device):
    """Inductor orders large models that way. What the products wait for is then more than the device holds."""
    source = """
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    def postponing(module, inputs):
        *nodes, output = module.graph.nodes
        late = set()
        for node in nodes:
            is_for_a_weight = node.target == torch.ops.aten.mm.default and len(node.meta["val"]) == 64
            if is_for_a_weight or late & set(node.all_input_nodes):
                late.add(node)
                output.prepend(node)
        return boxed_nop(module, inputs)
    model = layers(24)
    backend = aot_autograd(fw_compiler=boxed_nop, bw_compiler=postponing)
    loss = torch.compile(lambda hidden: model(hidden).sum(), backend=backend)
    for _ in range(3):
        learn(model, loss)
    with growth_of("overflow_bytes") as overflow:
        learn(model, loss)
    assert overflow.mib == 0 and figure("spilled_bytes") == 0, overflow.mib
    """
    compare(shell, source)


def test_a_default_device_does_not_hide_a_region(shell, device):
    source = """
    model = layers()
    loss = compile(lambda hidden: model(hidden).sum())
    with torch.device(device):
        for _ in range(3):
            learn(model, loss)
        offloads_just_enough(lambda: learn(model, loss))
    """
    compare(shell, source)


@pytest.mark.parametrize(
    ("line", "is_followed"), [("with torch.cuda._DeviceGuard(-1): pass", True), ("for _ in range(2): pass", False)]
)
def test_generated_code_may_change_devices_but_not_loop(shell, line, is_followed):
    source = f"""
    from torch.fx import graph_module
    run = graph_module._exec_with_source
    def with_the_line(source, *rest):
        lines = source.splitlines()
        products = [at for at, line in enumerate(lines) if "aten.addmm.default" in line]
        for at in products[:1]:
            lines.insert(at, "    {line}")
        run("\\n".join(lines), *rest)
    graph_module._exec_with_source = with_the_line
    model = layers()
    loss = compile(lambda hidden: model(hidden).sum())
    for _ in range(3):
        learn(model, loss)
    with growth_of("overflow_bytes") as overflow:
        learn(model, loss)
    assert not is_managed or (overflow.mib == 0) == {is_followed}, overflow.mib
    """
    compare(shell, source)


def test_a_signal_handlers_error_is_not_lost_while_a_region_is_read(shell):
    source = """
    import dis, signal
    def time_out(*_):
        raise TimeoutError
    signal.signal(signal.SIGALRM, time_out)
    read, alarms = dis.get_instructions, [signal.SIGALRM]
    def read_with_an_alarm(code, **options):
        if alarms and sys._getframe(1).f_code.co_filename.endswith("_ops.py"):
            signal.raise_signal(alarms.pop())
        return read(code, **options)
    dis.get_instructions = read_with_an_alarm
    model = layers()
    loss = compile(lambda hidden: model(hidden).sum())
    with pytest.raises(TimeoutError):
        for _ in range(3):
            learn(model, loss)
    for _ in range(3):
        learn(model, loss)
    offloads_just_enough(lambda: learn(model, loss))
    """
    run(shell, program(source), BUDGET)


def test_a_backward_at_exit_finds_what_was_offloaded_or_dropped(shell, device, backend):
    """Once the interpreter is shutting down, nothing looks up which blocks a node has saved."""
    # Inductor may load libraries that could write unseen, and then nothing is dropped.
    dropped_mib = 16 if backend == "aot_eager" else 0
    source = f"""
    model = layers()
    region = compile(model)
    loss = lambda hidden: region(chain(hidden * WEIGHT, 4)).sum()
    drop_everything()
    for _ in range(3):
        learn(model, loss)
    total = loss(rows())
    assert figure("spilled_bytes") > 0 or not is_managed
    if is_managed:
        elbowroom._native.prepare_for_exit()
    with recomputes({dropped_mib}):
        learn(model, lambda _: total)
    show(WEIGHT.grad)
    """
    compare(shell, source, backend)


def test_a_first_pass_that_overflows_in_a_custom_function_starts_no_streaming(shell, device):
    source = """
    class Stack(torch.autograd.Function):
        @staticmethod
        def forward(context, hidden, weight):
            results = [hidden := hidden @ weight for _ in range(12)]
            context.save_for_backward(*results[:-1])
            return hidden
        @staticmethod
        def backward(context, gradient):
            return gradient, torch.ones(64, 64, device=device)
    model = layers(1)
    learn(model, lambda hidden: model(Stack.apply(Stack.apply(hidden, model[0].weight), model[0].weight)))
    assert figure("staged_bytes") == 0 and (figure("overflow_bytes") > 0 or not is_managed)
    """
    assert "streaming" not in compare(shell, source).stderr


def test_compiling_is_no_step(shell):
    source = """
    compile(layers(2))(rows(1))
    assert not elbowroom._native.has_run_backward()
    """
    run(shell, program(source))


@pytest.mark.alone
def test_eager_code_around_a_region_recomputes(shell, device):
    # On a GPU, a small tensor crosses the bus sooner than its kernels can be launched again.
    scale = 1 if device == "cpu" else 16
    source = f"""
    model = layers(10)
    region = compile(model)
    train = lambda: learn(model, lambda hidden: chain(region(chain(hidden * WEIGHT, 8)), 8).sum(), 4 * {scale})
    for _ in range(4):
        train()
    with recomputes(16 * {scale}), growth_of("spill_moved_bytes") as moved, growth_of("overflow_bytes") as overflow:
        train()
    assert not is_managed or (moved.mib > 0 and overflow.mib == 0), (moved.mib, overflow.mib)
    """
    run_both(shell, program(source), f"--budget={80 * scale}MiB")


def test_a_regions_own_outputs_stay_on_the_device(shell, device, backend):
    source = """
    model = layers()
    @compile
    def region(hidden):
        early = model[:1](hidden) + 1
        return early, model[1:](early * 2).sum()
    def loss(hidden):
        early, total = region(hidden)
        spilled = figure("spilled_bytes")
        show(early.mul_(3))
        del early
        outputs.append(spilled - figure("spilled_bytes"))
        return total
    outputs = []
    for _ in range(4):
        learn(model, loss)
    assert outputs[2:] == [0, 0], outputs
    """
    compare(shell, source, backend)


def test_an_output_that_left_in_the_first_call_comes_back_when_there_is_room(shell, device):
    source = """
    model, small = layers(), layers(1)
    learn(model), learn(model)
    region = compile(lambda hidden: ((early := model[:1](hidden)).detach() + 1, model[1:](early).sum()))
    kept, total = region(rows())
    total.backward()
    assert figure("spilled_bytes") > 0 or not is_managed
    optimizer = torch.optim.SGD(small.parameters(), 0.01)
    for _ in range(300):
        small(rows(0.1)).sum().backward()
        optimizer.step()
    assert figure("spilled_bytes") == 0
    show(kept)
    """
    compare(shell, source)


UNUSUAL = {
    "a graph that is kept": """
        torch._functorch.config.donated_buffer = False
        def unusual():
            total = loss(rows())
            total.backward(retain_graph=True)
            learn(model, lambda _: total)
    """,
    "two calls before a backward": "unusual = lambda: learn(model, lambda hidden: loss(hidden) * loss(rows()))",
    "a forward with no backward": "unusual = lambda: show(loss(rows()))",
    "evaluation": "unusual = torch.no_grad()(lambda: show(loss(rows())))",
    "saved tensors that the program reads": """
        def peek(hidden):
            total = loss(hidden)
            show(*(saved.contiguous() for saved in total.grad_fn.saved_tensors))
            return total
        unusual = lambda: learn(model, peek)
    """,
    "checkpointing": """
        from torch.utils.checkpoint import checkpoint
        def unusual():
            for is_reentrant in (False, True):
                learn(model, lambda hidden: checkpoint(loss, hidden.requires_grad_(), use_reentrant=is_reentrant))
    """,
    "another thread that allocates": """
        def unusual():
            def allocate():
                while not done:
                    assert holds(block(12, 5), 5)
            done, thread = False, threading.Thread(target=allocate)
            thread.start()
            learn(model, loss)
            done = True
            thread.join()
    """,
    "an error in the region": """
        @torch.library.custom_op("own::check", mutates_args=())
        def check(hidden: torch.Tensor) -> torch.Tensor:
            if failures and failures.pop():
                raise ValueError
            return hidden.clone()
        check.register_fake(torch.empty_like)
        check.register_autograd(lambda _, gradient: check(gradient))
        loss, failures = compile(lambda hidden: model[12:](check(model[:12](hidden))).sum(), fullgraph=True), []
        def unusual():
            for order in ([True], [True, False]):
                failures.extend(order)
                with pytest.raises(ValueError):
                    learn(model, loss)
                model.zero_grad()
    """,
}


def among_usual_steps(use):
    return f"""
torch._dynamo.reset()
torch._functorch.config.donated_buffer = True
model = layers()
loss = compile(lambda hidden: model(hidden).sum(), fullgraph=True)
{textwrap.dedent(UNUSUAL[use])}
for _ in range(2):
    learn(model, loss), learn(model, loss), unusual(), unusual()
learn(model, loss), learn(model, loss), gc.collect()
assert figure("spilled_bytes") == 0 and figure("live_bytes") < 4, {use!r}
"""


@pytest.mark.parametrize("use", UNUSUAL)
def test_results_stay_the_same_and_nothing_is_left_behind(shell, device, use):
    compare(shell, among_usual_steps(use))


def test_the_same_holds_for_inductors_code(shell, device):
    """One program has all the uses, because they share most of their kernels."""
    compare(shell, "".join(map(among_usual_steps, UNUSUAL)), "inductor")
