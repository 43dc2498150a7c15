"""Checks of what runs beside what: works, futures, sends and receives, groups, threads and streams."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch_rig import same

import ringops

LARGE = (3 << 20,)


@contextmanager
def ahead(rig, is_real):
    """Rank 0 goes through it before the others enter. A rehearsal comes first, since a GPU waits for
    all its streams when it loads a kernel."""
    if is_real and rig.rank:
        dist.barrier(rig.gloo)
    yield
    if is_real and not rig.rank:
        dist.barrier(rig.gloo)


def check_async_calls_return_before_the_peers_come(rig):
    for is_real in False, True:
        data, strided = rig.tensor((1000,)), rig.tensor((4, 3), layout="sliced")
        with ahead(rig, is_real):
            first, second = dist.all_reduce(data, async_op=True), dist.all_reduce(strided, async_op=True)
            doubled = second.get_future().then(lambda future: future.value()[0] * 2)
            assert rig.rank or not is_real or not first.is_completed()
        same(doubled.wait(), rig.of_all((4, 3)).sum(0) * 2)
        same(first.get_future().wait(), [rig.of_all((1000,)).sum(0)])
        assert first.wait(timedelta(seconds=30)) and first.is_completed() and first.exception() is None


def check_calls_run_in_the_order_issued(rig):
    data = rig.tensor((300,), torch.float64)
    for index in range(20):
        dist.all_reduce(data, async_op=index % 5 != 4)
    same(data, rig.of_all((300,), torch.float64).sum(0) * rig.size**19)


def check_a_blocking_call_follows_copies_on_the_cpu(rig):
    group, total = dist.new_group(), rig.of_all((4, 3)).sum(0)
    for then in "all_reduce", "barrier", "async barrier":
        data, may_return = torch.empty(3, 4).t().copy_(rig.values((4, 3))), threading.Event()
        with ahead(rig, True):
            # It holds up the thread that would copy the next call's result.
            future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
            if not rig.rank:
                future.then(lambda _, may_return=may_return: may_return.wait(60))
            dist.all_reduce(data, group=group, async_op=True)
        if then == "all_reduce":
            dist.all_reduce(data, group=group)
        elif work := dist.barrier(group, async_op=then != "barrier"):
            work.wait()
        seen = data.clone()
        may_return.set()
        same(seen, total * (rig.size if then == "all_reduce" else 1), then)
    dist.destroy_process_group(group)


def check_memory_in_flight_is_not_reused(rig):
    for is_real in False, True:
        blocker, output, input = rig.tensor((1,)), rig.tensor((rig.size, 1 << 16)), rig.tensor((1 << 16,))
        with ahead(rig, is_real):
            dist.all_reduce(blocker, async_op=True)
            work = dist.group.WORLD._allgather_base(output, input)
            del input
            others = [torch.full((1 << 16,), -1.0, device=rig.device) for _ in range(8)]
        work.wait()
        same(output, rig.of_all((1 << 16,)))
        del others


def check_calls_follow_the_current_stream(rig):
    is_gpu = rig.device.type == "cuda"
    for is_async in False, True:
        data = rig.tensor(LARGE)
        with torch.cuda.stream(torch.cuda.Stream() if is_gpu else None):
            if is_gpu:
                torch.cuda.synchronize()
                torch.cuda._sleep(50_000_000)
            work = dist.all_reduce(data.mul_(2), async_op=is_async)
            assert not is_async or work.wait()
            same(data.add_(1), rig.of_all(LARGE).sum(0) * 2 + 1)


def check_a_callback_makes_a_call(rig):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True, group=group).get_future().wait()[0]

    group = dist.new_group()
    future = dist.all_reduce(rig.tensor((9,)), async_op=True, group=group).get_future().then(again)
    same(future.wait(), rig.of_all((9,)).sum(0) * rig.size)
    dist.destroy_process_group(group)


def check_inference_mode(rig):
    with torch.inference_mode():
        data = rig.tensor((4, 3), layout="transposed")
        future = dist.all_reduce(data, async_op=True).get_future().then(lambda done: done.value())
    future.wait()
    same(data, rig.of_all((4, 3)).sum(0))


def check_send_and_recv(rig):
    for dtype, shape in (torch.float32, (4, 3)), (torch.int16, (2, 5)), (torch.float32, (0, 2)):
        data = rig.tensor(shape, dtype, "transposed")
        if rig.rank:
            assert dist.recv(data, rig.previous) == rig.previous
        if rig.next:
            dist.send(data, rig.next)
        same(data, rig.values(shape, dtype, rank=0))


def check_all_send_first(rig):
    peers = [peer for peer in range(rig.size) if peer != rig.rank]
    for shape in (5,), LARGE:
        inputs, outputs = [rig.tensor(shape, salt=peer) for peer in peers], [rig.tensor(shape) for _ in peers]
        works = [dist.isend(input, peer) for input, peer in zip(inputs, peers, strict=True)]
        works += [dist.irecv(output, peer) for output, peer in zip(outputs, peers, strict=True)]
        assert all(work.wait() for work in works)
        same(outputs, [rig.values(shape, rank=peer, salt=rig.rank) for peer in peers])


def check_batch_round_a_ring(rig):
    group = dist.new_group()
    outputs = [rig.tensor(LARGE), rig.tensor((4, 3), layout="sliced")]
    ops = [dist.P2POp(dist.isend, rig.tensor(output.shape), rig.next, group) for output in outputs]
    ops += [dist.P2POp(dist.irecv, output, rig.previous, group) for output in outputs]
    assert all(work.wait() for work in dist.batch_isend_irecv(ops))
    same(outputs, [rig.values(output.shape, rank=rig.previous) for output in outputs])
    dist.destroy_process_group(group)


def check_tags_on_the_cpu(rig):
    tags = [0, 7, 7, *range(100, 140)]
    threads = len(os.listdir("/proc/self/task"))
    works = [dist.isend(rig.values((2, 3), salt=at), rig.next, tag=tag) for at, tag in enumerate(tags)]
    for at in [*reversed(range(3, len(tags))), 1, 2, 0]:
        dist.recv(output := rig.tensor((2, 3), layout="transposed").cpu(), rig.previous, tag=tags[at])
        same(output, rig.values((2, 3), rank=rig.previous, salt=at))
    assert all(work.wait() for work in works)
    assert len(os.listdir("/proc/self/task")) <= threads + 8

    # A receive ends while an earlier one, with another tag, is still posted.
    first, second = (dist.irecv(output := torch.zeros(1), rig.previous, tag=tag) for tag in (1, 2))
    dist.send(torch.tensor([float(rig.rank)]), rig.next, tag=2)
    second.wait()
    assert output.item() == rig.previous
    dist.barrier()
    dist.send(torch.ones(1), rig.next, tag=1)
    first.wait()

    works = [dist.isend(torch.ones(2), rig.next, tag=tag) for tag in (1, 17)]
    dist.recv(torch.ones(2), rig.previous, tag=17)
    with pytest.raises(ringops.MismatchError, match=f"on the count.*rank {rig.previous} sent .* with tag 1,"):
        dist.recv(torch.ones(3), rig.previous, tag=1)
    assert all(work.wait() for work in works)


def check_receives_from_any_rank_keep_their_order(rig):
    for tag in [0, 9] * 20:
        outputs = [torch.tensor([float(at * rig.rank)]) for at in range(6)]
        if rig.rank == 1:
            works = [dist.isend(data, 0, tag=tag) for data in outputs]
        else:
            sources = [None, None, 1, None, 1, 1] if rig.rank == 0 else []
            works = [
                dist.irecv(data, source, tag=tag) for data, source in zip(outputs, sources, strict=False)
            ]
        assert all(work.wait() for work in works)
        assert rig.rank or [data.item() for data in outputs] == list(range(6))
    dist.barrier()


def check_even_splits_on_one_rank_only(rig):
    rows = [[2 if 0 in (a, b) else a + 2 * b for b in range(rig.size)] for a in range(rig.size)]
    sent, received = rows[rig.rank], [row[rig.rank] for row in rows]
    data = torch.full((sum(sent), 3), float(rig.rank), device=rig.device)
    output = data.new_zeros(sum(received), 3)
    dist.all_to_all_single(output, data, *([received, sent] if rig.rank else []))
    same(output[:, 0], torch.arange(float(rig.size)).repeat_interleave(torch.tensor(received)))


def check_any_source_on_the_cpu(rig):
    group = dist.new_group()
    for _ in range(2):
        if rig.rank:
            dist.send(rig.values((3,)), 0, group)
        else:
            outputs = [torch.zeros(3) for _ in range(1, rig.size)]
            received = {dist.recv(output, group=group): output for output in outputs}
            same(received, {rank: rig.values((3,), rank=rank) for rank in range(1, rig.size)})
        dist.barrier()


def check_groups(rig):
    for ranks in [0, rig.size - 1], [rig.size - 1], [0, rig.size - 1]:
        group = dist.new_group(ranks, group_desc="ends")
        if rig.rank in ranks:
            assert (group.name(), group.group_desc, group.size()) == ("ringops", "ends", len(ranks))
            for device in "cpu", rig.device:
                dist.all_reduce(data := rig.values((5,)).to(device), group=group)
                same(data, rig.of_all((5,))[ranks].sum(0))
            dist.broadcast(data := rig.tensor((5,)), ranks[-1], group)
            same(data, rig.values((5,), rank=ranks[-1]))
            dist.barrier(group)
            dist.destroy_process_group(group)
            with pytest.raises(ringops.InvalidError, match="has been destroyed"):
                group.allreduce([data])


def check_threads_with_a_group_each(rig):
    groups, first_is_done = [dist.new_group(), dist.new_group()], threading.Event()

    def total(index):
        # For a while rank 0 waits only in one group, and the others only in the other.
        if index == (rig.rank == 0):
            first_is_done.wait(0.4)
        dist.all_reduce(data := rig.values((5,), salt=index), group=groups[index])
        first_is_done.set()
        return data

    with ThreadPoolExecutor(2) as threads:
        same(list(threads.map(total, [0, 1])), [rig.of_all((5,), salt=index).sum(0) for index in (0, 1)])


def check_functional_collectives(rig):
    world, data, every = dist.group.WORLD, rig.tensor((rig.size, 3)), rig.of_all((rig.size, 3))
    total = functional.all_reduce(data, "sum", world)
    dist.all_reduce(total, dist.ReduceOp.MAX)
    same(total.cpu(), every.sum(0))
    name, ops = world.group_name, torch.ops._c10d_functional
    same(ops.wait_tensor(ops.all_gather_into_tensor(data, rig.size, name)), every.flatten(0, 1))
    same(ops.wait_tensor(ops.reduce_scatter_tensor(data, "max", rig.size, name))[0], every.amax(0)[rig.rank])
    same(functional.all_to_all_single(data, None, None, world).wait(), every[:, rig.rank])
    same(functional.broadcast(data, 1, world).wait(), every[1])
    same([each.wait() for each in functional.all_reduce_coalesced([data], "min", world)], [every.amin(0)])


def check_a_forked_worker_harms_nothing(rig):
    def collate(batch):
        with pytest.raises(ringops.InvalidError, match="forked"):
            dist.all_reduce(torch.ones(1))
        return batch[0]

    loader = torch.utils.data.DataLoader(
        [1, 2], num_workers=1, collate_fn=collate, multiprocessing_context="fork"
    )
    assert list(loader) == [1, 2]
    dist.all_reduce(data := rig.tensor((3,)))
    same(data, rig.of_all((3,)).sum(0))
