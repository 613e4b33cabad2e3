"""Looking at, moving and saving a model that FSDP has divided between two ranks."""

from conftest import needs


def test_both_kinds_of_fsdp(shell):
    shell.run("""
    import types, warnings
    from torch.distributed import fsdp, init_device_mesh, init_process_group
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    child = os.fork()
    rank = int(child == 0)
    init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)

    def trained(divide):
        model = divide(nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(4))))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(8, 1024)).sum().backward()
        optimizer.step()
        return model, optimizer

    # A trainer is known by its class's name alone, and importing a real one takes seconds.
    class Trainer:
        optimizer = None
    sys.modules["transformers.trainer"] = types.SimpleNamespace(Trainer=Trainer)

    def refuses_a_trainer_of(model, cause="this Trainer's model is divided among the ranks"):
        trainer = Trainer()
        trainer.model = model
        for write in (elbowroom.save, elbowroom.export):
            with pytest.raises(ValueError, match=f"{cause}.*Use torch.distributed.checkpoint"):
                write(trainer, "refused")
        assert not os.path.exists("refused")

    model, optimizer = trained(lambda model: fsdp.fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    rows = {(row.path, row.kind): row.live_bytes // MiB for row in elbowroom.holders()}
    assert rows["optimizer.state", "optimizer state"] == 16, rows
    assert rows["model", "parameters"] == rows["model", "gradients"] == 8, rows
    assert elbowroom.park(model, optimizer).moved_bytes >= 16 * MiB
    assert elbowroom.resume(model, optimizer).left_bytes == 0
    refuses_a_trainer_of(model)
    shard = model[0].weight.to_local().clone()
    with pytest.warns(RuntimeWarning, match="only this rank's shards"):
        elbowroom.save(model, f"{rank}.pt")
    optimizer.step()
    elbowroom.load(model, f"{rank}.pt")
    assert torch.equal(model[0].weight.to_local(), shard)

    model, optimizer = trained(lambda model: fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu")))
    assert elbowroom.purge(model).freed_bytes >= 8 * MiB
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert elbowroom.save(model, f"{rank}.pt").written_bytes >= 16 * MiB
    with pytest.warns(RuntimeWarning, match="only this rank's shards"):
        elbowroom.save(optimizer, f"{rank}.pt")
    refuses_a_trainer_of(model)
    next(model.parameters()).ds_id = 0
    refuses_a_trainer_of(model, "DeepSpeed has divided this model")
    with pytest.raises(ValueError, match="DeepSpeed"):
        elbowroom.export(model, "whole.pt")
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """)


def test_ranks_neither_overwrite_nor_load_each_others_shards(shell):
    shell.python("""
    import warnings
    from pathlib import Path
    from torch.distributed import barrier, fsdp, init_device_mesh, init_process_group
    from elbowroom._checkpoints import rank_exchange as ranks
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    child = os.fork()
    rank = int(child == 0)
    init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    def trained(divide):
        torch.manual_seed(0)
        model = divide(nn.Linear(4, 4, bias=False))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.rand(8, 4)).square().sum().backward()
        optimizer.step()
        return model, optimizer
    def refuses(act, obj, path, message):
        before = os.path.exists(path) and Path(path).read_bytes()
        with pytest.raises(ValueError, match=message):
            act(obj, path)
        assert before == (os.path.exists(path) and Path(path).read_bytes())

    model, optimizer = trained(lambda it: fsdp.fully_shard(it, mesh=init_device_mesh("cpu", (2,))))
    older = lambda **options: trained(lambda it: fsdp.FullyShardedDataParallel(it, device_id="cpu", **options))
    flat_model, flat_optimizer = older()
    objects = [model, optimizer, flat_optimizer, older(use_orig_params=True)[1]]
    for number, obj in enumerate(objects):
        refuses(elbowroom.save, obj, "one.pt", "would overwrite each other")
        mine, theirs = f"{number}-{rank}.pt", f"{number}-{1 - rank}.pt"
        assert elbowroom.save(obj, mine).written_bytes == os.path.getsize(mine)
        assert torch.load(mine).keys() == obj.state_dict().keys()
        barrier()
        refuses(elbowroom.load, obj, theirs, f"(shard|rank) {1 - rank} of 2.* (shard|rank) {rank} of 2")
        refuses(elbowroom.save, obj, theirs, f"holds the shards of rank {1 - rank}")
        elbowroom.load(obj, mine)

    # Files that torch.save wrote, and whole ones.
    torch.save(model.state_dict(), f"stock-{rank}.pt")
    elbowroom.save(whole := nn.Linear(4, 4, bias=False), f"whole-{rank}.pt")
    barrier()
    refuses(elbowroom.load, model, f"stock-{1 - rank}.pt", f"weight is shard {1 - rank} of 2 in the file")
    refuses(elbowroom.load, whole, f"stock-{rank}.pt", "in the file and whole on this rank")
    refuses(elbowroom.load, model, f"whole-{rank}.pt", "weight is whole in the file")
    refuses(elbowroom.save, model, f"stock-{1 - rank}.pt", f"holds shard {1 - rank} of 2")
    refuses(elbowroom.save, model, f"whole-{rank}.pt", "holds a whole checkpoint")
    refuses(elbowroom.save, model, f"{rank}.safetensors", "Save a .pt file for each rank")
    elbowroom.load(model, f"stock-{rank}.pt")
    elbowroom.save(model, f"stock-{rank}.pt")

    # Only rank 0 has the gathered weights.
    only_first = fsdp.FullStateDictConfig(rank0_only=True)
    with flat_model.state_dict_type(flat_model, fsdp.StateDictType.FULL_STATE_DICT, only_first):
        assert bool(elbowroom.save(flat_model, "gathered.pt").written_bytes) == (rank == 0)
    barrier()
    assert torch.load("gathered.pt")["weight"].shape == (4, 4)

    # Ranks that save in turn.
    ranks._WAIT_SECONDS = 0.05
    if rank == 0:
        elbowroom.save(model, "turns.pt")
    barrier()
    if rank == 1:
        refuses(elbowroom.save, model, "turns.pt", "holds the shards of rank 0")
    barrier()
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """)


def test_a_trainers_checkpoint_has_each_ranks_random_state(shell):
    needs("transformers")
    shell.python("""
    from transformers import Trainer, TrainingArguments
    child = os.fork()
    rank = int(child == 0)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    os.environ.update(LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
    torch.distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/meeting", rank=rank, world_size=2)
    trainer = Trainer(nn.Linear(2, 2), TrainingArguments("logs", report_to=[], use_cpu=True))
    for step in (1, 2):
        trainer.state.global_step = step
        torch.manual_seed(10 * step + rank)
        elbowroom.save(trainer, "run")
        expected = torch.rand(4)
        torch.distributed.barrier()
        trainer._load_rng_state("run")
        assert torch.equal(torch.rand(4), expected)
        torch.distributed.barrier()
    if rank == 0:
        trainer.state.global_step = 3
        with pytest.warns(RuntimeWarning, match="run was saved without the random state of rank 1,") as caught:
            elbowroom.save(trainer, "run")
        assert caught[0].filename == __file__
        assert [name for name in os.listdir("run") if name.startswith("rng")] == ["rng_state_0.pth"]
    torch.distributed.barrier()
    if child == 0:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    """)
