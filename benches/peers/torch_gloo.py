#!/usr/bin/env python3
"""Times all-reduce on two hosts, ringops beside torch's Gloo backend, and prints a Markdown table.

The hosts are network namespaces, joined by a veth pair, and reach nothing else. Run it with a
Python that has torch. ringops must be built with the feature `gloo`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

ADDRESSES = ["192.0.2.1", "192.0.2.2"]
BATCHES = 7
BATCH_SECONDS = 0.008
UNITS = {"K": 1 << 10, "M": 1 << 20}


def time_torch(store: str, rank: int, size: int, sizes: list[str]) -> None:
    """One rank of torch's, by the method of `ringops bench`. torch reduces only in place."""
    import torch
    import torch.distributed as dist

    def batch(data: torch.Tensor, calls: int) -> list[float]:
        """The slowest rank's time inside the calls, and in all."""
        dist.barrier()
        start, inside = time.perf_counter(), 0.0
        for call in range(calls):
            data.fill_(rank + call)
            before = time.perf_counter()
            dist.all_reduce(data)
            inside += time.perf_counter() - before
            data[::16].sum()
        times = torch.tensor([inside, time.perf_counter() - start], dtype=torch.float64)
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return [float(seconds) for seconds in times]

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    for text in sizes:
        data, calls = torch.empty(int(text.rstrip("KM")) * UNITS.get(text[-1], 1) // 4), 1
        batch(data, calls)
        if not data.eq(sum(range(size))).all():
            sys.exit("torch's sum is wrong")
        while batch(data, calls)[1] < BATCH_SECONDS:
            calls *= 2
        seconds = median(batch(data, calls)[0] for _ in range(BATCHES)) / calls
        if rank == 0:
            print(json.dumps({"time_us": seconds * 1e6}), flush=True)
    dist.destroy_process_group()


@contextmanager
def host(within: list[str]) -> Iterator[tuple[int, list[str]]]:
    """A new network namespace: the process that holds it, and the prefix that runs a command in it."""
    unshare = [*within, "unshare", "--net"] if within else ["unshare", "--net", "--map-root-user"]
    with subprocess.Popen(
        [*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            sys.exit("cannot make a network namespace")
        yield holder.pid, ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


def times_of(commands: list[list[str]]) -> list[float]:
    """Runs the commands side by side, and reads the times that they print."""
    limited = [["timeout", "300", *command] for command in commands]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in limited]
    output = "".join(process.communicate()[0] for process in processes)
    if any(process.returncode for process in processes):
        sys.exit(f"failed: {' '.join(commands[0])}")
    return [json.loads(line)["time_us"] for line in output.splitlines()]


def measure(options: argparse.Namespace, hosts: list[list[str]]) -> dict[str, list[float]]:
    def ringops(deterministic: int, *engine: str) -> list[float]:
        bench = ["env", f"FLAGS_deterministic_reduce={deterministic}", options.bin, "bench", "all_reduce"]
        bench += [*engine, "--json", f"--sizes={options.sizes}", f"--master={ADDRESSES[0]}:29500"]
        bench += [f"--nproc={options.nproc}", "--nnodes=2"]
        return times_of([[*enter, *bench, f"--node-rank={index}"] for index, enter in enumerate(hosts)])

    def torch() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            rank = ["env", "GLOO_SOCKET_IFNAME=wire", "OMP_NUM_THREADS=1", sys.executable, __file__]
            rank += [
                f"--sizes={options.sizes}",
                f"--nproc={options.nproc}",
                f"--store={Path(folder, 'store')}",
            ]
            ranks = range(2 * options.nproc)
            return times_of([[*hosts[index // options.nproc], *rank, f"--rank={index}"] for index in ranks])

    entrants: dict[str, Callable[[], list[float]]] = {
        "torch": torch,
        "Default": lambda: ringops(0),
        "Deterministic": lambda: ringops(1),
        "`--engine gloo`": lambda: ringops(0, "--engine=gloo"),
    }
    rounds = defaultdict(list)
    for _ in range(options.rounds):
        for name, entrant in entrants.items():
            rounds[name].append(entrant())
    return {name: [median(cell) for cell in zip(*times, strict=True)] for name, times in rounds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", default="target/release/ringops")
    parser.add_argument("--nproc", type=int, default=2, help="the ranks on each host")
    parser.add_argument("--sizes", default="8,64K,1M,16M")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--store", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    sizes = options.sizes.split(",")
    if options.store:
        time_torch(options.store, options.rank, 2 * options.nproc, sizes)
        return
    with host([]) as (_, first), host(first) as (pid, second):
        subprocess.check_call([*first, *f"ip link add wire type veth peer name wire netns {pid}".split()])
        for enter, address in zip([first, second], ADDRESSES, strict=True):
            for step in [f"address add {address}/24 dev wire", "link set wire up", "link set lo up"]:
                subprocess.check_call([*enter, "ip", *step.split()])
        times = measure(options, [first, second])

    print("| Bytes |", " | ".join(f"{name}, µs" for name in times), "| torch / default |")
    print("|---:" * (len(times) + 2) + "|")
    for size, row in zip(sizes, zip(*times.values(), strict=True), strict=True):
        print(f"| {size} |", " | ".join(f"{time_us:,.0f}" for time_us in row), f"| {row[0] / row[1]:.1f}x |")


if __name__ == "__main__":
    main()
