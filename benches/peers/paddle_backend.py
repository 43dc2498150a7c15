#!/usr/bin/env python3
"""Times paddle.distributed on one host, the ringops backend beside Paddle's Gloo, and prints a Markdown table.

Run it with a Python that has paddlepaddle and ringops. It starts its ranks itself.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.base import core

import ringops.paddle  # noqa: F401

ROUNDS = 9
BATCH_SECONDS = 0.05
SIZES = {"1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}
GLOO_ID = 100

Step = Callable[[], float]
"""Does its work once, and returns the seconds that count."""


def all_reduce(size: int, group: Any) -> Step:
    data = paddle.empty([size // 4])

    def step() -> float:
        data.fill_(group.rank)
        start = time.perf_counter()
        dist.all_reduce(data, group=group)
        return time.perf_counter() - start

    step()
    if not (data == sum(group.ranks)).all():
        raise AssertionError(f"the sum of {group.backend} is wrong")
    return step


def data_parallel(width: int, layers: int, group: Any) -> Step:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0)
    model = paddle.DataParallel(nn.TransformerEncoder(layer, layers), group=group)
    optimizer, batch = paddle.optimizer.SGD(0.01, model.parameters()), paddle.randn([4, 32, width])

    def step() -> float:
        start = time.perf_counter()
        optimizer.clear_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def slowest_mean(step: Step, repeats: int) -> float:
    dist.barrier()
    seconds = paddle.to_tensor(sum(step() for _ in range(repeats)) / repeats, "float64")
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def run_rank() -> None:
    world = dist.init_parallel_env()
    gloo = core.ProcessGroupGloo.create(
        core.create_or_get_global_tcp_store(), world.rank, world.nranks, GLOO_ID
    )
    groups = [dist.collective.Group(world.rank, GLOO_ID, world.ranks, gloo), world]
    cases = {f"All-reduce, {name}": partial(all_reduce, size) for name, size in SIZES.items()}
    cases["`DataParallel` step, 0.1 million parameters"] = partial(data_parallel, 64, 2)
    cases["`DataParallel` step, 13 million parameters"] = partial(data_parallel, 512, 4)
    lines = ["| Call | Gloo, µs | ringops, µs | Gloo / ringops |", "|---|--:|--:|--:|"]
    for name, case in cases.items():
        steps = [case(group) for group in groups]
        repeats = [max(round(BATCH_SECONDS / slowest_mean(step, 3)), 1) for step in steps]
        rounds = [list(map(slowest_mean, steps, repeats)) for _ in range(ROUNDS)]
        theirs, ours = (median(times) * 1e6 for times in zip(*rounds, strict=True))
        lines.append(f"| {name} | {theirs:,.0f} | {ours:,.1f} | {theirs / ours:.2f}x |")
    if world.rank == 0:
        print("\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=2)
    dist.spawn(run_rank, nprocs=parser.parse_args().nproc)
