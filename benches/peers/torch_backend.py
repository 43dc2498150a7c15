#!/usr/bin/env python3
"""Times torch.distributed on one host, the ringops backend beside Gloo, and prints a Markdown table.

Run it with a Python that has torch and ringops. It starts its ranks itself.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.multiprocessing.spawn import spawn

import ringops.torch  # noqa: F401

ROUNDS = 9
BATCH_SECONDS = 0.05
SIZES = {"1 KiB": 1 << 10, "64 KiB": 64 << 10, "1 MiB": 1 << 20, "16 MiB": 16 << 20}

Step = Callable[[], float]
"""Does its work once, and returns the seconds that count."""


def all_reduce(size: int, is_async: bool, group: dist.ProcessGroup) -> Step:
    data, rank, total = torch.empty(size // 4), group.rank(), sum(range(group.size()))

    def step() -> float:
        data.fill_(rank)
        start = time.perf_counter()
        if work := dist.all_reduce(data, group=group, async_op=is_async):
            work.wait()
        return time.perf_counter() - start

    step()
    if not data.eq(total).all():
        raise AssertionError(f"the sum of {group.name()} is wrong")
    return step


def ddp(width: int, layers: int, group: dist.ProcessGroup, communicates: bool = True) -> Step:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, layers), process_group=group)
    if not communicates:
        model.register_comm_hook(None, noop_hook)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(4, 32, width)

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def slowest_mean(step: Step, repeats: int) -> float:
    dist.barrier()
    seconds = torch.tensor(sum(step() for _ in range(repeats)) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def run_rank(rank: int, size: int, threads: int, store: Path) -> None:
    torch.set_num_threads(threads)
    dist.init_process_group("ringops", f"file://{store}", rank=rank, world_size=size)
    groups: list[Any] = [dist.new_group(backend=backend) for backend in ("gloo", "ringops")]
    cases: dict[str, Any] = {
        f"All-reduce, {name}": partial(all_reduce, bytes, False) for name, bytes in SIZES.items()
    }
    cases["All-reduce with `async_op`, 1 KiB"] = partial(all_reduce, SIZES["1 KiB"], True)
    cases["DDP step, 0.1 million parameters"] = partial(ddp, 64, 2)
    cases["DDP step, 13 million parameters"] = partial(ddp, 512, 4)
    lines = [
        "| Call | Gloo, µs | ringops, µs | Gloo / ringops | No communication, µs |",
        "|---|--:|--:|--:|--:|",
    ]
    for name, case in cases.items():
        steps = [case(group) for group in groups]
        if case.func is ddp:
            # No backend can make the step quicker than this.
            steps.append(case(groups[0], False))
        repeats = [max(round(BATCH_SECONDS / slowest_mean(step, 3)), 1) for step in steps]
        rounds = [list(map(slowest_mean, steps, repeats)) for _ in range(ROUNDS)]
        gloo, ours, *bound = (median(times) * 1e6 for times in zip(*rounds, strict=True))
        least = f"{bound[0]:,.0f}" if bound else ""
        lines.append(f"| {name} | {gloo:,.0f} | {ours:,.0f} | {gloo / ours:.2f}x | {least} |")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="torch's threads in each rank")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        arguments = options.nproc, options.threads, Path(folder, "store")
        spawn(run_rank, arguments, options.nproc)  # type: ignore[no-untyped-call]


if __name__ == "__main__":
    main()
