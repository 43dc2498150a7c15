"""The time that `ringops run` takes to start a job on one host, all-reduce once and end it.

python benches/start_up.py [--command target/release/ringops] [RANKS ...]
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

ROUNDS = 7
PROGRAM = """
version = 1
fetch = ["sum"]
op = [
    { type = "randint", outputs = { Out = "x" }, attrs = { shape = [256], high = 10 } },
    { type = "c_allreduce_sum", inputs = { X = "x" }, outputs = { Out = "sum" } },
]
"""


def seconds(command: str, program: Path, ranks: int) -> float:
    start = time.perf_counter()
    subprocess.run([command, "run", program, f"--nproc={ranks}"], stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", default="target/release/ringops")
    parser.add_argument("ranks", type=int, nargs="*", default=[2, 26, 256])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "sum.toml")
        program.write_text(PROGRAM)
        rounds = [
            [seconds(options.command, program, ranks) for ranks in options.ranks] for _ in range(ROUNDS)
        ]
    for ranks, times in zip(options.ranks, zip(*rounds, strict=True), strict=True):
        print(f"{ranks} ranks: {statistics.median(times):.3f} s, at most {max(times):.3f} s")


if __name__ == "__main__":
    main()
