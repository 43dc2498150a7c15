"""The time from a SIGKILL until the last survivor has finished its next all-reduce, under torch.

    python benches/recovery.py [--ranks 5] [--jobs 40] [--stuck]

Each job sums in a loop and loses one rank, a different one in turn, at a random moment.
"""

import argparse
import multiprocessing
import random
import socket
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

import ringops.torch


def run(rank: int, size: int, port: int, is_stuck: bool, pipe: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("ringops", f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)
    dist.barrier()
    pipe.send(None)
    try:
        while True:
            dist.all_reduce(torch.ones(1024))
            time.sleep(60 if is_stuck else 0.001)
    except ringops.PeerLostError:
        noticed = time.monotonic()
    group, count = ringops.torch.shrink(), torch.ones(1024)
    agreed = time.monotonic()
    dist.all_reduce(count, group=group)
    pipe.send((noticed, agreed, time.monotonic()))
    assert count.eq(size - 1).all()
    # An exit would take a core from those that are not through yet.
    pipe.recv()


def measure(options: argparse.Namespace, victim: int, delay: float) -> list[float]:
    """Milliseconds until all survivors have their error, their group, and their sum."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context: Any = multiprocessing.get_context(options.start_method)
    pipes = [context.Pipe() for _ in range(options.ranks)]
    ranks = [
        context.Process(
            target=run, args=(rank, options.ranks, port, options.stuck and rank == victim, far), daemon=True
        )
        for rank, (_, far) in enumerate(pipes)
    ]
    for process in ranks:
        process.start()
    for near, _ in pipes:
        near.recv()
    time.sleep(delay)
    start = time.monotonic()
    ranks[victim].kill()
    survivors = [near for rank, (near, _) in enumerate(pipes) if rank != victim]
    times = [pipe.recv() for pipe in survivors]
    for pipe in survivors:
        pipe.send(None)
    for process in ranks:
        process.join()
    return [1e3 * (max(stage) - start) for stage in zip(*times, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument(
        "--stuck", action="store_true", help="the others already wait for the rank that is killed"
    )
    parser.add_argument("--start-method", choices=["fork", "spawn"], default="fork")
    options, delays = parser.parse_args(), random.Random(0)
    jobs = [measure(options, job % options.ranks, delays.uniform(0.05, 0.15)) for job in range(options.jobs)]
    print("| Until all survivors have | Median | Longest |\n|---|---:|---:|")
    for stage, times in zip(
        ["their error", "their group", "their next sum"], zip(*jobs, strict=True), strict=True
    ):
        print(f"| {stage} | {statistics.median(times):.1f} ms | {max(times):.1f} ms |")


if __name__ == "__main__":
    main()
