"""Checks that torch's tools see the calls, and of what else c10d expects of a backend."""

import contextlib
import copy
import json
import os
import warnings
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor.debug import CommDebugMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch_collectives import all_gather_single, reduce_scatter_single
from torch_rig import TIMEOUT, same

import ringops.torch

c10d = torch._C._distributed_c10d


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.names.append(operator.__name__.removesuffix(".default"))
        return operator(*args, **(kwargs or {}))


def own_group(rig, name, timeout=TIMEOUT):
    store = dist.PrefixStore(name, dist.group.WORLD.get_group_store())
    return ringops.torch.create_group(store, rig.rank, rig.size, timeout)


def check_a_dispatch_mode_sees_every_call(rig):
    every, rank, world = rig.of_all((rig.size,)), rig.rank, dist.group.WORLD

    def own():
        return rig.tensor((rig.size,))

    def blocks():
        return list(rig.tensor((rig.size, rig.size), salt="output"))

    with Operators() as seen:
        work = dist.all_reduce(data := own(), dist.ReduceOp.MAX, async_op=True)
        same(work.get_future().wait(), [every.amax(0)])
        dist.reduce(data := own(), 1, dist._make_nccl_premul_sum(2.0))
        same(data, every.sum(0) * 2 if rank == 1 else every[rank])
        dist.broadcast(data := own(), 1)
        same(data, every[1])
        dist.all_gather(rows := blocks(), own())
        same(rows, list(every))
        all_gather_single(data := rig.tensor((rig.size**2,)), own())
        same(data, every.view(-1))
        dist.reduce_scatter(data := rig.tensor(()), list(own()))
        same(data, every.sum(0)[rank])
        reduce_scatter_single(data := rig.tensor((1,)), own(), dist.ReduceOp.MIN)
        same(data[0], every.amin(0)[rank])
        dist.gather(own(), rows := blocks() if rank == 1 else None, 1)
        same(rows, list(every) if rank == 1 else None)
        dist.scatter(data := own(), rows, 1)
        same(data, every[rank])
        dist.all_to_all(rows := list(own()), list(own()))
        same(torch.stack(rows), every[:, rank])
        dist.all_to_all_single(data := own(), own(), [1] * rig.size, [1] * rig.size)
        same(data, every[:, rank])
        world.allreduce_coalesced([data := own()], dist.AllreduceCoalescedOptions()).wait()
        same(data, every.sum(0))
        sent = dist.isend(own().cpu(), rig.next, tag=3)
        data = own().cpu()
        assert dist.recv(data, tag=3) == rig.previous and sent.wait()
        same(data, every[rig.previous])
        dist.barrier()
    assert " ".join(seen.names) == (
        "allreduce_ reduce_ broadcast_ allgather_ _allgather_base_ reduce_scatter_ _reduce_scatter_base_ gather_ "
        "scatter_ alltoall_ alltoall_base_ allreduce_coalesced_ send recv_any_source_ barrier"
    )
    # Another backend's groups still reach their own kernels.
    dist.all_reduce(data := own().cpu(), group=rig.gloo)
    same(data, every.sum(0))


def check_a_traced_graph_holds_the_call(rig):
    def step(data):
        dist.all_reduce(total := data + 1)
        return total

    graph = make_fx(step)(rig.tensor((3,), salt="traced"))
    assert "c10d.allreduce_" in graph.code
    data, world = rig.tensor((3,)), dist.group.WORLD
    _, work = torch.ops.c10d.broadcast_([data], world.boxed(), 1, 0)
    dist.Work.unbox(work).wait()
    same(data, rig.values((3,), rank=1))


def check_fake_and_meta_tensors_reach_no_peer(rig):
    before = dist.group.WORLD._get_sequence_number_for_group()
    with FakeTensorMode():
        dist.all_reduce(fake := torch.ones(3 + rig.rank))
    dist.all_reduce(fake)
    dist.all_reduce(torch.ones(3 + rig.rank, device="meta"))
    assert dist.group.WORLD._get_sequence_number_for_group() == before


