"""The torch.distributed backend's errors."""

import functools
import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import press_control_c_during
from torch.nn.parallel import DistributedDataParallel
from torch_rig import GPU_ENGINES, SHORT, TIMEOUT, Rig, assert_passed, attempt, checks_of, same, sums

import ringops

# Rank 2 stays away, and on a busy machine another may not come in a SHORT time either.
WAITS_FOR_2 = "waits for (rank|ranks [01],) 2"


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


def check_a_handled_error_hides_no_other_from_destroy(rig):
    with pytest.raises(ringops.MismatchError, match="disagree on the count"):
        dist.all_reduce(torch.ones(4 + rig.rank), group=dist.new_group())
    with pytest.raises(ringops.MismatchError, match="disagree on the root"):
        dist.broadcast(rig.tensor((4,)), rig.rank // 2, async_op=True)
        dist.destroy_process_group()


def check_a_failed_output_reaches_no_other_call(rig):
    other, data = dist.new_group(), torch.ones(5)
    dist.all_reduce(data[: 4 + (rig.rank == 2)], async_op=True)
    with pytest.raises(ringops.MismatchError, match="disagree on the count on group 0"):
        dist.all_reduce(data, group=other)


def check_a_cycle_through_a_call_that_waits_for_its_input(rig):
    data = torch.ones(1)
    assert all(work.wait() for work in [dist.isend(data, rig.next), dist.irecv(data, rig.previous)])
    dist.irecv(data, rig.previous)
    with pytest.raises(ringops.DeadlockError, match="rank 1 waits for rank 0 in dist.recv"):
        dist.send(data, rig.next)


def check_a_timeout_of_zero(rig):
    group = dist.new_group()
    if rig.rank == 0:
        with pytest.raises(ringops.TimeoutError, match="rank 0 waits for ranks 1, 2 in dist.barrier"):
            group.monitored_barrier(timedelta(0))
    meet(rig, "no time")
    if rig.rank:
        group.monitored_barrier(TIMEOUT)
    # It does not limit the meeting itself.
    time.sleep(0.1 * rig.rank)
    ringops.torch.create_group(
        dist.PrefixStore("zero", rig.store), rig.rank, rig.size, timedelta(0)
    ).shutdown()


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
            ringops.TimeoutError, match=f"after 500ms: rank . {WAITS_FOR_2} in dist.all_reduce"
        ):
            # On the CPU, a wait's own timeout would replace the group's.
            dist.all_reduce(data := rig.tensor((4,)), group=group, async_op=True).wait(
                *[TIMEOUT] * data.is_cuda
            )
    meet(rig, "late")
    if rig.rank == 2:
        with pytest.raises(ringops.TimeoutError, match=WAITS_FOR_2):
            sums(rig, group)
    sums(rig)


def check_the_timeout_of_new_group_holds_for_its_first_call(rig):
    group = dist.new_group(timeout=SHORT)
    if rig.rank < 2:
        with pytest.raises(ringops.TimeoutError, match=f"{WAITS_FOR_2} in dist.all_reduce, the first call"):
            sums(rig, group)


def check_a_wait_with_a_timeout_leaves_the_call_running(rig):
    sums(rig)
    data = rig.tensor((5,))
    if rig.rank < 2:
        work = dist.all_reduce(data, async_op=True)
        with pytest.raises(ringops.TimeoutError, match=f"{WAITS_FOR_2} in dist.all_reduce"):
            work.wait(SHORT)
    meet(rig, "waited")
    work.wait() if rig.rank < 2 else dist.all_reduce(data)
    same(data, rig.of_all((5,)).sum(0))


def check_shapes_must_agree(rig):
    dist.all_reduce(flat_or_not := rig.tensor((6,)).view([(6,), (2, 3), (1, 2, 3)][rig.rank]))
    same(flat_or_not.view(6), rig.of_all((6,)).sum(0))
    with fails(ringops.MismatchError, r"on the shape.*\[2, 3\].*\[3, 2\]"):
        dist.all_reduce(rig.tensor((3, 2) if rig.rank else (2, 3)))


