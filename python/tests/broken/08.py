import torch
import torch.distributed as dist

import ringops.torch  # noqa: F401


def average(value):
    total = torch.tensor(float(value))
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


dist.init_process_group("ringops")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
weight, samples = torch.randn(8), torch.randn(2000, world, 8)

for step, sample in enumerate(samples):
    output = weight @ sample[rank]
    scale = average(sample[rank].square().sum())
    weight -= 0.01 * output * sample[rank] / scale
    if rank == 0 and step == 100:
        print("loss", average(output**2))

dist.broadcast(weight, 0)
dist.destroy_process_group()
