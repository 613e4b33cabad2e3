"""However a streamed weight is written, no later product reads a copy from before the write."""

import sysconfig
import textwrap
from pathlib import Path

import pytest
import torch
from streaming_helpers import streams_the_same

# Comes after a definition of `write(layer)`. Whichever weights have been fetched ahead, a write follows.
PASSES = """
def write_all():
    with torch.no_grad():
        for layer in model:
            write(layer)
infer(model)
for stop in (0, 3, 6, 9, 12, 15):
    with torch.no_grad():
        x, before = model[:stop](batch()), staged()
        write_all()
        show(model[stop:](x))
    infer(model, 2)
    assert staged() > before or not is_managed
"""
MODEL = """
model = layers()
new = lambda *shape: torch.randn(shape or (1024, 1024), device=device).div_(32)
"""


def writes_are_seen(shell, source, model=MODEL, **options):
    streams_the_same(shell, "".join(map(textwrap.dedent, (model, source, PASSES))), **options)


WRITES = {
    "in_place": "layer.weight.neg_()",
    "data_in_place": "layer.weight.data.neg_()",
    "data_assigned": "layer.weight.data = new()",
    "new_parameter": "layer.weight = nn.Parameter(new())",
    "swap_tensors": "torch.utils.swap_tensors(layer.weight, nn.Parameter(new()))",
    "lora_merge": "layer.weight.data += new(1024, 4) @ new(4, 1024)",
    "lora_merge_in_one_product": "layer.weight.addmm_(new(1024, 4), new(4, 1024))",
    "load_state_dict": "layer.load_state_dict({'weight': new(), 'bias': new(1024)})",
    "initialiser": "nn.init.uniform_(layer.weight, -0.03, 0.03)",
    "row_of_a_view": "layer.weight.t()[1000].neg_()",
    "view_of_another_type": "layer.weight.data.view(torch.uint8)[:, 2::4].bitwise_xor_(64)",
    "indexing": "layer.weight[torch.tensor([5, 900], device=device)] = new(2, 1024)",
    "out": "torch.neg(layer.weight, out=layer.weight.data)",
    "out_of_a_product": "torch.matmul(new(1024, 64), new(64, 1024), out=layer.weight.data)",
    "foreach": "torch._foreach_neg_([layer.bias, layer.weight])",
    "embedding_with_max_norm": "F.embedding(torch.randint(1024, (64,), device=device), layer.weight, max_norm=0.1)",
    "batch_norm_statistics": "F.batch_norm(new(4, 1024), layer.weight[0], new(1024).abs(), training=True)",
    "storage_byteswap": "layer.weight.data.view(torch.int32).bitwise_and_(0x3C00003C), layer(batch()), "
    "device == 'cpu' and layer.weight.untyped_storage().byteswap(torch.float32)",
    "with_the_seam_off": "(switch := torch.autograd._enable_record_function)(False), layer.weight.neg_(), switch(True)",
    "storage_copy": "layer.weight.untyped_storage().copy_(new().untyped_storage())",
    "storage_fill": "layer.weight.untyped_storage()[4096:8192].fill_(int(torch.randint(50, 60, ())))",
    "storage_item": "layer.weight.untyped_storage()[3] = int(torch.randint(55, 64, ()))",
    "storage_resize": "layer.weight.untyped_storage().resize_(0).resize_(4 * MiB), layer.weight.copy_(new())",
    "tensor_set_on_the_storage": "new(1).set_(layer.weight.untyped_storage()).neg_()",
}


@pytest.mark.parametrize("way", WRITES)
def test_a_write_through_torch(shell, device, way):
    writes_are_seen(shell, f"def write(layer): {WRITES[way]}")


def test_a_write_by_a_hook_just_before_the_product(shell, device):
    source = """
    model = layers()
    infer(model)
    def negate(layer, _):
        layer.weight.data.neg_()
    for layer in model:
        layer.register_forward_pre_hook(negate)
    infer(model)
    """
    streams_the_same(shell, source)


def test_a_write_by_another_thread(shell, device):
    source = """
    from concurrent.futures import ThreadPoolExecutor
    pool = ThreadPoolExecutor(1)
    def write(layer):
        pool.submit(layer.weight.data.neg_).result()
    """
    writes_are_seen(shell, source)


