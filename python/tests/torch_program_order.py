"""Checks that calls which nobody waits for act in the order issued on the tensors that they share."""

import random

import pytest
import torch
import torch.distributed as dist
from torch_collectives import all_gather_single, reduce_scatter_single
from torch_contract import own_group
from torch_ordering import ahead
from torch_rig import same

import ringops

VIEWS = [
    lambda data, at: data[at],
    lambda data, at: data[:, at],
    lambda data, at: data[at % 5 : at % 5 + 2, :3],
    lambda data, at: data.view(-1)[at * 5 : at * 5 + 6].view(3, 2).t(),
]


def random_call(rig, chance, data, groups):
    """Issues a call on two views of 6 elements, and returns its works. All ranks draw the same."""
    output, input = (chance.choice(VIEWS)(data, chance.randrange(6)) for _ in range(2))
    options = {"group": chance.choice(groups), "async_op": chance.random() < 0.9}
    root, op = chance.randrange(rig.size), chance.choice([dist.ReduceOp.SUM, dist.ReduceOp.MAX])
    row, column, block = data[chance.randrange(6)], data[:, chance.randrange(6)], 6 // rig.size
    match chance.randrange(9):
        case 0:
            return [dist.all_reduce(output, op, **options)]
        case 1:
            return [dist.reduce(output, root, op, **options)]
        case 2:
            return [dist.broadcast(output, root, **options)]
        case 3:
            return [all_gather_single(row, column[:block], **options)]
        case 4:
            return [dist.all_gather(list(column.chunk(rig.size)), row[:block], **options)]
        case 5:
            return [reduce_scatter_single(row[:block], column, op, **options)]
        case 6:
            return [dist.reduce_scatter(column[:block], list(row.chunk(rig.size)), op, **options)]
        case 7:
            return [dist.all_to_all_single(row, column, **options)]
    if input.shape != output.shape:
        input = output
    group, tag = options["group"], chance.randrange(2)
    return [dist.isend(input, rig.next, group, tag), dist.irecv(output, rig.previous, group, tag)]


def check_random_calls_without_waits(rig):
    groups = [dist.group.WORLD, dist.new_group()]
    for group in groups:
        # On a GPU, a first call waits for the peers.
        dist.all_reduce(rig.tensor((1,)), group=group)
        for sender in range(rig.size):
            if rig.rank in (sender, receiver := (sender + 1) % rig.size):
                transfer, peer = (dist.send, receiver) if rig.rank == sender else (dist.recv, sender)
                transfer(rig.tensor((1,)), peer, group)
    for seed in range(12 if rig.device.type == "cpu" else 2):
        results = []
        for waits in True, False:
            chance, data, works = random.Random(seed), rig.tensor((6, 6), torch.float64, salt=seed), []
            for _ in range(25):
                works += filter(None, random_call(rig, chance, data, groups))
                while waits and works:
                    works.pop().wait()
            assert all(work.wait() for work in chance.sample(works, len(works)))
            results.append(data)
        same(*results, f"seed {seed}")
    dist.destroy_process_group(groups[1])


def check_a_chain_of_calls_is_issued_before_the_peers_come(rig):
    other = dist.new_group()
    for is_real in False, True:
        data, got = rig.tensor((4, 3), layout="transposed"), rig.tensor((4, 3))
        with ahead(rig, is_real):
            works = [dist.all_reduce(data, group=group, async_op=True) for group in (None, None, other)]
            works += [dist.isend(data, 1)] if rig.rank == 0 else [dist.irecv(got, 0)] if rig.rank == 1 else []
        assert all(work.wait() for work in reversed(works))
        same(got if rig.rank == 1 else data, rig.of_all((4, 3)).sum(0) * rig.size**2)
    dist.destroy_process_group(other)


def check_groups_of_different_jobs_keep_the_order_on_the_cpu(rig):
    groups = [own_group(rig, name) for name in ("earlier", "later")]
    for is_real in False, True:
        data = rig.values((4, 3)).t()
        with ahead(rig, is_real):
            works = [dist.all_reduce(data, group=group, async_op=True) for group in groups]
        assert all(work.wait() for work in reversed(works))
        same(data.t(), rig.of_all((4, 3)).sum(0) * rig.size)
    for group in groups:
        group.shutdown()


def check_no_call_overtakes_a_receive_from_oneself_on_the_cpu(rig):
    data = torch.zeros(3)
    received = dist.irecv(data, rig.rank)
    for is_async in False, True:
        with pytest.raises(ringops.InvalidError, match="issue that send before this call"):
            dist.all_reduce(data[1:], async_op=is_async)
    sent = dist.isend(rig.values((3,)), rig.rank)
    dist.all_reduce(data)
    assert sent.wait() and received.wait()
    same(data, rig.of_all((3,)).sum(0))


def check_columns_of_one_matrix_do_not_wait_for_each_other_on_the_cpu(rig):
    data = rig.values((5, 4))
    works = [dist.irecv(data[:, 0], rig.previous), dist.irecv(data[0, 1:], rig.previous)]
    works += [dist.isend(data[:, 1:][1:].reshape(-1)[:5], rig.next), dist.isend(data[1:4, 2], rig.next)]
    assert all(work.wait() for work in works)
    theirs = rig.values((5, 4), rank=rig.previous)
    same([data[:, 0], data[0, 1:]], [theirs[1:, 1:].reshape(-1)[:5], theirs[1:4, 2]])


def check_a_call_overwrites_a_send_that_is_received_after_it_on_the_cpu(rig):
    data, got = rig.values((3,)), torch.zeros(3)
    sent = [dist.isend(data, 1)] if rig.rank == 0 else []
    dist.all_reduce(data)
    if rig.rank == 1:
        dist.recv(got, 0)
        same(got, rig.values((3,), rank=0))
    assert all(work.wait() for work in sent)
    same(data, rig.of_all((3,)).sum(0))
