"""Trains a small language model with FSDP2 and tensor parallelism, on NCCL and a GPU for each rank.

It knows nothing of ringops. Any even number of ranks gives the losses of one. On a single GPU:

    ringops exec --share-gpu torchrun --nproc-per-node 4 examples/fsdp_tensor_parallel.py
"""

import os
import time
from statistics import median

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WORDS, WIDTH, HEAD_WIDTH, LAYERS = 1024, 512, 64, 4
BATCH, LENGTH, STEPS = 16, 128, 12


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.feed_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        normed = self.attention_norm(hidden)
        query, key, value = (
            project(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.out(attended.transpose(1, 2).flatten(2))
        output: Tensor = hidden + self.down(F.gelu(self.up(self.feed_norm(hidden))))
        return output


def main() -> None:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    tensor_ranks = min(dist.get_world_size(), 2)
    data_ranks = dist.get_world_size() // tensor_ranks
    mesh = init_device_mesh("cuda", (data_ranks, tensor_ranks), mesh_dim_names=("data", "tensor"))

    torch.manual_seed(0)
    blocks = [Block() for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).to(device)
    for block in blocks:
        columns = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
        rows = {name: RowwiseParallel() for name in ("out", "down")}
        parallelize_module(block, mesh["tensor"], {**columns, **rows})
        fully_shard(block, mesh=mesh["data"])
    fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)

    seconds = []
    for step in range(STEPS):
        start = time.perf_counter()
        words = (
            torch.randint(WORDS, (BATCH, LENGTH)).chunk(data_ranks)[mesh.get_local_rank("data")].to(device)
        )
        optimizer.zero_grad()
        # The task is to name each word's successor.
        loss = F.cross_entropy(model(words).flatten(0, 1), (words.flatten() + 1) % WORDS)
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        report = f"step {step}: loss {loss.item():.6f}"
        seconds.append(time.perf_counter() - start)
        if dist.get_rank() == 0:
            print(report, flush=True)
    if dist.get_rank() == 0:
        print(f"median step: {median(seconds) * 1e3:.1f} ms", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