def check_the_profiler_and_the_counter_see_calls(rig):
    negated = rig.tensor((3,))._neg_view()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(rig.tensor((3,)))
        dist.all_reduce(rig.tensor((3,)).to_sparse())
        dist.broadcast(negated, 1)
    assert [event.name for event in profile.events()].count("c10d::allreduce_") == 2
    same(negated.resolve_neg(), -rig.values((3,), rank=1))
    with CommDebugMode() as counter:
        dist.all_reduce(rig.tensor((3,)))
        functional.all_reduce(rig.tensor((3,)), "sum", dist.group.WORLD).wait()
    assert counter.get_total_counts() == 2


def check_a_functional_collective_into_a_given_output(rig):
    output, ops = rig.tensor((rig.size * 2,)), torch.ops._c10d_functional
    name = dist.group.WORLD.group_name
    ops.wait_tensor(ops.all_gather_into_tensor_out(rig.tensor((2,)), rig.size, name, out=output))
    same(output, rig.of_all((2,)).view(-1))


def check_compile_around_ddp(rig):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)).to(rig.device)
    model = torch.compile(DistributedDataParallel(plain), backend="eager")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*does not know how to trace.*")
        for _ in range(3):
            (model(rig.tensor((2, 8))) * (rig.rank + 1)).sum().backward()
    torch.testing.assert_close(plain[2].bias.grad.cpu(), torch.full((8,), 3.0 * (rig.size + 1)))


def check_join_divides_by_the_ranks_that_are_left(rig):
    model = DistributedDataParallel(nn.Linear(5, 5).to(rig.device))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(2 + rig.rank):
            model.zero_grad()
            (model(rig.tensor((1, 5))) * (rig.rank + 1)).sum().backward()
            last = model.module.bias.grad.cpu().clone()
    torch.testing.assert_close(last, torch.full((5,), (rig.rank + 1 + rig.size) / 2))


def check_the_flight_recorder_and_hooks(rig):
    with mock.patch.dict(os.environ, TORCH_FR_BUFFER_SIZE="100"):
        recorded = dist.new_group()
    dist.all_reduce(data := rig.tensor((3,)), group=recorded)
    dist.broadcast(data, 1, recorded, async_op=True).wait()
    same(data, rig.of_all((3,)).sum(0))
    with pytest.raises(ringops.MismatchError):
        dist.all_reduce(torch.ones(1 + rig.rank), group=recorded, async_op=True).wait()
    dist.destroy_process_group(recorded)
    if torch.__version__ < "2.16":
        return  # Older torch records only its own backends.
    *entries, failed = json.loads(c10d._dump_fr_trace_json(backend="ringops"))["entries"]
    assert (failed["input_sizes"], failed["state"]) == ([[1 + rig.rank]], "scheduled")
    names = [(entry["profiling_name"], entry["input_sizes"], entry["retired"]) for entry in entries]
    assert names == [("ringops:all_reduce", [[3]], True), ("ringops:broadcast", [[3]], True)]
    assert data.is_cuda or [entry["state"] for entry in entries] == ["completed"] * 2
    hooked, seen = dist.new_group(), []
    hooked.register_pre_hook(1, lambda call: seen.append(call.name))
    dist.all_reduce(data, group=hooked)
    assert seen == [c10d.HookOpName.ALLREDUCE]


def check_options_and_sequence_numbers(rig):
    group = dist.new_group(timeout=timedelta(seconds=77))
    options = copy.deepcopy(group._get_backend(rig.device).options)
    assert (options.backend, options._timeout.seconds) == ("ringops", 77)
    assert (options.group_name, options.global_ranks_in_group) == (group.group_name, list(range(rig.size)))
    group.set_timeout(TIMEOUT)
    assert group.options._timeout == TIMEOUT
    dist.all_reduce(rig.tensor((2,)), group=group)
    dist.barrier(group)
    if rig.rank < 2:
        (dist.recv if rig.rank else dist.send)(torch.ones(1), 1 - rig.rank, group)
    assert group._get_sequence_number_for_group() == 2


