"""For torchrun with two ranks: rank 0 trains with a receive pending, which rank 1 answers only after each step."""

import os

import torch
import torch.distributed as distributed
from common import ON_GPU

RANK = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU, unless it takes them for two machines.
os.environ |= {"NCCL_HOSTID": str(RANK), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
assert ON_GPU
distributed.init_process_group("nccl")
store = distributed.distributed_c10d._get_default_store()
message, weight = torch.zeros(1024, device="cuda"), torch.ones((), device="cuda", requires_grad=True)
side = torch.cuda.Stream()


def step():
    with torch.cuda.stream(side):
        torch.ones(2**22, device="cuda")
    hidden = torch.ones(2**22, device="cuda") * weight
    for _ in range(20):
        hidden = hidden.sin()
    weight.grad = None
    hidden.sum().backward()
    return weight.grad.item()


for number in range(5):
    if RANK == 1:
        store.wait([f"step {number}"])
        distributed.send(message.fill_(number), 0)
    elif number == 0:
        # Loading a kernel waits for the device, and the first receive waits for its peer on the host.
        expected = step()
        store.set("step 0", "")
        distributed.recv(message, 1)
    else:
        receive = distributed.irecv(message, 1)
        assert step() == expected
        store.set(f"step {number}", "")
        receive.wait()
    assert message[0].item() == number
print("done")
distributed.destroy_process_group()
