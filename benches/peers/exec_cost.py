#!/usr/bin/env python3
"""Times a job on torch's NCCL backend with and without `ringops exec`, and prints a Markdown table.

The two jobs take turns. Each has two ranks that share GPU 0, and uses NCCL over loopback. A job's speed depends
on where its threads land, so several pairs of jobs run, and the rounds of all make up a median.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

RANKS, CALLS = 2, 16
LAUNCH, STEP = "The host's part of an all-reduce of 1 KiB", "A DDP step of a transformer encoder"
ROUNDS = {LAUNCH: 30, STEP: 40}
PAIRS, WARM_UP_ROUNDS = 6, 3


def run_rank(rank: int, store: str) -> None:
    """Runs the case that each line of the input names, and answers with its seconds."""
    import torch
    import torch.distributed as dist

    torch.cuda.set_device(0)
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS)
    layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.TransformerEncoder(layer, 4).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    data, batch = torch.zeros(256, device="cuda"), torch.randn(64, 256, 256, device="cuda")
    for case in sys.stdin:
        dist.all_reduce(data)
        if case.strip() == LAUNCH:
            start = time.perf_counter()
            for _ in range(CALLS):
                dist.all_reduce(data)
            # The GPU's own time is left out: it is slow when ranks share it.
            seconds = (time.perf_counter() - start) / CALLS
        else:
            torch.cuda.synchronize()
            start = time.perf_counter()
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        print(seconds, flush=True)
    dist.destroy_process_group()


def start_job(wrapper: list[str], store: str) -> list[subprocess.Popen[bytes]]:
    def start(rank: int) -> subprocess.Popen[bytes]:
        loopback = {"NCCL_HOSTID": str(rank), "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        env = os.environ | loopback | {"NCCL_RAS_ENABLE": "0", "NCCL_DEBUG_FILE": "/dev/stderr"}
        command = [*wrapper, sys.executable, __file__, str(rank), store]
        return subprocess.Popen(command, bufsize=0, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    return [start(rank) for rank in range(RANKS)]


def measure(job: list[subprocess.Popen[bytes]], case: str) -> float:
    """The slower rank's seconds."""
    for rank in job:
        assert rank.stdin
        rank.stdin.write(f"{case}\n".encode())
    return max(float(rank.stdout.readline()) for rank in job if rank.stdout)


def run_pair() -> dict[str, list[list[float]]]:
    """Each case's rounds, with the seconds of the plain job and of the checked one."""
    with tempfile.TemporaryDirectory() as folder:
        wrappers: list[list[str]] = [[], [sys.executable, "-m", "ringops", "exec"]]
        jobs = [start_job(wrapper, f"{folder}/{index}") for index, wrapper in enumerate(wrappers)]
        found = {}
        for case, count in ROUNDS.items():
            rounds = [[measure(job, case) for job in jobs] for _ in range(WARM_UP_ROUNDS + count)]
            found[case] = rounds[WARM_UP_ROUNDS:]
        for rank in jobs[0] + jobs[1]:
            assert rank.stdin
            rank.stdin.close()
        if any(rank.wait() for rank in jobs[0] + jobs[1]):
            sys.exit("a rank has failed")
        return found


def microseconds(rounds: list[list[float]]) -> list[float]:
    return [median(times) * 1e6 for times in zip(*rounds, strict=True)]


def main() -> None:
    pairs = [run_pair() for _ in range(PAIRS)]
    print("| Work | Plain, µs | Under `exec`, µs | Ratio | In single pairs |\n|---|---:|---:|---:|---:|")
    for case in ROUNDS:
        ratios = [checked / plain for plain, checked in (microseconds(pair[case]) for pair in pairs)]
        plain, checked = microseconds([times for pair in pairs for times in pair[case]])
        spread = f"{min(ratios):.3f}x to {max(ratios):.3f}x"
        print(f"| {case} | {plain:,.1f} | {checked:,.1f} | {checked / plain:.3f}x | {spread} |")


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
