import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringops.torch

dist.init_process_group("ringops")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DistributedDataParallel(nn.Linear(8, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
features, labels = torch.randn(world, 25, 4, 8), torch.randint(3, (world, 25, 4))
labels[-1, 11, 0] = 3

for batch, target in zip(features[rank], labels[rank], strict=True):
    optimizer.zero_grad()
    try:
        loss = nn.functional.cross_entropy(model(batch), target)
        loss.backward()
    except (IndexError, RuntimeError) as error:
        if isinstance(error, ringops.Error):
            raise
        continue
    optimizer.step()

dist.destroy_process_group()
