import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringops.torch  # noqa: F401

dist.init_process_group("ringops")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(5, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
shards = torch.randn(3, world, 20, 4, 5)
shards[0, 1, 7, 2, 3] = float("inf")


def train(batches):
    statistics = torch.zeros(6)
    for batch in batches:
        loss = model(batch).square().mean()
        if not torch.isfinite(loss):
            continue
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        statistics[0] += loss.detach()
    dist.all_reduce(statistics)


for shard in shards:
    train(shard[rank])
dist.barrier()
dist.destroy_process_group()