def test_a_read_that_races_with_a_write_leaves_no_copy_behind(shell, device):
    source = """
    model, side = layers().requires_grad_(False), device == "cuda" and torch.cuda.Stream()
    infer(model)
    x = batch()
    def write(weight):
        with torch.cuda.stream(side or None):
            side and torch.cuda._sleep(30_000_000)
            weight.normal_(0, 0.03, generator=torch.Generator(device).manual_seed(0))
    for layer in model:
        side and torch.cuda.synchronize()
        (writer := threading.Thread(target=write, args=(layer.weight,))).start()
        while writer.is_alive() or (side and not side.query()):
            layer(x)
        show(layer(x))
    """
    streams_the_same(shell, source)


# Sets the first rows to a value that changes each time, with no operator.
FILL = """
import ctypes, itertools
values = itertools.cycle(range(50, 61))
def fill(address):
    if device == "cpu":
        ctypes.memset(address, next(values), 64 << 10)
    else:
        driver = ctypes.CDLL("libcuda.so.1")
        assert driver.cuMemsetD8_v2(ctypes.c_uint64(address), next(values), ctypes.c_size_t(64 << 10)) == 0
def address_in(capsule):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return ctypes.c_uint64.from_address(tensor).value
"""
# How to take each, and how to write through it.
EXPORTS = {
    "pointer": ("weight.data_ptr()", "fill(export)"),
    "storage_pointer": ("weight.untyped_storage().data_ptr()", "fill(export)"),
    "pointer_taken_by_torch": ("torch.utils._pytree.tree_map(torch.Tensor.data_ptr, weight)", "fill(export)"),
    "private_address": ("torch._C._data_address(weight)", "fill(export)"),
    "capsule": ("torch.utils.dlpack.to_dlpack(weight)", "fill(address_in(export))"),
    "tensor_from_dlpack": ("torch.from_dlpack(weight)", "export[512:].neg_()"),
    "array": (
        "weight.numpy() if device == 'cpu' else weight.__cuda_array_interface__",
        "export.__imul__(-1) if device == 'cpu' else fill(export['data'][0])",
    ),
}


@pytest.mark.parametrize("is_early", [True, False], ids=["before the pressure", "while streaming"])
@pytest.mark.parametrize("kind", EXPORTS)
def test_a_write_through_an_export(shell, device, kind, is_early):
    take, write = EXPORTS[kind]
    source = f"""
    model, exports = layers(4), {{}}
    def export_all():
        for layer in model:
            weight = layer.weight.detach()
            exports.setdefault(layer, {take})
    if {is_early}:
        export_all()
        assert not (is_managed and figures()["peak_spilled_bytes"])
    model += layers(12)
    if {is_early} and is_managed:
        # Exported weights never leave the device unasked.
        elbowroom.park(model[:4])
    infer(model)
    if not {is_early}:
        export_all()
    def write(layer):
        if (export := exports.get(layer)) is not None:
            {write}
    """
    writes_are_seen(shell, source, model=FILL)


def test_a_write_by_an_operator_whose_schema_does_not_say_so(shell, device):
    source = """
    library = torch.library.Library("own", "DEF")
    library.define("fill(Tensor weight) -> ()")
    library.impl("fill", lambda weight: fill(weight.data_ptr()), "CompositeExplicitAutograd")
    def write(layer):
        torch.ops.own.fill(layer.weight)
    """
    writes_are_seen(shell, source, model=MODEL + FILL)


# It takes the tensor's `_cdata`, since pybind11 and torch's Python headers take half a minute to compile.
EXTENSION = """
#include <Python.h>
#include <c10/core/TensorImpl.h>
#include <dlfcn.h>
static PyObject* fill(PyObject*, PyObject* address) {
  static int calls = 0;
  auto* tensor = static_cast<c10::TensorImpl*>(PyLong_AsVoidPtr(address));
  const unsigned char value = 50 + calls++ % 11;
  if (tensor->is_cpu()) {
    memset(tensor->mutable_data(), value, 64 << 10);
  } else {
    void* set = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuMemsetD8_v2");
    if (reinterpret_cast<int (*)(void*, unsigned char, size_t)>(set)(tensor->mutable_data(), value, 64 << 10)) abort();
  }
  Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"fill", fill, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "extension", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_extension() { return PyModule_Create(&module); }
"""


