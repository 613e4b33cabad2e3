"""For torchrun: `ranks.py ddp|fsdp|fully_shard`."""

import os
import sys

import torch
import torch.distributed as distributed
from common import DEVICE, ON_GPU, batch, mlp, show, train
from torch.distributed import fsdp

RANK = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU, unless it takes them for two machines.
os.environ |= {"NCCL_HOSTID": str(RANK), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ["LOCAL_RANK"] = "0"
place = torch.device("cuda:0" if ON_GPU else "cpu")


def ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.1)


def flat_fsdp(model):
    policy = fsdp.wrap.ModuleWrapPolicy([torch.nn.Sequential])
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=place)


def fully_shard(model):
    mesh = distributed.init_device_mesh(DEVICE, (distributed.get_world_size(),))
    for module in [*model, model]:
        fsdp.fully_shard(module, mesh=mesh)
    return model


distributed.init_process_group("nccl" if ON_GPU else "gloo")
model = {"ddp": ddp, "fsdp": flat_fsdp, "fully_shard": fully_shard}[sys.argv[1]](mlp().to(place))
torch.manual_seed(1 + RANK)
weights = train(model, lambda model, step: model(batch(step)).sin().mean().backward(), steps=6)
for rank in range(distributed.get_world_size()):
    if rank == RANK:
        show(weight.to_local() if hasattr(weight, "to_local") else weight for weight in weights)
    distributed.barrier()
distributed.destroy_process_group()
