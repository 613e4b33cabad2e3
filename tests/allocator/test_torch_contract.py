"""What PyTorch's own tests ask of a CUDA allocator. Each runs on the stock allocator too, to show that it is asked."""

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture
def both(shell):
    return lambda source, **options: [shell.python(source, **options), shell.run(source, **options)]


def test_absurd_and_empty_requests(both):
    both("""
    kept = block(1, 3)
    for size in (2**42, 2**59, 2**62):
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate"):
            torch.empty(size, dtype=torch.uint8, device=device)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    empty = block(0)
    empty.record_stream(torch.cuda.Stream())
    assert empty.data_ptr() == 0 and torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert holds(kept, 3) and all(block(size / MiB).data_ptr() % 512 == 0 for size in (1, 513, 3 * MiB + 1))
    """)


def test_statistics_agree_with_the_snapshot_through_a_random_history(both):
    both("""
    import random
    random.seed(0)
    cuda, tensors, streams = torch.cuda, [], [torch.cuda.current_stream(), torch.cuda.Stream()]
    for _ in range(400):
        choice = random.random()
        if choice < 0.5:
            with cuda.stream(random.choice(streams)):
                tensors.append(block(2 ** random.uniform(-12, 6)))
        elif choice < 0.9 and tensors:
            tensors.pop(random.randrange(len(tensors))).record_stream(random.choice(streams))
        elif choice < 0.95:
            before = cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.max_memory_reserved()
            cuda.empty_cache()
            assert before == (cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.max_memory_reserved())
        else:
            cuda.reset_peak_memory_stats()
            assert cuda.max_memory_allocated() == cuda.memory_allocated()
            assert cuda.max_memory_reserved() == cuda.memory_reserved()
        stats, segments = cuda.memory_stats(), cuda.memory_snapshot()
        for name, key in [("reserved", "total"), ("allocated", "allocated"), ("active", "active")]:
            assert stats[f"{name}_bytes.all.current"] == sum(segment[f"{key}_size"] for segment in segments), name
        for name in "allocation allocated_bytes reserved_bytes requested_bytes active active_bytes segment".split():
            keys = ("current", "peak", "allocated", "freed")
            current, peak, added, freed = (stats[f"{name}.all.{key}"] for key in keys)
            assert current == added - freed <= peak, name
            assert current == stats[f"{name}.small_pool.current"] + stats[f"{name}.large_pool.current"], name
        assert stats["allocation.all.current"] == len(tensors)
    assert torch.accelerator.memory_stats()["allocated_bytes.all.current"] == cuda.memory_allocated()
    tensors.clear()
    cuda.empty_cache()
    assert cuda.memory_reserved() == 0
    """)


def test_a_memory_fraction_is_a_hard_limit_that_cached_memory_does_not_use_up(both):
    both("""
    for fraction in (0.0, 0.37, 1.0):
        torch.cuda.set_per_process_memory_fraction(fraction)
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    torch.cuda.set_per_process_memory_fraction(120.5 * MiB / torch.cuda.mem_get_info()[1])
    thirds = [block(40) for _ in range(3)]
    with pytest.raises(torch.OutOfMemoryError):
        block(40)
    del thirds
    side = torch.cuda.Stream()
    for _ in range(10):
        with torch.cuda.stream(side):
            whole = block(120)
        whole.record_stream(torch.cuda.current_stream())
        torch.cuda._sleep(10_000_000)
        del whole
    """)


def test_a_recorded_view_keeps_its_whole_block_from_reuse(both):
    both("""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        base = block(1)
    address, view = base.data_ptr(), base[1000:]
    torch.cuda._sleep(500_000_000)
    view.record_stream(main)
    del base, view
    with torch.cuda.stream(side):
        assert torch.empty(MiB, dtype=torch.uint8, device=device).data_ptr() != address
    assert torch.cuda.memory_stats()["active_bytes.all.current"] == MiB
    """)


