"""The registry lists every patch, and its probes tell a patch that works from one that does not."""


def test_install_changes_nothing_in_torch_that_is_not_listed(shell):
    shell.python("""
    import torch.utils.checkpoint
    from elbowroom._patches.registry import PATCHES
    places = {name: module for name, module in sys.modules.items() if name.partition(".")[0] == "torch"}
    classes = ["Tensor", "UntypedStorage", "OutOfMemoryError", "nn.Module", "nn.Parameter", "optim.Optimizer"]
    places |= {f"torch.{name}": eval(f"torch.{name}") for name in classes}
    if hasattr(torch._C, "_cudart"):
        places["torch._C._cudart"] = torch._C._cudart
    def functions():
        items = ((place, *item) for place, owner in places.items() for item in list(vars(owner).items()))
        return {f"{place}.{name}": value for place, name, value in items if callable(value)}
    before = functions()
    elbowroom.install()
    changed = {name for name, value in functions().items() if before.get(name) is not value}
    assert "torch.from_file" in changed and not changed - {name for patch in PATCHES for name in patch.targets}, changed
    """)


def test_a_probe_fails_when_its_patch_is_undone(shell):
    shell.python("""
    from elbowroom._patches.registry import PATCHES
    failing = lambda: {patch.name for patch in PATCHES if patch.check()["works"] is False}
    originals = torch.autograd._engine_run_backward, torch.from_file
    elbowroom.install()
    torch.autograd._engine_run_backward, torch.from_file = originals
    del torch.OutOfMemoryError.__str__, torch.UntypedStorage.__new__
    assert failing() == {"backward", "mmap", "oom text", "storages"}
    """)


def test_without_the_backward_patch_a_job_spills_and_is_correct(shell):
    shell.python("""
    def gradient():
        hidden = weight = torch.linspace(0, 1, MiB // 4, requires_grad=True)
        for _ in range(24):
            hidden = hidden.sin()
        hidden.sum().backward()
        return weight.grad.tolist()
    expected, run = gradient(), vars(torch.autograd).pop("_engine_run_backward")
    elbowroom.install(budget="16MiB")
    torch.autograd._engine_run_backward = run
    assert gradient() == gradient() == expected and figures()["peak_spilled_bytes"] > 0
    """)


def test_a_sent_handle_installs_elbowroom_in_the_receiver_first(shell):
    """With a stand-in for torch's reducer. allocator/test_sharing.py sends real tensors, on a GPU."""
    shell.python("""
    from multiprocessing.reduction import ForkingPickler
    def rebuild(*parts):
        return parts, elbowroom._native.serves("cpu")
    ForkingPickler.register(torch.Tensor, lambda _: (rebuild, (b"stock", (1, b"elbowroom handle"))))
    reader, writer = os.pipe()
    if os.fork() == 0:
        elbowroom.install()
        torch.Tensor.is_cuda = True
        os.write(writer, ForkingPickler.dumps(torch.ones(1)))
        os._exit(0)
    os.close(writer)
    assert ForkingPickler.loads(os.read(reader, 4096)) == ((b"stock", (1, b"elbowroom handle")), True)
    """)
