"""Weights that are mapped from a file count as the CPU's live memory, once, for as long as they live."""

from conftest import needs

needs("safetensors")

# Three weights of 4 MiB in each format, and 12 MiB of raw bytes.
FILES = """
from safetensors import safe_open
from safetensors.torch import load_file, save_file
def write():
    state = {f"{layer}.weight": torch.frombuffer(bytearray([60]) * 4 * MiB, dtype=torch.float) for layer in range(3)}
    state = {name: weight.view(1024, 1024) for name, weight in state.items()}
    save_file(state, "w.safetensors"), torch.save(state, "w.pt")
    with open("raw", "wb") as file:
        file.write(bytes(12 * MiB))
write()
def layers():
    return nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(3)))
def mapped_model():
    with torch.device("meta"):
        model = layers()
    model.load_state_dict(load_file("w.safetensors"), assign=True)
    return model
def opened():
    with safe_open("w.safetensors", "pt") as file:
        return [file.get_slice(name)[...] for name in file.keys()]
WAYS = [
    opened,
    mapped_model,
    lambda: load_file("w.safetensors"),
    lambda: torch.load("w.pt", mmap=True),
    lambda: torch.from_file("raw", size=3 * MiB),
    lambda: torch.UntypedStorage.from_file("raw", False, 12 * MiB),
    lambda: torch.UntypedStorage.from_file("w.safetensors", shared=False, nbytes=12 * MiB),
    lambda: torch.FloatStorage.from_file("raw", False, 3 * MiB),
]
def live():
    return figures()["live_bytes"]
"""


def test_each_way_of_mapping_counts_once_until_it_is_freed(shell):
    source = """
for way in WAYS:
    with elbowroom.measure() as measured:
        kept = way()
    gc.collect()
    found = elbowroom.holders()
    assert measured.net_bytes == measured.peak_bytes == live() == found.live_bytes == 12 * MiB, (way, measured, found)
    assert all(row.path.startswith("kept") for row in found) and found.outside == [], found
    assert found[0].origin.name == "script.py"
    reserved = figures()["reserved_bytes"]
    del kept
    assert (live(), figures()["reserved_bytes"]) == (0, reserved - 12 * MiB)
"""
    shell.run(FILES + source, "--origins")


def test_what_does_not_fit_raises_and_leaves_nothing_counted(shell):
    source = """
for way in WAYS:
    with pytest.raises(torch.OutOfMemoryError, match="budget is 10.0 MiB"):
        way()
    gc.collect()
    assert live() == 0
elbowroom.install(budget="14MiB")
block(10)  # Its pages are idle now.
gc.disable()
for way in WAYS:
    garbage = [way()]
    garbage.append(garbage)
    with pytest.raises(torch.OutOfMemoryError, match="garbage"):
        block(4)
    del garbage
assert figures()["peak_reserved_bytes"] <= 14 * MiB
"""
    shell.run(FILES + source, "--budget=10MiB", "--spill=off")


def test_only_the_tensors_taken_from_a_file_count(shell):
    source = """
with safe_open("w.safetensors", "pt") as file:
    assert elbowroom.stats()["devices"] == [] or live() == 0
    first, again = file.get_tensor("0.weight"), file.get_tensor("0.weight")
    assert first.data_ptr() == again.data_ptr() and live() == elbowroom.holders().live_bytes == 4 * MiB
    del first
    assert live() == 4 * MiB
    again.share_memory_()
    assert live() == 0 and holds(again.view(torch.uint8), 60)
    halves = [file.get_tensor(name).half() for name in file.keys()]
assert live() == 6 * MiB
"""
    shell.run(FILES + source, "--budget=10MiB", "--spill=off")


def test_with_spilling_a_mapped_model_trains_to_the_same_bits_within_the_budget(shell):
    source = """
torch.manual_seed(0)
model, inputs = mapped_model(), torch.rand(256, 1024)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for _ in range(4):
    model(inputs).sin().mean().backward()
    optimizer.step(), optimizer.zero_grad()
print([weight.double().sum().item() for weight in model.parameters()])
if "ELBOWROOM" in os.environ:
    assert figures()["peak_reserved_bytes"] <= 8 * MiB and figures()["spilled_bytes"] >= 4 * MiB
    del model, inputs, optimizer
    gc.collect()
    assert live() == figures()["spilled_bytes"] == 0
"""
    ours = shell.run(FILES + source, "--budget=8MiB")
    assert ours.stdout == shell.python(FILES + source).stdout and "spilling to disk has started" in ours.stderr


def test_mapped_weights_spill_before_other_tensors_and_keep_to_the_spill_limit(shell):
    source = """
model, other = mapped_model(), block(4)
assert (figures()["spilled_bytes"], figures()["overflow_bytes"]) == (8 * MiB, 0)
for way in (mapped_model, lambda: block(10)):
    with pytest.raises(torch.OutOfMemoryError):
        way()
assert figures()["peak_spilled_bytes"] <= 10 * MiB
"""
    shell.run(FILES + source, "--budget=8MiB", "--spill=10MiB")


