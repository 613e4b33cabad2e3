"""Looking at, moving and saving a model that FSDP has divided between two ranks."""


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
