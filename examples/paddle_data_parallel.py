"""Trains a small network on Paddle's CPU build, with ringops as its backend.

python -m paddle.distributed.launch --nproc_per_node 2 examples/paddle_data_parallel.py
"""

import paddle
import paddle.distributed as dist
from paddle import nn

import ringops.paddle  # noqa: F401


def train() -> None:
    dist.init_parallel_env()
    paddle.seed(dist.get_rank())
    network = paddle.DataParallel(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)))
    optimizer = paddle.optimizer.Momentum(0.05, parameters=network.parameters())
    for _ in range(100):
        # The label says which of the first four features is the largest.
        x = paddle.randn([64, 8])
        loss = nn.functional.cross_entropy(network(x), x[:, :4].argmax(1))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
    dist.all_reduce(loss, op=dist.ReduceOp.AVG)
    print(f"rank {dist.get_rank()} on {dist.get_backend()}: the mean loss is {loss.item():.3f}")


if __name__ == "__main__":
    train()
