"""With everything dropped that may be, each program gives stock's bits."""

import os

import pytest
import torch
from recomputation_helpers import run_dropping_everything as run


def test_dropout_replays_its_own_numbers_and_leaves_the_generator_alone(shell, device):
    source = """
    for generator in (None, torch.Generator(device).manual_seed(3)):
        with recomputes(4):
            hidden = data(1)
            for p in (0.1, 0.5, 0.3, 0.1):
                hidden = F.dropout(hidden, p).sin() * torch.empty_like(hidden).bernoulli_(0.9, generator=generator)
            show(torch.rand(4, device=device))
            backward(hidden)
        show(torch.rand(4, device=device, generator=generator))
    """
    run(shell, source)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_batch_statistics_change_once(shell, device, mode):
    source = f"""
    norms = [nn.BatchNorm2d(8), nn.InstanceNorm2d(8, affine=True, track_running_stats=True), nn.GroupNorm(2, 8)]
    model = nn.Sequential(*(layer for norm in norms for layer in (nn.Conv2d(8, 8, 3), norm, nn.ReLU(True))))
    model.to(device).{mode}()
    for _ in range(3):
        with recomputes():
            backward(model(model(data(0.5).view(4, 8, 64, 64))))
        show(*model.buffers(), *(weight.grad for weight in model.parameters()))
    """
    run(shell, source)


WRITES = {
    "operator": "table.add_(1)",
    "data": "table.data.mul_(2)",
    "view": "table[5:900].zero_()",
    "out": "torch.ones(table.shape, out=table)",
    "foreach": "torch._foreach_add_([table], 1)",
    "storage": "table.untyped_storage().fill_(1)",
    "slice of the storage": "part.fill_(1)",
    "resize": "table.untyped_storage().resize_(0)",
    "dlpack": "torch.from_dlpack(table).add_(1)",
    "pointer": "ctypes.memset(table.data_ptr(), 1, 4096) if device == 'cpu' else table.data_ptr()",
    "thread": "(thread := threading.Thread(target=table.neg_)).start(), thread.join()",
    "script": "torch.jit.CompilationUnit('def f(a, b): return a + a * b.mul_(2)' + chr(10)).f(table * 1, table)",
    "inference": "torch.inference_mode()(table.sub_)(1)",
    "free": "del table, part",
}


def test_an_input_may_change_before_the_backward_pass(shell, device):
    source = f"""
    import ctypes
    for write in {list(WRITES.values())!r}:
        table = torch.randn(MiB // 4, device=device)
        part = table.untyped_storage()[4096:8192] if "part" in write else None
        with recomputes(1):
            # Adding saves neither operand, so autograd has no objection to the write.
            output = (data(1) + table).sin().cos().tanh()
            exec(write)
            torch.full((MiB,), 9.0, device=device)
            backward(output)
    """
    run(shell, source)


