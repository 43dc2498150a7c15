"""Going on after a death under torch. The agreement itself is tested in Rust."""

import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch_rig import GPU_ENGINES, TIMEOUT, same

import ringops
from ringops.torch import create_group, shrink

KILLED = -signal.SIGKILL


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def assert_sums(group, ranks, device="cpu"):
    """`ranks` are those that the group's processes were started with."""
    for is_async in False, True:
        values = torch.arange(1.0, 1001.0, device=device) * 2 ** int(os.environ["RANK"])
        work = dist.all_reduce(values, group=group, async_op=is_async)
        assert not is_async or work.wait(TIMEOUT)
        dist.barrier(group)
        same(values, torch.arange(1.0, 1001.0) * sum(2**rank for rank in ranks))


def assert_backward_raises_an_earlier_failure(group):
    """As in DDP, whose call can fail before it has asked for the future."""

    def reduce(gradient):
        work = dist.all_reduce(gradient.clone(), group=group, async_op=True)
        while not work.is_completed():
            time.sleep(0.001)
        work.get_future()

    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(reduce)
    with pytest.raises(ringops.PeerLostError):
        weight.sum().backward()


def lose_the_store_and_then_more(hosts):
    os.environ["RINGOPS_HOST"] = hosts[int(os.environ["RANK"])]
    dist.init_process_group("ringops", timeout=TIMEOUT)
    rank, pair = dist.get_rank(), dist.new_group([2, 3])
    if rank in (1, 4):
        outside = create_group(dist.PrefixStore("outside", dist.group.WORLD.get_group_store()), rank // 4, 2)
    dist.barrier()
    if rank == 0:
        die()
    elif rank == 1:
        # It dies inside the agreement, which rank 4 holds up.
        threading.Timer(0.2, die).start()
    elif rank == 2:
        # Rank 3 never joins either ring, and nobody waits for these calls' failure.
        dist.isend(torch.ones(1), 3)
        dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(ringops.PeerLostError, match="rank 3 began to shrink group 0"):
            dist.all_reduce(torch.ones(1), group=pair)
    elif rank == 4:
        dist.new_group([4])
        with pytest.raises(ringops.PeerLostError, match="died"):
            outside.recv([torch.ones(1)], 0, 0).wait()
    group = shrink()
    assert dist.get_process_group_ranks(group) == [2, 3, 4]
    assert (dist.get_rank(), dist.get_rank(group), dist.get_world_size(group)) == (rank, rank - 2, 3)
    assert_sums(group, [2, 3, 4])
    with pytest.raises(ringops.InvalidError, match="group 0 has been destroyed by a shrink; pass the group"):
        dist.barrier()
    # Rank 4 has made one group more than the others.
    pair = dist.new_group([3, 4])
    if rank > 2:
        assert_sums(pair, [3, 4])
    dist.barrier(group)

    if rank == 3:
        die()
    with pytest.raises(ringops.PeerLostError, match=r"^rank 3 died"):
        dist.all_reduce(torch.ones(1), group=group)
    assert_backward_raises_an_earlier_failure(group)
    old, group = group, shrink(group)
    with pytest.raises(ringops.InvalidError, match="has been destroyed"):
        shrink(old)
    names = [f"from {rank}"]
    dist.broadcast_object_list(names, src=4, group=group)
    assert names == ["from 4"]
    # One survivor leaves the end to the exit.
    if rank == 2:
        dist.destroy_process_group()
    return dist.is_initialized()


@pytest.mark.parametrize("hosts", ["aaaaa", pytest.param("ababb", marks=pytest.mark.gloo)])
def test_survivors_keep_their_global_ranks_and_end_with_status_0(launch, hosts):
    outcomes = launch(lose_the_store_and_then_more, 5, hosts, statuses=[KILLED, KILLED, 0, KILLED, 0])
    assert outcomes == [None, None, False, None, True]


def use_shrink_group():
    dist.init_process_group("ringops", timeout=TIMEOUT)
    rank, trio, gloo = dist.get_rank(), dist.new_group([1, 2, 3]), dist.new_group(backend="gloo")
    with pytest.raises(ringops.InvalidError, match="only one of the ringops backend"):
        shrink(gloo)
    alone = create_group(dist.PrefixStore("alone", dist.group.WORLD.get_group_store()), rank, 4, TIMEOUT)
    if rank in (1, 3):
        # A healthy group: its calls end first, and the others stay.
        dist.all_reduce(last := torch.tensor([float(rank)]), group=trio, async_op=True)
        pair = dist.shrink_group([1], trio)
        same(last, torch.tensor([6.0]))
        assert dist.get_process_group_ranks(pair) == [1, 3]
        assert_sums(pair, [1, 3])
    elif rank == 2:
        dist.all_reduce(torch.tensor([2.0]), group=trio)
    dist.barrier()

    if rank == 0:
        die()
    with pytest.raises(ringops.PeerLostError, match="rank 0 died"):
        dist.all_reduce(torch.ones(1))
    alone = shrink(alone)
    alone.allreduce([total := torch.tensor([float(rank)])]).wait()
    same(total, torch.tensor([6.0]))
    alone.shutdown()
    assert dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT) is dist.group.WORLD
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (rank - 1, 3, "ringops")
    assert_sums(None, [1, 2, 3])
    pair = dist.new_group([0, 2])
    if rank == 2:
        return
    assert_sums(pair, [1, 3])
    options = dist.ProcessGroupGloo._Options()
    options._timeout = timedelta(seconds=77)
    group = dist.shrink_group([1], pg_options=options)
    assert (dist.get_rank(), group.options._timeout) == (rank // 2, options._timeout)
    assert_sums(None, [1, 3])
    dist.destroy_process_group()


def test_torchs_shrink_group_renumbers_the_default_group(launch):
    launch(use_shrink_group, 4, statuses=[KILLED, 0, 0, 0])


def test_the_ddp_example_ends_with_the_gradients_of_one_process():
    example = Path(__file__).parents[2] / "examples" / "ddp_recovery.py"
    result = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, timeout=240, check=False
    )
    assert result.returncode == 0, result.stderr
    for words in "rank 0 died", "going on with [1, 2, 3, 4]", "rank 3 died", "going on with [1, 2, 4]":
        assert words in result.stdout
    assert result.stdout.count("has the weights and gradients of one process") == 3


