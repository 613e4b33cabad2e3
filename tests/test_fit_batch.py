def test_it_finds_the_largest_batch_in_six_trials_and_leaves_nothing(shell, device):
    source = """
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU()))).to(device)
    tried = []
    def step(n):
        tried.append(n)
        model(torch.ones(n, 512, 256, device=device)).square().mean().backward()
    step(1), model.zero_grad(), tried.clear()
    live = figures()["live_bytes"]
    best = elbowroom.fit_batch(step)
    assert len(tried) <= 6, tried
    assert figures()["live_bytes"] == live and figures()["reserved_bytes"] <= live + 6 * MiB
    assert figures()["peak_spilled_bytes"] == 0
    with elbowroom.no_spill():
        step(best), model.zero_grad()
        with pytest.raises(torch.OutOfMemoryError):
            step(best + 1)
    """
    shell.run(source, "--budget=400MiB")


def test_the_edges(shell):
    shell.python("""
    with pytest.raises(TypeError, match="step is 64. Pass a function of the batch size"):
        elbowroom.fit_batch(64)
    assert not elbowroom._native.is_installed()
    with pytest.raises(ValueError, match="budget"):
        elbowroom.fit_batch(block)
    elbowroom.install(budget="64MiB")
    assert [elbowroom.fit_batch(block), elbowroom.fit_batch(lambda n: block(40 * n))] == [64, 1]
    assert elbowroom.fit_batch(block, largest=10) == 10
    with pytest.raises(torch.OutOfMemoryError, match=r"not even step\\(1\\)"):
        elbowroom.fit_batch(lambda n: block(70))
    scripted = torch.jit.CompilationUnit("def step(n: int):\\n  return torch.ones([n * 262144])\\n")
    assert elbowroom.fit_batch(scripted.step) == 64
    with pytest.raises(KeyError):
        elbowroom.fit_batch({}.__getitem__)
    assert holds(block(70, 2), 2), "spilling was left off"
    """)