def test_loads_own_mapping_shared_memory_and_token_files_do_not_count(shell):
    source = """
import numpy as np
model = layers()
for name in ("w.pt", "w.safetensors"):
    elbowroom.load(model, name)
assert figures()["peak_live_bytes"] < 13 * MiB and holds(model[2].weight.detach().view(torch.uint8), 60)
del model
texts = [np.memmap("raw", np.int16, "r"), torch.from_file("raw", shared=True, size=6 * MiB, dtype=torch.int16)]
stream = elbowroom.TokenStream(texts, 8, 2)
next(iter(stream))
batches = list(torch.utils.data.DataLoader(range(2), collate_fn=lambda _: block(4), num_workers=1))
part = batches[0].untyped_storage()[:MiB]
assert batches[0].is_shared() and live() < MiB
"""
    shell.run(FILES + source, "--budget=16MiB", "--spill=off")


def test_a_mapped_storage_behaves_as_stocks(shell):
    source = """
import copy
def scripted(name: str):
    return torch.from_file(name, False, 4)
print(torch.jit._script.script(scripted)("raw"))
for shared in (False, True):
    tensor = torch.from_file("raw", shared, 8)
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    print(tensor.is_shared(), storage.filename, storage.resizable(), storage[3], storage[2:6].tolist())
    print(tensor.share_memory_().data_ptr() == address, copy.deepcopy(tensor), tensor.add_(1))
print(torch.from_file("raw", size=8), torch.from_file("raw", size=0))
weight = load_file("w.safetensors")["0.weight"]
print(weight.is_shared(), weight.untyped_storage().resizable(), weight.mul_(2).sum())
del tensor, storage, weight
print([line for line in open("/proc/self/maps") if os.getcwd() in line])
"""
    assert shell.run(FILES + source).stdout == shell.python(FILES + source).stdout


def test_with_no_install_they_are_listed_once_and_their_frees_are_measured(shell):
    source = """
for way in WAYS:
    kept = way()
    gc.collect()
    found = elbowroom.holders()
    assert found.live_bytes == 12 * MiB and all(row.path.startswith("kept") for row in found), (way, found)
part = kept.untyped()[MiB : 2 * MiB]
assert elbowroom.holders().live_bytes == 12 * MiB
del kept, part
earlier, file = [mapped_model(), WAYS[3](), WAYS[4]()], safe_open("w.safetensors", "pt")
gc.collect()
with elbowroom.measure() as measured:
    weight = file.get_tensor("1.weight")
    assert sum(row.live_bytes for row in elbowroom.holders().outside) == 36 * MiB
    del earlier
assert (measured.peak_bytes, measured.net_bytes) == (4 * MiB, -32 * MiB)
"""
    shell.python(FILES + source)


def test_a_recording_has_them_with_their_line(shell):
    source = """
earlier = WAYS[4]()
with elbowroom.record("run.elbow"):
    for _ in range(2):
        load_file("w.safetensors", "cpu")
found = elbowroom.report("run.elbow")
lines = {row["name"]: row["live_bytes"] for row in found.to_dict()["inputs"][0]["devices"][0]["peak"]["by_line"]}
line = f"script.py:{line_of('load_file(')}"
assert found.peak_live_bytes == 24 * MiB and [size for name, size in lines.items() if line in str(name)] == [12 * MiB]
"""
    shell.run(FILES + source)


def test_the_pytest_limit_counts_them(shell):
    source = """
@pytest.mark.memory(limit="8MiB")
def test_model():
    weights = load_file("w.safetensors")
with open("pytest.ini", "w"):
    pass
if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-p", "no:cacheprovider"]))
"""
    output = shell.python(FILES + source, code=1).stdout
    assert "peaked at 12.0 MiB, over the limit of 8.0 MiB" in output and "weights" in output


def test_a_pretrained_model_that_does_not_fit_raises(shell):
    needs("transformers")
    source = """
from transformers import GPT2Config, GPT2LMHeadModel
GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=2, vocab_size=50, n_positions=8)).save_pretrained("gpt")
elbowroom.install(budget="8MiB", spill="off")
with pytest.raises(torch.OutOfMemoryError):
    GPT2LMHeadModel.from_pretrained("gpt")
elbowroom.install(spill="auto")
model = GPT2LMHeadModel.from_pretrained("gpt")
model(torch.tensor([[1, 2]]))
gc.collect()
found = elbowroom.holders()
assert found.live_bytes == figures()["live_bytes"] == sum(weight.nbytes for weight in model.parameters()), found
"""
    shell.python(source)


def test_copies_that_torch_makes_without_its_allocator_count_too(shell):
    source = """
    import copy, pickle
    kept = block(16, 3)
    copies = [copy.deepcopy(kept), pickle.loads(pickle.dumps(kept))]
    assert figures()["live_bytes"] == 48 * MiB and all(holds(tensor, 3) for tensor in copies)
    assert list(torch.UntypedStorage([1, 2])) == [1, 2] and torch.UntypedStorage(9, device="meta").device.type == "meta"
    for make in (lambda: torch.UntypedStorage(20 * MiB), lambda: torch.UntypedStorage().resize_(20 * MiB)):
        with pytest.raises(torch.OutOfMemoryError):
            make()
    """
    shell.run(source, "--budget=64MiB", "--spill=off")
