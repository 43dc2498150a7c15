"""Runs the checks in `sharded/` without a process group, and on each backend."""

import os
import re
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from datetime import timedelta
from functools import partial
from io import StringIO
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import let_nccl_share_the_gpu
from sharded import checkpoints, functions, head, language, tools
from sharded.rig import Rig

EXAMPLE = Path(__file__).parents[2] / "examples" / "partial_fc_digits.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def named(prefix):
    modules = (functions, language, head, tools, checkpoints)
    return {
        name: check for module in modules for name, check in vars(module).items() if name.startswith(prefix)
    }


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda:0")])
@pytest.mark.parametrize("name", named("check_"))
def test_without_a_group(name, device, tmp_path):
    torch.manual_seed(0)
    named("check_")[name](Rig(torch.device(device), tmp_path))


def failures(backend, device, folder):
    """Most checks run on all ranks but the first, so that ranks in the group differ from those in the job."""
    device, size = torch.device(device), int(os.environ["WORLD_SIZE"])
    if backend == "nccl":
        let_nccl_share_the_gpu()
    dist.init_process_group(backend, timeout=timedelta(seconds=120))
    members = range(min(1, size - 1), size)
    world, group = Rig(device, folder), dist.new_group(list(members))
    rig = Rig(device, folder, group) if world.rank in members else None
    checks = named("check_") | (named("across_ranks_") if len(members) > 1 else {})
    if (backend, device.type) == ("gloo", "cuda"):
        # torch 2.11 itself crashes when it gathers a DTensor on CUDA through Gloo.
        del checks["across_ranks_dtensors"]
    found = []

    def run(name, check, on):
        torch.manual_seed(0)
        for call in partial(check, on), partial(on.end, name):
            try:
                call()
            except (Exception, pytest.fail.Exception):  # noqa: BLE001
                found.append(f"{name} on rank {world.rank}: {traceback.format_exc()}")
                # At once too, since the other ranks may now wait for this one.
                print(found[-1], file=sys.stderr, flush=True)

    run("a checkpoint moves", partial(checkpoints.move, readers=rig), world)
    run("rank 0 broadcasts", tools.broadcast, world)
    for name, check in checks.items():
        if rig:
            run(name, check, rig)
        # One barrier for all checks could outlast the timeout, and NCCL's would keep the shared GPU busy.
        world.end(name)
    dist.destroy_process_group()
    return found


@pytest.mark.parametrize(
    ("backend", "device", "ranks"),
    [
        ("ringops", "cpu", 4),
        ("gloo", "cpu", 4),
        on_gpu("nccl", "cuda:0", 1),
        on_gpu("nccl", "cuda:0", 4),
        on_gpu("ringops", "cuda:0", 4),
        on_gpu("gloo", "cuda:0", 4),
    ],
)
def test_on_a_backend(backend, device, ranks, launch, tmp_path):
    assert launch(failures, ranks, backend, device, tmp_path, env=LOOPBACK) == [[]] * ranks


def example_output():
    del sys.argv[1:]
    with redirect_stdout(StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


def test_the_example_is_as_accurate_as_the_full_softmax(launch):
    sharded, full = map(float, re.findall(r"([\d.]+)%", launch(example_output, 2)[0]))
    assert sharded >= full - 1 and full > 95
