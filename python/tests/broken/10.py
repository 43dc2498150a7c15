import torch
import torch.distributed as dist
from torch import nn

import ringops.torch  # noqa: F401

dist.init_process_group("ringops")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
detector = nn.Linear(8, 5)


@torch.no_grad()
def validate(images):
    boxes = detector(images)
    kept = boxes[boxes[:, 4] > 0, :4]
    everyones = [torch.empty_like(kept) for _ in range(world)]
    dist.all_gather(everyones, kept)
    return torch.cat(everyones)


print(len(validate(torch.randn(world, 50, 8)[rank])))
dist.destroy_process_group()
