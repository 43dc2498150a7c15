#!/usr/bin/env python3
"""Times ringops beside Open MPI, MPICH and Intel MPI on this host, and prints a Markdown table.

Name each MPI by its compiler, such as mpicc.openmpi or PREFIX/bin/mpicc; its mpiexec lies beside
it. Everything runs in a network namespace that has only loopback.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

OPS = "all_reduce,all_gather,all_to_all,reduce_scatter,broadcast,barrier"
UNITS = {"K": 1 << 10, "M": 1 << 20}
ISOLATED = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
SHARED_MEMORY_ONLY = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "PRTE_MCA_prte_if_include": "lo",
    "MPIR_CVAR_CH4_NETMOD": "ucx",
    "UCX_TLS": "self,sm",
    "I_MPI_FABRICS": "shm",
}
HYDRA_FLAGS = ["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo"]
INTEL_CROWDED = {"I_MPI_PIN": "0", "I_MPI_THREAD_YIELD": "2", "I_MPI_SPIN_COUNT": "1"}
# Staging instead of copies by the kernel, and a heap that keeps its pages.
TUNING = {
    "OMPI_MCA_smsc": "^cma",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_btl_vader_eager_limit": "65536",
    "OMPI_MCA_btl_vader_max_send_size": "131072",
    "UCX_TLS": "self,posix",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
}
COLUMNS = {
    "private": ("private", "default"),
    "private, tuned": ("private", "tuned"),
    "planned, tuned": ("planned", "tuned"),
}


@dataclass(frozen=True)
class Entrant:
    name: str
    # The columns in which it competes.
    teams: tuple[str, ...]
    command: Callable[[str, list[str]], list[str]]
    settings: dict[str, str]


def output_of(command: list[str], settings: dict[str, str]) -> str:
    environment = os.environ | settings
    return subprocess.check_output(command, env=environment, stdin=subprocess.DEVNULL, text=True, timeout=600)


def times_of(entrant: Entrant, op: str, sizes: list[str]) -> list[float]:
    lines = output_of(ISOLATED + entrant.command(op, sizes), entrant.settings).splitlines()
    return [json.loads(line)["time_us"] for line in lines if line.startswith("{")]


def ringops(options: argparse.Namespace, buffers: str, ranks: int) -> Entrant:
    rest = ["--nproc", str(ranks), "--mode", options.mode, "--json"]

    def command(op: str, sizes: list[str]) -> list[str]:
        data = [] if op == "barrier" else ["--buffers", buffers, "--sizes", ",".join(sizes)]
        return [options.bin, "bench", op, *rest, *data]

    return Entrant(buffers, (buffers,), command, {})


def mpi(options: argparse.Namespace, name: str, program: Path) -> Iterator[Entrant]:
    compiler = Path(shutil.which(name) or sys.exit(f"there is no {name}"))
    launcher = str(compiler.with_name(compiler.name.replace("mpicc", "mpiexec")))
    source, libraries = Path(__file__).with_name("collectives.c"), compiler.parent.parent / "lib"
    build = [name, "-O3", "-march=native", str(source), f"-Wl,-rpath,{libraries}", "-o", str(program)]
    crowded = options.nproc > len(os.sched_getaffinity(0))
    settings = SHARED_MEMORY_ONLY | {"I_MPI_ROOT": str(libraries.parent)}
    output_of(build, settings | {"OMPI_CC": "cc", "MPICH_CC": "cc"})
    banner, binding = output_of([launcher, "--version"], {}), ["--bind-to", "none" if crowded else "core"]
    if "Intel" in banner:
        flags = HYDRA_FLAGS
        settings |= INTEL_CROWDED if crowded else {"I_MPI_PIN_DOMAIN": "1"}
    elif "HYDRA" not in banner:
        flags = ["--allow-run-as-root", "--oversubscribe", *binding]
        settings["OMPI_MCA_mpi_yield_when_idle"] = str(int(crowded))
    elif crowded:
        return  # MPICH's packages never yield, so each step would cost a time slice.
    else:
        flags = HYDRA_FLAGS + binding
    start = [launcher, *flags, "-n", str(options.nproc)]

    def command(op: str, sizes: list[str]) -> list[str]:
        counts = [int(size.rstrip("KM")) * UNITS.get(size[-1], 1) for size in sizes]
        return [*start, str(program), op, options.mode, *map(str, counts)]

    yield Entrant(name, ("default", "tuned"), command, settings)
    yield Entrant(f"{name} tuned", ("tuned",), command, settings | TUNING)


def steady_times(options: argparse.Namespace, entrant: Entrant, op: str, sizes: list[str]) -> list[float]:
    """A hypervisor moves virtual cores between chiplets, so a launch counts if they share a cache before
    and after it. Where they never do, the last launch counts."""
    probe = ringops(options, "private", 2)

    def is_near() -> bool:
        return times_of(probe, "barrier", ["8"])[0] < float(options.near_us)

    for _ in range(options.tries):
        if is_near():
            times = times_of(entrant, op, sizes)
            if is_near():
                return times
    return times_of(entrant, op, sizes)


def measure(options: argparse.Namespace, entrants: list[Entrant]) -> dict[tuple[str, str], dict[str, float]]:
    """For each operator and size, the time of each team's fastest entrant."""
    samples: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for op in options.ops.split(","):
            sizes = ["8"] if op == "barrier" else options.sizes.split(",")
            for entrant in entrants:
                for size, time_us in zip(sizes, steady_times(options, entrant, op, sizes), strict=True):
                    samples[op, "" if op == "barrier" else size][entrant.name].append(time_us)
        entrants = entrants[::-1]
    teams = ["private", "planned", "default", "tuned"]
    return {
        cell: {team: min(median(times[e.name]) for e in entrants if team in e.teams) for team in teams}
        for cell, times in samples.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compilers", nargs="+", metavar="MPICC")
    parser.add_argument("--bin", default="target/release/ringops")
    parser.add_argument("--nproc", type=int, default=2)
    parser.add_argument("--ops", default=OPS)
    parser.add_argument("--sizes", default="8,1K,64K,1M,16M,128M")
    parser.add_argument("--mode", choices=["fresh", "step"], default="fresh")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--near-us", type=float, default=0.3, help="a barrier's time when cores share a cache"
    )
    parser.add_argument("--tries", type=int, default=8, help="how often a launch is tried for that")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        entrants = [ringops(options, buffers, options.nproc) for buffers in ("private", "planned")]
        for index, name in enumerate(options.compilers):
            entrants += mpi(options, name, Path(folder, f"collectives{index}"))
        cells = measure(options, entrants)

    ratios = {
        cell: [best[peer] / best[ours] for ours, peer in COLUMNS.values()] for cell, best in cells.items()
    }
    print(
        "| Operator | Bytes | Private, µs | Planned, µs | MPI, µs | Tuned MPI, µs |", " | ".join(COLUMNS), "|"
    )
    print("|---" * 9 + "|")
    for cell, best in cells.items():
        times = [f"{time_us:.3g}" if time_us < 100 else f"{time_us:.0f}" for time_us in best.values()]
        print("|", " | ".join([*cell, *times, *(f"{ratio:.2f}x" for ratio in ratios[cell])]), "|")
    means = [f"{geometric_mean(column):.2f}x" for column in zip(*ratios.values(), strict=True)]
    print("| Geometric mean | | | | | |", " | ".join(means), "|")


if __name__ == "__main__":
    main()