def lose_two_ranks_on(device):
    """Rank 0 is lost in a blocking call, and rank 2 in DDP's backward pass."""
    dist.init_process_group("ringops", timeout=TIMEOUT)
    rank, model = dist.get_rank(), torch.nn.Linear(8, 1, bias=False).to(device)
    assert_sums(None, [0, 1, 2, 3], device)
    if rank == 0:
        time.sleep(0.3)
        die()
    with pytest.raises(ringops.PeerLostError, match="rank 0 died"):
        dist.all_reduce(torch.ones(1 << 20, device=device))
        dist.barrier()
    start, group = time.monotonic(), shrink()
    assert_sums(group, [1, 2, 3], device)
    print(f"rank {rank} has summed again {time.monotonic() - start:.3f} s after its error", flush=True)

    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    for step in range(3):
        model.zero_grad()
        loss = ddp(torch.arange(8.0, device=device) * 3 * rank).sum()
        if step < 2:
            loss.backward()
            dist.barrier(group)
            torch.testing.assert_close(model.weight.grad.cpu(), torch.arange(8.0)[None] * 6)
    if rank == 2:
        time.sleep(0.3)
        die()
    with pytest.raises(ringops.PeerLostError, match="rank 2 died"):
        loss.backward()
        dist.barrier(group)
    group = dist.shrink_group([1], group)
    assert_sums(group, [1, 3], device)
    dist.destroy_process_group()
    return dist.is_initialized()


@pytest.mark.parametrize(
    ("device", "env"),
    [
        pytest.param("cpu", {}, id="cpu", marks=pytest.mark.slow),
        *(pytest.param("cuda", env, id=name, marks=pytest.mark.gpu) for name, env in GPU_ENGINES.items()),
    ],
)
def test_a_job_goes_on_after_a_call_and_a_backward_pass_have_failed(launch, device, env):
    outcomes = launch(lose_two_ranks_on, 4, device, env=env, statuses=[KILLED, 0, KILLED, 0])
    assert outcomes == [None, False, None, False]


def meet_first_calls_after_their_rank_began_to_shrink():
    dist.init_process_group("ringops", timeout=TIMEOUT)
    rank, pair, data = dist.get_rank(), dist.new_group([1, 2]), torch.ones(3)
    dist.barrier()
    if rank == 0:
        die()
    elif rank == 2:
        dist.irecv(data[:1], 1)
        time.sleep(0.1)  # That ring's thread has started, and the next one's has not.
        dist.all_reduce(data[1:], group=pair, async_op=True)
    else:
        time.sleep(1)
        for call in lambda: dist.send(data[:1], 2), lambda: dist.all_reduce(data[1:], group=pair):
            with pytest.raises(ringops.PeerLostError):
                call()
                dist.barrier()
    assert_sums(shrink(), [1, 2])


def test_a_shrink_ends_the_rings_that_were_being_made(launch):
    launch(meet_first_calls_after_their_rank_began_to_shrink, 3, statuses=[KILLED, 0, 0])
