import io

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringops.torch  # noqa: F401

dist.init_process_group("ringops")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def save(step):
    state = {"step": step, "model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
    if rank == 0:
        torch.save(state, io.BytesIO())
        dist.barrier()


for step, batch in enumerate(torch.randn(30, world, 4, 8), 1):
    optimizer.zero_grad()
    model(batch[rank]).square().mean().backward()
    optimizer.step()
    if step % 10 == 0:
        save(step)

dist.destroy_process_group()
