import queue
import threading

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
records = torch.randn(world, 20, 4, 8)
records[1, 13] = 0


def prefetch(records):
    ready = queue.Queue(2)

    def fill():
        for record in records:
            if not record.any():
                return
            ready.put(record / record.norm())

    threading.Thread(target=fill, daemon=True).start()
    for _ in records:
        yield ready.get()


for batch in prefetch(records[rank]):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()

dist.destroy_process_group()
