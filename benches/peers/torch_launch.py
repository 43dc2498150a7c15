#!/usr/bin/env python3
"""Times the host's part of a small call on CUDA, the ringops backend beside torch's NCCL backend.

It starts two ranks that share GPU 0, where both backends use NCCL over loopback, and prints a Markdown table.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

import ringops.torch  # noqa: F401

RANKS, ROUNDS, CALLS = 2, 15, 16


def launch_seconds(call: Callable[[Any], object], group: Any) -> float:
    """The GPU's own time is left out: it is slow when ranks share it."""
    torch.cuda.synchronize()
    call(group)
    start = time.perf_counter()
    for _ in range(CALLS):
        call(group)
    return (time.perf_counter() - start) / CALLS


def run_rank(rank: int, store: Path) -> None:
    os.environ["RINGOPS_GPU_ENGINE"] = "nccl-loopback"
    torch.cuda.set_device(0)
    dist.init_process_group("ringops", f"file://{store}", rank=rank, world_size=RANKS)
    groups = [dist.new_group(backend=backend) for backend in ("nccl", "ringops")]
    data, gathered = torch.zeros(256, device="cuda"), torch.zeros(RANKS * 256, device="cuda")
    cases: dict[str, Callable[[Any], object]] = {
        "All-reduce": lambda group: dist.all_reduce(data, group=group),
        "All-reduce with `async_op`, and its wait": lambda group: dist.all_reduce(
            data, group=group, async_op=True
        ).wait(),
        "All-gather": lambda group: dist.all_gather_into_tensor(gathered, data, group=group),
    }
    lines = ["| Call of 1 KiB | torch's NCCL, µs | ringops, µs | ringops / torch |", "|---|---:|---:|---:|"]
    for name, call in cases.items():
        rounds = [[launch_seconds(call, group) for group in groups] for _ in range(ROUNDS)]
        theirs, ours = (median(times) * 1e6 for times in zip(*rounds, strict=True))
        lines.append(f"| {name} | {theirs:.1f} | {ours:.1f} | {ours / theirs:.2f}x |")
    torch.cuda.synchronize()
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        spawn(run_rank, (Path(folder, "store"),), RANKS)  # type: ignore[no-untyped-call]
