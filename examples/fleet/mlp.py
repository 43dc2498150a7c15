"""A data-parallel MLP in Fleet, saved into job/ for `ringops check` and `ringops run`. See the README."""

from typing import Any

import numpy as np
import paddle
from cpu_wheel import pretend_cuda
from paddle import nn, static
from paddle.distributed import fleet

import ringops


def model() -> tuple[Any, Any]:
    """The loss and the optimiser."""
    static.default_startup_program().random_seed = 1
    x, y = static.data("x", [-1, 8], "float32"), static.data("y", [-1, 1], "int64")
    layers = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    return nn.functional.cross_entropy(layers(x), y), paddle.optimizer.Momentum(0.05)


def batch(rank: int) -> dict[str, Any]:
    """The label says which of the first four features is the largest."""
    x = np.random.default_rng(rank).normal(size=(16, 8)).astype("float32")
    return {"x": x, "y": x[:, :4].argmax(1, keepdims=True)}


if __name__ == "__main__":
    paddle.enable_static()
    fleet.init(is_collective=True)
    loss, optimizer = model()
    with pretend_cuda():
        fleet.distributed_optimizer(optimizer).minimize(loss)
    ringops.save_paddle_job("job", feed=batch(fleet.worker_index()), fetch_list=[loss])