def test_caching_can_be_switched_off_and_on_around_live_tensors(both):
    both("""
    cuda = torch.cuda
    cached = block(3, 1)
    with cuda.use_mem_pool(pool := cuda.MemPool()):
        pooled = [block(0.1, 2), block(0.1, 2)]
    cuda.caching_allocator_enable(False)
    before = cuda.memory_stats()["requested_bytes.all.allocated"]
    uncached = block(3, 3)
    cuda.caching_allocator_delete(cuda.caching_allocator_alloc(MiB))
    assert cuda.memory_stats()["requested_bytes.all.allocated"] == before
    del cached, pooled[0]
    cuda.caching_allocator_enable(True)
    assert cuda.memory_stats()["allocation.all.current"] == 1 and holds(uncached, 3) and holds(pooled[0], 2)
    del uncached, pooled, pool
    cuda.empty_cache()
    assert cuda.memory_reserved() == 0
    """)
    source = "assert holds(block(3), 1) and torch.cuda.max_memory_reserved() == 0"
    both(source, env={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"})


def test_the_stock_allocators_settings_are_accepted(both):
    source = """
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True,garbage_collection_threshold:0.5")
    graph, source = torch.cuda.CUDAGraph(), block(40)
    with torch.cuda.graph(graph):
        result = source + 1
    graph.replay()
    assert holds(result, 2)
    """
    both(source, env={"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:40,roundup_power2_divisions:4"})


def test_a_pool_counts_its_users_keeps_to_its_thread_and_outlives_its_object(both):
    both("""
    pool, others = torch.cuda.MemPool(), []
    assert pool.use_count() == 1
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        halves = [block(1, 5), block(1, 5)]
        thread = threading.Thread(target=lambda: others.append(block(30)))
        thread.start(), thread.join()
        with torch.cuda.use_mem_pool(inner := torch.cuda.MemPool()):
            nested = block(30)
    assert pool.use_count() == 1 and [segment["total_size"] for segment in pool.snapshot()] == [2 * MiB]
    assert [segment["address"] for segment in inner.snapshot()] == [nested.data_ptr()]
    del pool, inner
    assert holds(halves[1], 5)
    del halves, nested, others
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    """)


def test_graphs_share_a_pool_and_a_failed_capture_leaves_the_allocator_usable(both):
    both("""
    source, first, second = block(20), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        middle = (source + 1) * 2
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.graph(second, pool=first.pool()):
        result = middle + 1
    assert torch.cuda.memory_reserved() <= reserved
    source.fill_(2)
    first.replay(), second.replay()
    assert holds(result, 7)
    with pytest.raises(torch.OutOfMemoryError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        source + 1, torch.empty(2**42, dtype=torch.uint8, device=device)
    first.replay(), second.replay()
    assert holds(result, 7) and holds(block(50, 4), 4)
    """)


def test_a_capture_survives_another_threads_allocations(both):
    both("""
    source, graph, made = block(1), torch.cuda.CUDAGraph(), []
    def allocate():
        with torch.cuda.stream(torch.cuda.Stream()):
            made.append(block(300, 2))
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = source + 1
        thread = threading.Thread(target=allocate)
        thread.start(), thread.join()
    torch.cuda.synchronize()
    graph.replay()
    assert holds(result, 2) and holds(made[0], 2)
    """)


def test_history_has_stacks_and_the_failure_that_observers_hear_of_once(both):
    both("""
    torch.cuda.memory._record_memory_history(stacks="python")
    seen = []
    observer = lambda device, size, *_: seen.append((size, torch.cuda.memory._snapshot()))
    torch._C._cuda_attach_out_of_memory_observer(observer)
    kept = block(3)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**42, dtype=torch.uint8, device=device)
    ((size, snapshot),) = seen
    assert size == 2**42 and torch.cuda.memory_stats()["num_ooms"] == 1
    assert "oom" in [entry["action"] for entry in snapshot["device_traces"][0]]
    blocks = {entry["address"]: entry for segment in snapshot["segments"] for entry in segment["blocks"]}
    assert blocks[kept.data_ptr()]["frames"][0]["name"] == "block"
    from torch.cuda._memory_viz import segment_plot, segsum, trace_plot
    assert all(draw(snapshot) for draw in (segment_plot, segsum, trace_plot))
    block(1)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    assert [entry["action"] for entry in trace if entry["size"] == MiB] == ["alloc", "free_requested", "free_completed"]
    """)


def test_storage_is_resized_copied_lazily_and_pinned_in_place(both):
    both("""
    tensor = block(10, 6)
    storage, before = tensor.untyped_storage(), torch.cuda.memory_allocated()
    lazy = tensor._lazy_clone()
    lazy += 1
    assert holds(tensor, 6) and holds(lazy, 7)
    del lazy
    storage.resize_(30 * MiB)
    assert holds(tensor, 6)
    storage.resize_(0)
    assert torch.cuda.memory_allocated() == before - 10 * MiB
    host = torch.ones(1000)
    assert torch.cuda.cudart().cudaHostRegister(host.data_ptr(), 4000, 0) == 0 and host.is_pinned()
    """)
