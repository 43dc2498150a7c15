"""The torch.distributed backend's errors, and how its jobs start and end."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import PACKAGE_HOME, free_port
from torch.nn.parallel import DistributedDataParallel
from torch_rig import GPU_ENGINES, TIMEOUT, Rig, assert_passed, attempt, checks_of, same

import ringops

SHORT = timedelta(seconds=0.5)


def sums(rig, group=None):
    dist.all_reduce(data := rig.tensor((5,)), group=group)
    same(data, rig.of_all((5,)).sum(0))


@contextmanager
def fails(kind, message):
    """On a GPU, an error comes from a later wait."""
    with pytest.raises(kind, match=message):
        yield
        dist.barrier()


def meet(rig, name):
    """A barrier that ringops does not see."""
    rig.store.set(f"{name}/{rig.rank}", "")
    rig.store.wait([f"{name}/{rank}" for rank in range(rig.size)])


def check_a_mismatch_fails_only_its_group(rig):
    group = dist.new_group()
    message = "disagree on the count on group 1.*rank 2 is in dist.all_reduce, all_reduce.sum. of 5 float32"
    with fails(ringops.MismatchError, message):
        dist.all_reduce(rig.tensor((4 + (rig.rank == 2),)), group=group)
    sums(rig)


def check_a_mismatch_reaches_works_and_futures(rig):
    data = torch.ones(4, dtype=torch.int32 if rig.rank else torch.float32)
    work = dist.all_reduce(data, async_op=True)
    future = work.get_future()
    chained = future.then(lambda future: future.value())
    for waited in work, future:
        with pytest.raises(ringops.MismatchError, match="disagree on the dtype"):
            waited.wait()
    with pytest.raises(RuntimeError, match="disagree on the dtype"):
        chained.wait()
    assert isinstance(work.exception(), ringops.MismatchError)
    dist.destroy_process_group()
    assert work.get_future().done()


def check_a_failure_that_nobody_waits_for_comes_from_destroy(rig):
    sums(rig)
    with pytest.raises(ringops.MismatchError, match="disagree on the root"):
        dist.broadcast(rig.tensor((4,)), rig.rank // 2, async_op=True)
        dist.destroy_process_group()


def check_an_expired_wait_hides_no_later_failure(rig):
    if rig.rank == 0:
        work = dist.all_reduce(torch.ones(4), async_op=True)
        with pytest.raises(ringops.TimeoutError):
            work.wait(timedelta(milliseconds=10))
    meet(rig, "expired")
    work.wait() if rig.rank == 0 else dist.all_reduce(torch.ones(4))
    with pytest.raises(ringops.MismatchError, match="disagree on the count"):
        dist.all_reduce(torch.ones(4 + rig.rank), async_op=True)
        dist.destroy_process_group()


def check_a_send_must_fit_its_receive(rig):
    if rig.rank < 2:
        with pytest.raises(ringops.MismatchError, match="send of 4 float32 to rank 1.*recv of 5 float32"):
            work = dist.irecv(rig.tensor((5,)), 0) if rig.rank else dist.isend(rig.tensor((4,)), 1)
            work.wait(TIMEOUT)


def check_a_cycle_across_groups(rig):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        sums(rig, group)
    with fails(ringops.DeadlockError, "(?s)rank 0 waits .* on group 1.*rank 1 waits .* on group 2"):
        dist.all_reduce(rig.tensor((4,)), group=groups[rig.rank > 0])


def check_a_cycle_of_first_calls(rig):
    with fails(ringops.DeadlockError, "rank 2 waits for rank 0 in dist.* first call on group 0 from"):
        dist.send(torch.ones(4), rig.next)


def check_a_cycle_across_devices_through_ddp(rig):
    model, group = DistributedDataParallel(torch.nn.Linear(3, 2)), dist.new_group()
    loss = model(torch.ones(3)).sum()
    with fails(ringops.DeadlockError, "rank 0 waits for ranks 1, 2 in dist.all_reduce, .* of 8 float32"):
        sums(rig, group) if rig.rank else loss.backward()


def check_a_group_has_its_own_timeout(rig):
    group = dist.new_group()
    sums(rig, group)
    group.set_timeout(SHORT)
    if rig.rank < 2:
        with pytest.raises(
            ringops.TimeoutError, match="after 500ms: rank . waits for rank 2 in dist.all_reduce"
        ):
            dist.all_reduce(rig.tensor((4,)), group=group, async_op=True).wait(TIMEOUT)
    meet(rig, "late")
    if rig.rank == 2:
        with pytest.raises(ringops.TimeoutError, match="waits for rank 2"):
            sums(rig, group)
    sums(rig)


def check_the_timeout_of_new_group_holds_for_its_first_call(rig):
    group = dist.new_group(timeout=SHORT)
    if rig.rank < 2:
        with pytest.raises(ringops.TimeoutError, match="waits for rank 2 in dist.all_reduce, the first call"):
            sums(rig, group)


def check_a_wait_with_a_timeout_leaves_the_call_running(rig):
    sums(rig)
    data = rig.tensor((5,))
    if rig.rank < 2:
        work = dist.all_reduce(data, async_op=True)
        with pytest.raises(ringops.TimeoutError, match="waits for rank 2 in dist.all_reduce"):
            work.wait(SHORT)
    meet(rig, "waited")
    work.wait() if rig.rank < 2 else dist.all_reduce(data)
    same(data, rig.of_all((5,)).sum(0))


def check_ctrl_c(rig):
    sums(rig)
    if rig.rank == 0:
        # A shell's background jobs ignore SIGINT, and would pass that on.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with fails(KeyboardInterrupt, None):
            dist.all_reduce(rig.tensor((4,)), async_op=True).wait()
    meet(rig, "interrupted")
    if rig.rank:
        with fails(ringops.PeerLostError, "rank 0 was interrupted"):
            dist.all_reduce(rig.tensor((4,)))


def check_a_rank_that_leaves(rig):
    sums(rig)
    if rig.rank == 1:
        dist.destroy_process_group()
    else:
        with fails(ringops.PeerLostError, "rank 1 (left the job|closed the ring) while .* dist.all_reduce"):
            dist.all_reduce(rig.tensor((4,)))


def check_destroy_ends_a_receive_and_completes_a_send(rig):
    dist.irecv(torch.ones(3), rig.previous, tag=1)
    if rig.rank == 0:
        dist.isend(rig.values((3,)), 1)
    elif rig.rank == 1:
        time.sleep(0.2)
        dist.recv(data := torch.ones(3), 0)
        same(data, rig.values((3,), rank=0))
    dist.destroy_process_group()


CHECKS = checks_of(sys.modules[__name__])
outcomes = {}


def run_each_in_a_new_job(device):
    """All jobs meet under the same keys of one store, so each finds the last one's."""
    (store, rank, size), found = next(dist.rendezvous("env://")), {}
    for name, check in CHECKS.items():
        dist.init_process_group("ringops", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        rig = Rig(device, None)
        rig.store = store
        found[name] = attempt(check, rig)
        meet(rig, name)
        if dist.is_initialized():
            found[name] = found[name] or attempt(dist.destroy_process_group)
        if dist.is_initialized():
            dist.distributed_c10d._abort_process_group()
    return found


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("job", ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_ENGINES)])
def test_check(launch, job, name):
    if job not in outcomes:
        outcomes[job] = [dict.fromkeys(CHECKS, "the job did not end well")]
        outcomes[job] = launch(
            run_each_in_a_new_job, 3, "cpu" if job == "cpu" else "cuda:0", env=GPU_ENGINES.get(job)
        )
    assert_passed(outcomes[job], name)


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


def two_hosts_without_gloo():
    start_on_two_hosts()
    assert torch.device("cpu") not in dist.group.WORLD._device_types
    with pytest.raises(ringops.UnavailableError, match="group 0 spans hosts, .* need the gloo engine"):
        sums(Rig("cpu", None))


@pytest.mark.without_gloo
def test_a_build_without_gloo_has_only_cuda_between_hosts(launch):
    launch(two_hosts_without_gloo, 2)
