"""Times an all-reduce from Python, on each rank of a launcher's job. Rank 0 prints the median."""

import statistics
import time

import numpy as np
import torch

import ringops

SIZES = {"1 KiB": (1 << 8, 20_000), "64 KiB": (1 << 14, 2_000), "16 MiB": (1 << 22, 10)}
ROUNDS = 9


def microseconds(ring: ringops.Ring, tensor: ringops.TensorLike, calls: int) -> float:
    ring.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        ring.all_reduce(tensor)
    return (time.perf_counter() - start) / calls * 1e6


def main() -> None:
    ring = ringops.world()
    for size, (count, calls) in SIZES.items():
        tensors: dict[str, ringops.TensorLike] = {
            "numpy": np.zeros(count, "float32"),
            "torch": torch.zeros(count),
        }
        for library, tensor in tensors.items():
            median = statistics.median(microseconds(ring, tensor, calls) for _ in range(ROUNDS))
            if ring.rank == 0:
                print(f"{size} {library}: {median:.2f} us")


if __name__ == "__main__":
    main()