def check_sparse_shapes_must_agree(rig):
    with pytest.raises(ringops.MismatchError, match=r"rank 0 has shape \[2, 3\].*rank 2 has shape \[3, 3\]"):
        dist.all_reduce(rig.tensor((2 + (rig.rank == 2), 3)).to_sparse())
    sums(rig)


def check_a_dtype_that_travels_as_bytes_is_compared(rig):
    with fails(ringops.MismatchError, "on the dtype"):
        dist.broadcast(rig.tensor((4,), torch.uint8).view(torch.bits8 if rig.rank else torch.uint8), 0)


def check_a_scatter_does_not_meet_a_gather(rig):
    blocks = [rig.tensor((2,)) for _ in range(rig.size)]
    with fails(ringops.MismatchError, "on the operator(?=.*dist.scatter)(?=.*dist.gather)"):
        if rig.rank == 1:
            dist.gather(rig.tensor((2,)), blocks, 1)
        else:
            dist.scatter(rig.tensor((2,)), blocks if rig.rank == 0 else None, 0)


def check_a_first_call_that_times_out_spares_the_other_groups(rig):
    group = dist.new_group(timeout=SHORT)
    if rig.rank:
        meet(rig, "timed out")
    with pytest.raises(ringops.TimeoutError, match="rank 0 waits for ranks 1, 2"):
        dist.all_reduce(torch.ones(1), group=group)
    if not rig.rank:
        meet(rig, "timed out")
    sums(rig)


def check_a_deadline_starts_with_the_wait_and_a_call_may_have_its_own(rig):
    group = dist.new_group()
    dist.barrier(group)
    group.set_timeout(SHORT)
    receive = dist.irecv(data := torch.zeros(1), rig.previous, group)
    time.sleep((1 + (rig.rank == 0)) * 2 * SHORT.total_seconds())
    options = dist.BarrierOptions()
    options.timeout = TIMEOUT
    group.barrier(options).wait()
    group.set_timeout(TIMEOUT)
    dist.send(torch.tensor([float(rig.rank)]), rig.next, group)
    receive.wait()
    assert data.item() == rig.previous


def check_a_thread_or_a_wait_with_a_timeout_is_no_deadlock(rig):
    data = torch.zeros(1)
    if rig.rank == 0:
        thread = threading.Timer(1, dist.send, (data + 1, 1))
        thread.start()
        dist.barrier()
        thread.join()
        reply = dist.irecv(data, 1)
        with pytest.raises(ringops.TimeoutError):
            reply.wait(SHORT)
        dist.send(torch.ones(1), 1)
        reply.wait()
        assert data.item() == 2
    else:
        if rig.rank == 1:
            dist.recv(data, 0)
        dist.barrier()
        if rig.rank == 1:
            dist.recv(data, 0)
            dist.send(data + 1, 0)
    dist.barrier()


def check_a_standing_receive_has_no_deadline_while_others_are_waited_for(rig):
    for source in 1, None:
        group = dist.new_group([0, 1], timeout=4 * SHORT)
        if rig.rank == 0:
            standing = [dist.irecv(torch.zeros(1), source, group, tag) for tag in (2, 3)]
            meet(rig, f"posted for {source}")
            dist.recv(torch.zeros(1), source, group, tag=1)
            time.sleep(6 * SHORT.total_seconds())
            meet(rig, f"slept for {source}")
            for tag, work in enumerate(standing, 2):
                assert work.wait() and work.result()[0].item() == tag
            never = dist.irecv(torch.zeros(1), source, group, tag=4)
            with pytest.raises(ringops.TimeoutError):
                never.wait()
        else:
            for step, tags in ("posted", [1]), ("slept", [3, 2]):
                meet(rig, f"{step} for {source}")
                for tag in tags if rig.rank == 1 else ():
                    dist.send(torch.tensor([float(tag)]), 0, group, tag)
        meet(rig, f"timed out for {source}")
        if rig.rank == source:
            with pytest.raises(ringops.TimeoutError):
                dist.send(torch.ones(1), 0, group, tag=4)


