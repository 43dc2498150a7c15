import torch
import torch.distributed as dist
from torch import nn

import ringops.torch  # noqa: F401

dist.init_process_group("ringops")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
experts, dense = dist.new_group(group_desc="experts"), dist.new_group(group_desc="dense")
layers = {"gate": (nn.Linear(8, 4), experts), "trunk": (nn.Linear(8, 2), dense)}

for batch in torch.randn(10, world, 4, 8):
    losses = {name: layer(batch[rank]).square().mean() for name, (layer, _) in layers.items()}
    sum(losses.values()).backward()
    for name in sorted(losses, key=losses.get):
        layer, group = layers[name]
        dist.all_reduce(layer.weight.grad, group=group)

dist.destroy_process_group()