def test_a_write_by_an_extension_that_is_first_loaded_while_streaming(shell, device):
    root = Path(torch.__file__).parent
    includes = [f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}"]
    flags = ["-std=c++20", "-shared", "-fPIC", "-o", "extension.so", f"-L{root / 'lib'}", *includes]
    shell.call("c++", shell.write(EXTENSION, "extension.cpp"), *flags, "-lc10", "-ldl")
    source = """
    def write(layer):
        import extension
        extension.fill(layer.weight._cdata)
    """
    writes_are_seen(shell, source)


# Only `keep` is given the tensor that the others write to.
OPERATORS = """
#include <ATen/core/Tensor.h>
#include <ATen/record_function.h>
#include <torch/library.h>
static auto& kept = *new std::vector<at::Tensor>;
extern "C" void negate(int index) {
  for (int at = 0; at < 1 << 14; ++at) static_cast<float*>(kept[index].data_ptr())[at] *= -1;
}
extern "C" void negate_unrecorded(int index) {
  at::DisableRecordFunctionGuard guard;
  kept[index].neg_();
}
TORCH_LIBRARY(own, library) {
  library.def("keep", [](const at::Tensor& tensor) { kept.push_back(tensor); });
  library.def("negate", [](int64_t index) { negate(index); });
}
"""


@pytest.mark.parametrize("negate", ["torch.ops.own.negate", "library.negate", "library.negate_unrecorded"])
def test_a_write_by_an_extension_to_a_tensor_that_it_kept_from_before_the_pressure(shell, negate):
    root = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-o", "own.so", f"-L{root / 'lib'}", f"-I{root / 'include'}"]
    shell.call("c++", shell.write(OPERATORS, "own.cpp"), *flags, "-lc10", "-ltorch_cpu")
    source = f"""
    import ctypes
    library = ctypes.CDLL(os.path.abspath("own.so"))
    model = nn.Sequential()
    for _ in range(16):
        torch.ops.own.keep(model.append(Layer())[-1].weight.data)
    def write(layer):
        {negate}(list(model).index(layer))
    """
    writes_are_seen(shell, source, model="")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_write_by_a_compiled_function(shell, device, backend):
    source = f"""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    @torch.compile(backend="{backend}", fullgraph=True)
    def negate(weight):
        weight.neg_()
    def write(layer):
        negate(layer.weight)
    """
    writes_are_seen(shell, source, fresh=backend == "inductor")


@pytest.mark.gpu
def test_a_write_by_a_triton_kernel(shell):
    source = """
    import triton, triton.language as tl
    @triton.jit
    def negate(weight):
        at = weight + tl.program_id(0) * 1024 + tl.arange(0, 1024)
        tl.store(at, -tl.load(at))
    def write(layer):
        negate[(1024,)](layer.weight)
    """
    writes_are_seen(shell, source, fresh=True)


@pytest.mark.gpu
def test_a_write_on_a_side_stream_that_ends_long_after_it_is_queued(shell):
    source = """
    model, side = layers().requires_grad_(False), torch.cuda.Stream()
    infer(model)
    for stop in (3, 6, 9, 12, 15):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(100_000_000)
            for layer in model[stop:]:
                layer.weight.neg_()
        # These products run while the writes wait, and must not lead to copies of the later weights.
        x = model[:stop](batch())
        torch.cuda.current_stream().wait_stream(side)
        show(model[stop:](x))
        infer(model, 2)
    """
    streams_the_same(shell, source)


@pytest.mark.gpu
def test_products_on_two_streams_see_each_others_writes(shell):
    source = """
    model, streams = layers().requires_grad_(False), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for turn in range(6):
        streams[turn % 2].wait_stream(streams[1 - turn % 2])
        with torch.cuda.stream(streams[turn % 2]):
            infer(model, 3)
            torch.cuda._sleep(20_000_000)
            for layer in model:
                layer.weight.neg_()
    """
    streams_the_same(shell, source)


@pytest.mark.gpu
@pytest.mark.parametrize("is_early", [True, False], ids=["before the first pass", "while streaming"])
def test_a_write_by_a_cuda_graph(shell, is_early):
    source = f"""
    # A capture needs room on the device for the generator's state.
    room, model, graph = block(4), layers(), torch.cuda.CUDAGraph()
    if not {is_early}:
        infer(model)
    del room
    with torch.cuda.graph(graph):
        for layer in model:
            layer.weight.data.neg_()
    def write(layer):
        if layer is model[0]:
            graph.replay()
    """
    writes_are_seen(shell, source, model="")