def check_a_thread_in_a_backward_pass_may_still_call(rig):
    def add(*groups):
        for group in groups:
            dist.all_reduce(torch.ones(1), group=group)

    first, second = dist.new_group(), dist.new_group()
    add(first, second)
    if rig.rank:
        add(second, first)
        return
    loss = torch.ones(1, requires_grad=True).sum()
    # A hook that is no Python function sleeps with the frame of the backward pass on top, as a kernel runs.
    loss.register_hook(functools.partial(next, map(time.sleep, [1])))
    thread = threading.Thread(target=lambda: (loss.backward(), add(second)))
    thread.start()
    try:
        add(first)
    finally:
        thread.join()


def check_a_callback_can_wait_for_a_future_of_its_own_group(rig):
    def add_again(future):
        later = dist.all_reduce(future.value()[0], async_op=True).get_future()
        meet(rig, "second future")
        return torch.futures.wait_all([later])[0]

    if rig.rank:
        meet(rig, "first future")
        dist.all_reduce(data := torch.ones(1))
        meet(rig, "second future")
        dist.all_reduce(data)
    else:
        done = threading.Event()
        future = dist.all_reduce(data := torch.ones(1), async_op=True).get_future().then(add_again)
        future.add_done_callback(lambda _: done.set())
        meet(rig, "first future")
        assert done.wait(TIMEOUT.total_seconds())
    assert data.item() == rig.size**2


def check_an_input_must_have_the_shape_that_its_list_states(rig):
    with pytest.raises(ringops.InvalidError, match=r"has shape \[2, 3\], but .* has \[3, 2\]"):
        dist.all_gather([rig.tensor((3, 2)) for _ in range(rig.size)], rig.tensor((2, 3)))
    dist.all_gather(outputs := [rig.tensor((1, 6)) for _ in range(rig.size)], rig.tensor((2, 3)))
    same(torch.cat(outputs), rig.of_all((2, 3)).flatten(1))


def check_tensors_with_very_many_axes(rig):
    shape = (rig.size, *[2] * 11)
    dist.all_to_all_single(output := rig.tensor(shape).zero_(), rig.tensor(shape))
    same(output, rig.of_all(shape)[:, rig.rank])
    with fails(ringops.MismatchError, "disagree on the shape"):
        dist.all_reduce(rig.tensor((2, 3, *[1] * 10) if rig.rank else (3, 2, *[1] * 10)))


def check_a_cycle_beside_a_thread_is_printed_and_times_out(rig):
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        dist.all_reduce(torch.ones(1), group=group)
        group.set_timeout(timedelta(seconds=4))
    threading.Thread(target=(done := threading.Event()).wait).start()
    with tempfile.TemporaryFile("w+") as said:
        stderr = os.dup(2)
        os.dup2(said.fileno(), 2)
        try:
            with pytest.raises(ringops.TimeoutError):
                dist.all_reduce(torch.ones(1), group=groups[rig.rank == 0])
        finally:
            os.dup2(stderr, 2)
            done.set()
        said.seek(0)
        assert said.read().count("ranks wait for each other") == (rig.rank == 0)


def check_a_wrong_tag_is_named(rig):
    if rig.rank == 0:
        dist.send(torch.ones(1), 1, tag=5)
        dist.destroy_process_group()
    elif rig.rank == 1:
        with pytest.raises(ringops.PeerLostError, match="no receive has taken tag 5 from rank 0"):
            dist.recv(torch.ones(1), 0, tag=6)


def check_the_first_cause_passes_through_destroy(rig):
    if rig.rank:
        dist.recv(torch.ones(1), rig.previous)
    if rig.next:
        dist.send(torch.ones(1), rig.next)
    if rig.rank == 0:
        return dist.destroy_process_group()
    with pytest.raises(ringops.PeerLostError, match="^rank 0 (closed|left)"):
        dist.recv(torch.ones(1), rig.previous)
    dist.destroy_process_group()


def check_ctrl_c(rig):
    sums(rig)
    if rig.rank == 0:
        with fails(KeyboardInterrupt, None):
            press_control_c_during(dist.all_reduce(rig.tensor((4,)), async_op=True).wait)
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
