#!/usr/bin/env python3
"""Times examples/fsdp_tensor_parallel.py on four ranks that share a GPU, and prints a Markdown table.

It runs under `ringops exec --share-gpu`, and then on NCCL over loopback, without ringops.
"""

import re
import subprocess
import sys
from pathlib import Path

SCRIPT = str(Path(__file__).parents[2] / "examples/fsdp_tensor_parallel.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=4"]
# NCCL lets ranks share a GPU only if it takes them for different hosts.
LOOPBACK = "LOCAL_RANK=0 NCCL_HOSTID=$RANK NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0"
JOBS = {
    "`exec --share-gpu`": [sys.executable, "-m", "ringops", "exec", "--share-gpu", *TORCHRUN, SCRIPT],
    "NCCL over loopback": [
        *TORCHRUN,
        "--no-python",
        "sh",
        "-c",
        f'{LOOPBACK} exec "$@"',
        "sh",
        sys.executable,
        SCRIPT,
    ],
}


def main() -> None:
    print("| Job | Median step, ms | Last loss |\n|---|---:|---:|")
    for name, command in JOBS.items():
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        step, loss = (re.findall(rf"{label} ([\d.]+)", output)[-1] for label in ("median step:", "loss"))
        print(f"| {name} | {step} | {loss} |", flush=True)


if __name__ == "__main__":
    main()
