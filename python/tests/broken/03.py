import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ringops.torch  # noqa: F401


def evaluate(model, batches):
    model.eval()
    with torch.no_grad():
        losses = [model(batch).square().mean() for batch in batches]
    model.train()
    return torch.stack(losses).mean().item()


def main():
    dist.init_process_group("ringops")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(3):
        for batch in torch.randn(10, 4, 8):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
        if dist.get_rank() == 0:
            print(epoch, evaluate(model, torch.randn(3, 4, 8)))
        dist.barrier()
    dist.destroy_process_group()


main()