@pytest.mark.parametrize("group", ["world", "world._get_backend(torch.device('cpu'))"])
def test_what_is_made_from_a_tensor_comes_back_before_a_collective_has_it(shell, group):
    source = f"""
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    world, table = torch.distributed.group.WORLD, torch.randn(MiB // 4)
    output = chain((data(1) + table).sin(), 4)
    with recomputes(1):
        {group}.allreduce([table]).wait()
    backward(output)
    """
    run(shell, source, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_an_operator_may_update_a_tangent_that_a_replay_reads(shell, device):
    source = """
    from torch.autograd import forward_ad
    tangent = torch.randn(MiB // 4, device=device)
    with recomputes(1):
        output = chain((data(1) + tangent).sin(), 4)
        with forward_ad.dual_level():
            forward_ad.make_dual(torch.ones_like(tangent), tangent).mul_(3)
        backward(output), show(tangent)
    """
    run(shell, source)


READS = [
    "show(saved)",
    "print(saved.tolist()[:3])",
    "print(saved[3].item(), saved)",
    "print(saved.detach().cpu().numpy()[:3])",
    "show(torch.from_dlpack(saved.detach()))",
    "print(saved.untyped_storage()[:8].tolist())",
    "torch.save(saved, 'saved.pt'), show(torch.load('saved.pt'))",
    "show(copy.deepcopy(saved.detach()), pickle.loads(pickle.dumps(saved.detach())))",
    "(thread := threading.Thread(target=show, args=[saved])).start(), thread.join()",
    "torch.inference_mode()(show)(saved)",
    "torch.autocast(device)(show)(saved)",
    "node._raw_saved_self.register_hooks(lambda packed: show(packed) or packed, lambda packed: packed)",
    "output = node = None; gc.collect(); step(0.25); step(0.25); show(saved); output = data(1)",
]


def test_a_dropped_tensor_is_back_before_anything_reads_it(shell, device):
    source = f"""
    import copy, pickle
    for read in {READS!r}:
        output = (data(1) * 2).sin()
        node, output = output.grad_fn, chain(output, 4)
        with recomputes(1):
            saved = node._saved_self
            exec(read)
        backward(output)
    """
    run(shell, source)


def test_hooks_and_functions_run_once_and_see_the_same(shell, device):
    source = """
    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            print("forward")
            context.save_for_backward(x)
            return x * 2
        @staticmethod
        def backward(context, gradient):
            show(*context.saved_tensors)
            return gradient * 2
    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            print(function.__name__)
            return function(*arguments, **(options or {}))
    layer = nn.GELU()
    layer.register_forward_hook(lambda _, inputs, output: show(output))
    with recomputes(4):
        hidden = chain(layer(Noisy.apply(chain(data(1), 3))), 3)
        hidden.register_hook(show)
        output = chain(hidden, 3)
        del hidden
        with Watcher(), torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
            output.sum().backward()
    """
    run(shell, "    import torch.utils.flop_counter" + source)


def test_a_graph_may_be_run_twice_differentiated_or_kept_across_steps(shell, device):
    source = """
    first, second = chain(data(1), 6).sin(), chain(data(1), 6).cos()
    with recomputes(4):
        backward(first, retain_graph=True), backward(first)
    step(0.25)
    with recomputes(4):
        (slope,) = torch.autograd.grad(second.sum(), WEIGHT, create_graph=True)
        backward(slope)
    """
    run(shell, source)


SETTINGS = [
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cudnn.allow_tf32 = False",
    "torch.backends.mkldnn.enabled = False",
    "torch.set_num_threads(2)",
    "torch.set_flush_denormal(True)",
    "torch.set_default_dtype(torch.float64)",
]


def test_settings_may_change_between_the_forward_and_the_backward_pass(shell, device):
    source = f"""
    matrix, kernel = torch.randn(512, 512, device=device), torch.randn(8, 8, 3, 3, device=device)
    for setting in {SETTINGS!r}:
        hidden = (data(1).view(512, 512) @ matrix / 20).sin()
        output = chain(F.conv2d(hidden.view(2, 8, 128, 128), kernel).sin() * torch.arange(126, device=device).sqrt(), 2)
        del hidden
        with recomputes(1):
            exec(setting)
        backward(output)
    """
    run(shell, source)


@pytest.mark.parametrize("call", ["ctypes.CDLL('./extension.so')", "torch.autograd._enable_record_function(False)"])
def test_nothing_stays_dropped_once_a_write_could_go_unseen(shell, device, call):
    libraries = os.path.join(os.path.dirname(torch.__file__), "lib")
    shell.call("g++", "-shared", "-o", "extension.so", "-Wl,--no-as-needed", f"-L{libraries}", "-lc10")
    source = f"""
    import ctypes
    output = chain(data(1), 6)
    with recomputes(0, 0):
        ctypes.CDLL("libm.so.6")
    with recomputes(4):
        {call}
    with recomputes(0, 0):
        backward(chain(output, 6))
        torch.autograd._enable_record_function(True)
        step(1), step(1)
    """
    run(shell, source)


def test_a_kernel_that_the_program_has_registered_runs_once(shell, device):
    source = """
    library = torch.library.Library("aten", "IMPL")
    library.impl("tan", lambda x: print("tan") or x.sin() / x.cos(), device.upper())
    with recomputes(2):
        backward(chain(data(1).tanh().tan(), 4))
    """
    run(shell, source)


def test_autocast_accumulation_and_checkpoints(shell, device):
    source = """
    from torch.utils.checkpoint import checkpoint
    layers = [nn.TransformerEncoderLayer(64, 4, 128, p, batch_first=True, device=device) for p in (0, 0.1, 0, 0.1)]
    optimizer = torch.optim.AdamW(nn.ModuleList(layers).parameters())
    for _ in range(3):
        for _ in range(2):
            with recomputes(1):
                with torch.autocast(device, torch.bfloat16):
                    hidden = layers[1](layers[0](data(0.25).view(16, 64, 64)))
                    hidden = checkpoint(layers[2], hidden, use_reentrant=True)
                    hidden = checkpoint(layers[3], hidden, use_reentrant=False)
                backward(hidden.float().sin())
        optimizer.step(), optimizer.zero_grad()
    show(*nn.ModuleList(layers).parameters())
    """
    run(shell, source)


def test_threads_may_want_the_same_dropped_tensors_at_once(shell, device):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    for _ in range(10):
        output = chain(data(0.5), 12)
        slope = lambda _: torch.autograd.grad(output.sum(), WEIGHT, retain_graph=True)[0]
        with recomputes(4), ThreadPoolExecutor(4) as pool:
            show(*pool.map(slope, range(4)))
        step(0.25)
    """
    run(shell, source)


def test_a_forked_child_restores_its_own(shell):
    source = """
    output = chain(data(1), 6)
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        with recomputes(4):
            backward(output)
        sys.stdout.flush()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    backward(output)
    """
    run(shell, source)


@pytest.mark.gpu
def test_another_stream_may_overwrite_an_input_that_a_queued_replay_reads(shell):
    source = """
    side = torch.cuda.Stream()
    for _ in range(3):
        table = torch.randn(MiB, device=device)
        output = chain(data() + table, 3)
        side.wait_stream(torch.cuda.current_stream())
        with recomputes(4):
            torch.cuda._sleep(200_000_000)
            output.sum().backward()
        with torch.cuda.stream(side):
            table.zero_()
        torch.cuda.synchronize()
        show(WEIGHT.grad)
    """
    run(shell, source)


@pytest.mark.gpu
def test_a_capture_may_begin_while_tensors_are_dropped(shell):
    source = """
    output, graph, static = chain(data(1), 6), torch.cuda.CUDAGraph(), torch.ones(4, device=device)
    with recomputes(4), torch.cuda.graph(graph):
        static.mul_(2)
    graph.replay(), backward(output), show(static)
    with recomputes(0, 0):
        step(1)
    """
    run(shell, source)
