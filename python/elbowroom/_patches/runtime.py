"""Permanent patches, through which the allocator follows what the program does."""

from __future__ import annotations

import functools
import re
import sys

from elbowroom import _native
from elbowroom._patches import permanent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# Functions of `torch._C`, after which an operator may give other bits.
_NUMERIC_SETTERS = (
    r"_set_(cudnn|cublas|blas|mkldnn|onednn|nnpack|miopen|cpu_allow|fp32|float32|deterministic|sm_carveout)\w*"
    r"|_set_(sdp_use_fa3|default_dtype|default_tensor_type)|set_num_threads|set_flush_denormal"
    r"|_cuda_tunableop_(enable|tuning_enable|read_file)"
)
# Those that use a tensor's memory outside any operator, or send new tensors to another allocator.
_RAW_MEMORY_USERS = (
    r"_nccl_(all_\w+|broadcast|reduce\w*)|_broadcast\w*|_cuda_jiterator\w+|_gds_load_storage"
    r"|_cuda_(beginAllocate\w+|record_memory_history\w*|cudaCachingAllocator_enable)|_activate_gpu_trace"
)
# A process group's collectives are operators. Those of its backend, which a program can also call, are not.
_COLLECTIVES = r"_?(all_?(reduce|gather|to_?all)|broadcast|reduce|gather|scatter|send|recv)\w*"


@permanent
def review_after_backward(review: Callable[[bool], None]) -> None:
    import torch

    autograd: Any = torch.autograd
    run, current_task = autograd._engine_run_backward, torch._C._current_graph_task_id
    fake_mode = functools.partial(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.FAKE)
    autograd._engine_run_backward = _native.ReviewedBackward(run, review, current_task, fake_mode)


@permanent
def observe_native_methods() -> tuple[bool, bool]:
    """Returns whether it now sees raw pointers being taken, and whether it sees `Function.apply`."""
    import torch

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        sample = torch.empty(0, device="cpu")
        # A CUDA graph's replay and `torch.save` use memory without the GIL, and outside any operator.
        launchers = [torch.cuda.graphs.__file__, torch.serialization.__file__]
        # Later versions can launch a compiled kernel without asking Python for its arguments' addresses.
        return _native.watch_exports(sample, launchers, torch.__version__ < "2.12.0.dev0")


@permanent
def restore_before_unsafe_calls() -> bool:
    """Returns whether it sees them all."""
    import _ctypes
    import _imp

    import torch

    def named(pattern: str, owner: object = torch._C) -> list[Any]:
        return [function for name, function in vars(owner).items() if re.fullmatch(pattern, name)]

    native: Any = torch._C
    loaders = [_imp.create_dynamic, vars(_ctypes)["dlopen"]]
    others = [native._autograd._enable_record_function, native._dynamo.compiled_autograd.set_autograd_compiler]
    if torch.version.cuda is not None:
        others.append(native._CUDAGraph.capture_begin.__func__)
    if hasattr(native, "_distributed_c10d"):
        others += [method.__func__ for method in named(_COLLECTIVES, native._distributed_c10d.Backend)]
    return _native.restore_before(named(_NUMERIC_SETTERS), loaders, named(_RAW_MEMORY_USERS) + others)


@permanent
def note_pinned_memory() -> None:
    import torch

    runtime: Any = torch._C._cudart  # type: ignore[attr-defined]
    pin = runtime.cudaHostRegister

    @functools.wraps(pin)
    def note_and_pin(address: int, size: int, flags: int) -> Any:
        _native.note_registered(address, size)
        return pin(address, size, flags)

    runtime.cudaHostRegister = note_and_pin


@permanent
def note_checkpointed_inputs() -> None:
    import torch.utils.checkpoint

    module: Any = torch.utils.checkpoint
    save = module._make_saved_tensor

    def save_and_note(*args: Any, **kwargs: Any) -> Any:
        saved = save(*args, **kwargs)
        _native.note_saved_tensor(saved)
        return saved

    module._make_saved_tensor = save_and_note


@permanent
def complete_out_of_memory_message() -> None:
    import torch

    def message(error: RuntimeError) -> str:
        text = RuntimeError.__str__(error)
        try:
            return _native.complete_diagnosis(error, text) or text
        except KeyboardInterrupt:
            raise
        except BaseException:  # Even a panic must not hide the error.
            return text

    torch.OutOfMemoryError.__str__ = message  # type: ignore[method-assign, assignment]


@permanent
def limit_mem_get_info_to_budget() -> None:
    import torch

    runtime: Any = torch._C._cudart  # type: ignore[attr-defined]
    from_driver = runtime.cudaMemGetInfo

    def within_budget(device: int) -> tuple[int, int]:
        from elbowroom._frameworks.transformers import warmup

        free, total = from_driver(device)
        free, total = _native.within_budget(free, total, torch.cuda.memory_reserved(device))
        return free, warmup.total_to_report(total)

    runtime.cudaMemGetInfo = within_budget


@permanent
def call_when_process_group_changes(callback: Callable[[], None]) -> None:
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    set_group = c10d._update_default_pg

    @functools.wraps(set_group)
    def set_group_and_call(*args: Any, **kwargs: Any) -> None:
        set_group(*args, **kwargs)
        callback()

    c10d._update_default_pg = set_group_and_call
