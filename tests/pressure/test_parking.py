import pytest


def test_a_parked_model_frees_the_device_and_trains_on_as_before(shell, device):
    source = """
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(4))).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    def step():
        model(torch.randn(8, 1500, device=device)).square().mean().backward()
        optimizer.step()
    step()
    for objects in [(model, optimizer), ()] * bool(elbowroom.stats()["devices"]):
        addresses, live = [parameter.data_ptr() for parameter in model.parameters()], figures()["live_bytes"]
        parked = elbowroom.park(*objects)
        assert parked.moved_bytes == figures()["spilled_bytes"] > 120 * MiB and figures()["live_bytes"] == live
        assert figures()["reserved_bytes"] <= (live - parked.moved_bytes + 16 * MiB if objects else 0)
        time.sleep(0.3)
        assert elbowroom.resume(*objects) == (parked.moved_bytes, 0, ()) and figures()["spilled_bytes"] == 0
        assert addresses == [parameter.data_ptr() for parameter in model.parameters()]
    step()
    print(sum(parameter.double().sum().item() for parameter in model.parameters()).hex())
    """
    result = shell.run(source)
    assert result.stdout == shell.python(source).stdout and "warning" not in result.stderr


def test_what_cannot_move_is_reported(shell, device):
    source = """
    early = block(6)
    elbowroom.install(budget="64MiB", spill="off")
    named, neighbour = block(9, 2), block(1, 3)
    parked = elbowroom.park([early, {"key": named}])
    assert parked[:2] == (8 * MiB, 7 * MiB) and "shares pages" in str(parked) and "older" in str(parked)
    assert str(parked._replace(left_bytes=496)).startswith("moved 8.0 MiB; 496 bytes stayed")
    named += 1
    ballast = block((64 * MiB - figures()["reserved_bytes"]) / MiB - 2)
    resumed = elbowroom.resume(named)
    del ballast
    assert resumed.left_bytes > 0 and "no room" in str(resumed) and holds(named, 3) and holds(neighbour, 3)
    with pytest.raises(TypeError, match="cannot move a str"):
        elbowroom.park("model")
    """
    shell.python(source)


def test_parking_needs_the_allocator(shell):
    shell.python("with pytest.raises(RuntimeError, match='install'): elbowroom.park()")


def test_parked_tensors_stay_parked_while_others_move_back(shell, device):
    source = """
    parked = block(20)
    elbowroom.park(parked)
    ballast, spilled = block(60), block(30)
    del ballast
    deadline = time.monotonic() + 60
    while figures()["spilled_bytes"] > 20 * MiB and time.monotonic() < deadline:
        time.sleep(0.01)
    time.sleep(0.3)
    assert figures()["spilled_bytes"] == 20 * MiB
    """
    shell.run(source, "--budget=64MiB")


@pytest.mark.gpu
def test_a_captured_graph_survives_and_a_capture_refuses(shell):
    shell.run("""
    source, graph = block(50, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = source + 1
        with pytest.raises(RuntimeError, match="capture"):
            elbowroom.park()
    assert elbowroom.park().left_bytes >= 50 * MiB
    for value in (5, 8):
        source.fill_(value)
        graph.replay()
        assert holds(result, value + 1)
        elbowroom.resume()
    """)


@pytest.mark.gpu
def test_a_move_larger_than_its_scratch_addresses_keeps_the_contents(shell):
    shell.run("""
    blocks = [block(250 + value, value) for value in range(20)]
    for _ in range(2):
        assert elbowroom.park(blocks).left_bytes == 0
        assert all(holds(tensor, value) for value, tensor in enumerate(blocks))
        assert elbowroom.resume(blocks).left_bytes == 0
        assert all(holds(tensor, value) for value, tensor in enumerate(blocks))
    """)