def check_device_id_and_split_group(rig):
    # Nothing touches that GPU before a call does.
    device = torch.device("cuda", rig.device.index if rig.device.type == "cuda" else 5)
    parent = dist.new_group(device_id=device)
    assert parent.bound_device_id == parent._calls._gpu_for_barrier(dist.BarrierOptions()) == device
    # Older torch splits only in a job whose default group has a device.
    with mock.patch.object(dist.group.WORLD._calls, "bound_device", device):
        for splits in [[0, rig.size - 1]], [[0], list(range(1, rig.size))]:
            group = dist.split_group(parent, splits, group_desc="part")
            for ranks in filter(lambda ranks: rig.rank in ranks, splits):
                assert (dist.get_process_group_ranks(group), group.bound_device_id) == (ranks, device)
                dist.all_reduce(data := rig.tensor((4,)), group=group)
                same(data, rig.of_all((4,))[ranks].sum(0))
                dist.destroy_process_group(group)
                with pytest.raises(ringops.InvalidError, match='"part" has been destroyed'):
                    group.allreduce([data])


def check_a_group_made_from_a_store(rig):
    for attempt in "first", "second":
        group = own_group(rig, attempt)
        assert (group.rank(), group.size()) == (rig.rank, rig.size)
        group.allreduce([data := rig.tensor((4,))], dist.AllreduceOptions()).wait()
        dist.all_reduce(data, group=group)
        same(data, rig.of_all((4,)).sum(0) * rig.size)
        group.shutdown()


def check_a_method_takes_its_arguments_by_name(rig):
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    dist.group.WORLD.allreduce(tensors=[data := rig.tensor((4,))], opts=options).wait()
    same(data, rig.of_all((4,)).amax(0))


def check_the_nan_check_on_the_cpu(rig):
    for variable in "TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK":
        with mock.patch.dict(os.environ, {variable: "1"}):
            group = own_group(rig, variable)
        nans = torch.full((rig.size, 2), torch.nan)
        for refused in (lambda: group.allreduce([nans.t()]), lambda: group.send([nans], rig.next, 0)):  # noqa: B023
            with pytest.raises(ringops.InvalidError, match="NaN found in an input"):
                refused()
        # What is only written may hold anything.
        all_gather_single(nans.view(-1), nans[rig.rank].copy_(rig.values((2,))), group)
        same(nans, rig.of_all((2,)))
        group.shutdown()


def check_split_sizes_from_numpy(rig):
    rows = np.arange(rig.size**2).reshape(rig.size, -1) % 3
    data = torch.full((rows[rig.rank].sum(), 2), float(rig.rank), device=rig.device)
    output = data.new_empty(rows[:, rig.rank].sum(), 2)
    dist.all_to_all_single(output, data, rows[:, rig.rank], rows[rig.rank])
    same(output[:, 0], torch.arange(float(rig.size)).repeat_interleave(torch.tensor(rows[:, rig.rank])))


def check_a_batch_of_a_stated_length_is_one_call_on_the_cpu(rig):
    """So older torch's batches run on a GPU."""
    for mode in contextlib.nullcontext(), Operators():
        data = rig.values((4,))
        ops = [dist.P2POp(dist.irecv, data, rig.previous), dist.P2POp(dist.isend, data, rig.next)]
        dist.group.WORLD._calls.start_coalescing(len(ops))
        with mode:
            (work,) = dist.batch_isend_irecv(ops)
        work.wait()
        same(data, rig.values((4,), rank=rig.previous))


def check_a_batch_includes_oneself(rig):
    group = dist.new_group()
    for order in 1, -1:
        outputs, ops = [rig.tensor((4, 3), layout="sliced") for _ in range(rig.size)], []
        for peer, output in enumerate(outputs):
            ops += [dist.P2POp(dist.isend, rig.tensor((4, 3), salt=peer), peer, group)]
            ops += [dist.P2POp(dist.irecv, output, peer, group)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops[::order]))
        same(torch.stack(outputs), rig.of_all((4, 3), salt=rig.rank))
    with pytest.raises(ringops.DeadlockError, match="waits for itself"):
        dist.irecv(torch.ones(1), rig.rank, group).wait()
    dist.isend(torch.ones(1), rig.rank, group, tag=4).wait()
    with pytest.raises(ringops.PeerLostError, match="no receive has taken tag 4"):
        group.shutdown()
    dist.destroy_process_group(group)
