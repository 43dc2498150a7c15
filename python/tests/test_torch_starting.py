"""How the torch.distributed backend's jobs start and end, on one host and on two."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import PACKAGE_HOME, free_port
from torch_rig import GPU_ENGINES, SHORT, TIMEOUT, Rig, sums

import ringops


def start_and_end_in_many_ways(folder, port):
    rank = int(os.environ["RANK"])
    seat = {"rank": rank, "world_size": 3, "timeout": TIMEOUT}
    for method in f"file://{folder}/store", f"tcp://127.0.0.1:{port}":
        dist.init_process_group("ringops", method, **seat)
        sums(Rig("cpu", None))
        dist.destroy_process_group()

    dist.init_process_group("gloo", f"file://{folder}/gloo", **seat)
    pair = dist.new_group([0, 2], backend="ringops")
    if rank != 1:
        dist.all_reduce(data := torch.tensor(rank + 1), group=pair)
        assert data == 4
    dist.barrier()
    dist.destroy_process_group()

    if rank == 0:
        with pytest.raises(ringops.TimeoutError, match="rank 0 waits for ranks 1, 2 to start the job"):
            dist.init_process_group("ringops", store=dist.HashStore(), **seat | {"timeout": SHORT})
        dist.distributed_c10d._world.group_count = 0

    # Rank 2 is killed, rank 1 does not catch an exception, and rank 0 does not destroy its groups.
    dist.init_process_group("ringops", timeout=TIMEOUT)
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.barrier(pair)
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(ringops.PeerLostError, match="rank 2 died while .* dist.barrier"):
        dist.barrier()
    if rank == 1:
        raise KeyError("a mistake")
    with pytest.raises(ringops.PeerLostError, match="rank 1 ended with KeyError: 'a mistake'"):
        dist.barrier(pair)


def test_jobs_start_and_end_in_many_ways(launch, tmp_path):
    launch(start_and_end_in_many_ways, 3, tmp_path, free_port(), statuses=[0, 1, -signal.SIGKILL])


RESTARTED = """
import os, torch, torch.distributed as dist, ringops.torch
dist.init_process_group("ringops")
data = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(data)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os._exit(1)
dist.all_reduce(data, async_op=True).get_future().then(lambda _: os.write(1, f"total {data}\\n".encode()))
"""


def test_a_restarted_job_meets_again_and_exits_without_destroy():
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--no-python"]
    variables = os.environ | {"PYTHONPATH": PACKAGE_HOME}
    done = subprocess.run(
        [*command, sys.executable, "-c", RESTARTED],
        env=variables,
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert (done.returncode, re.findall("total .*", done.stdout)) == (0, ["total 6"] * 2), done.stderr


@pytest.mark.skipif(torch.__version__ < "2.14", reason="older torch reads no entry points")
def test_an_installed_package_needs_no_import(tmp_path):
    project = Path(__file__).parents[2].joinpath("pyproject.toml").read_text()
    group, target = re.search(r'entry-points\."(.*)"]\nringops = "(.*)"', project).groups()
    (installed := tmp_path / "ringops-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: ringops\nVersion: 0\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nringops = {target}\n")
    script = "import torch.distributed as dist\n"
    script += "dist.init_process_group('ringops', store=dist.HashStore(), rank=0, world_size=1)\n"
    script += "print(type(dist.group.WORLD).__module__)"
    variables = os.environ | {"PYTHONPATH": PACKAGE_HOME}
    printed = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=variables, timeout=240
    )
    assert printed == b"ringops.torch._group\n"


def start_on_two_hosts():
    os.environ["RINGOPS_HOST"] = os.environ["RANK"]
    dist.init_process_group("ringops", timeout=TIMEOUT)


def two_hosts(device):
    start_on_two_hosts()
    sums(rig := Rig(device, None))
    dist.all_gather_object(ranks := [None] * 2, rig.rank)
    assert ranks == [0, 1]
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.gloo), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
def test_ranks_on_two_hosts_meet(launch, device):
    launch(two_hosts, 2, device, env=GPU_ENGINES["nccl"])


def two_hosts_with_the_store_on_rank_1(port):
    rank = int(os.environ["RANK"])
    os.environ["RINGOPS_HOST"] = str(rank)
    store = dist.TCPStore("127.0.0.1", port, 2, rank == 1, TIMEOUT)
    dist.init_process_group("ringops", store=store, rank=rank, world_size=2, timeout=TIMEOUT)
    sums(Rig("cpu", None))
    dist.destroy_process_group()


@pytest.mark.gloo
def test_the_store_need_not_be_on_rank_0(launch):
    launch(two_hosts_with_the_store_on_rank_1, 2, free_port())


def two_hosts_without_gloo():
    start_on_two_hosts()
    assert torch.device("cpu") not in dist.group.WORLD._device_types
    with pytest.raises(ringops.UnavailableError, match="group 0 spans hosts, .* need the gloo engine"):
        sums(Rig("cpu", None))
    with pytest.raises(ringops.UnavailableError, match="need the gloo engine"):
        dist.barrier()


@pytest.mark.without_gloo
def test_a_build_without_gloo_has_only_cuda_between_hosts(launch):
    launch(two_hosts_without_gloo, 2, env={"CUDA_VISIBLE_DEVICES": ""})
