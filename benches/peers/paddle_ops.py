#!/usr/bin/env python3
"""Times class_center_sample and the executor beside PaddlePaddle's, on one thread."""

import json
import subprocess
import sys
import timeit
from collections.abc import Callable
from functools import partial
from statistics import median

import paddle

SHARDS = [(100_000, 10_000, 512), (1_000_000, 100_000, 4096), (10_000_000, 1_000_000, 8192)]
OPERATORS = 1000


def microseconds(call: Callable[[], object]) -> float:
    """The median of as many calls as fit in about a second, and at least three."""
    calls = max(3, int(1 / timeit.timeit(call, number=1)))
    return 1e6 * median(timeit.repeat(call, number=1, repeat=calls))


def run_time(operators: int) -> float:
    with paddle.static.program_guard(program := paddle.static.Program()):
        value = paddle.full([1], 1.0)
        for _ in range(operators):
            value = paddle.scale(value, 0.999)
    executor = paddle.static.Executor(paddle.CPUPlace())
    return microseconds(partial(executor.run, program, fetch_list=[value]))


def print_row(work: str, theirs: float, *arguments: str) -> None:
    binary = sys.argv[1] if len(sys.argv) > 1 else "target/release/ringops"
    ours = json.loads(subprocess.check_output([binary, "bench", *arguments, "--json"]))["time_us"]
    print(f"| {work} | {ours:.4g} | {theirs:.4g} | {theirs / ours:.0f}x |")


def main() -> None:
    print(f"| Work | ringops, µs | Paddle {paddle.__version__}, µs | Ratio |\n|---|---|---|---|")
    for classes, samples, batch in SHARDS:
        labels = paddle.randint(0, classes, [batch])
        theirs = microseconds(
            partial(paddle.nn.functional.class_center_sample, labels, classes, samples, False)
        )
        sizes = [f"--num-classes={classes}", f"--num-samples={samples}", f"--batch={batch}"]
        print_row(
            f"{samples:,} of {classes:,} classes, batch {batch:,}", theirs, "class_center_sample", *sizes
        )
    paddle.enable_static()
    print_row("One operator of a program", (run_time(OPERATORS + 1) - run_time(1)) / OPERATORS, "executor")


if __name__ == "__main__":
    main()
