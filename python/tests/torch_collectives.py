"""Checks of each collective: against Gloo where it has the call, and else against plain torch."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.tensor import DeviceMesh, DTensor
from torch_rig import LAYOUTS, same

import ringops

NUMBERS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
NUMBERS += [torch.int8, torch.uint8, torch.int32, torch.int64]
SOME = [torch.float32, torch.bfloat16, torch.int64]
# torch has renamed these two.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def check_all_reduce(rig):
    for op in (
        ReduceOp.SUM,
        ReduceOp.PRODUCT,
        ReduceOp.MIN,
        ReduceOp.MAX,
        ReduceOp.BAND,
        ReduceOp.BOR,
        ReduceOp.BXOR,
    ):

        def call(make, op=op, **options):
            return dist.all_reduce(data := make(5, 3), op, **options), data

        is_bitwise = op in (ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR)
        rig.compare(call, NUMBERS[4:] if is_bitwise else NUMBERS, LAYOUTS[:2])


def check_sizes(rig):
    for shape in (), (0,), (3, 0), (1,), (257, 129), (1100, 1001):

        def call(make, shape=shape, **options):
            return dist.all_reduce(data := make(*shape), **options), data

        rig.compare(call, [torch.float32], LAYOUTS if shape else ["dense"])


def check_complex(rig):
    def call(make, **options):
        return dist.all_reduce(data := make(4, 3), **options), data

    rig.compare(call, [torch.complex64, torch.complex128])
    conjugate = rig.tensor((4,), torch.complex64).conj()
    dist.group.WORLD.allreduce([conjugate]).wait()
    same(conjugate.resolve_conj(), rig.of_all((4,), torch.complex64).sum(0).conj().resolve_conj())


def check_lazily_negated_tensors(rig):
    every = rig.of_all((4,))
    for is_async in False, True:
        data, output = rig.tensor((4,))._neg_view(), rig.tensor((rig.size, 4))
        for call, arguments in (all_gather_single, (output, data)), (dist.all_reduce, (data,)):
            assert not (work := call(*arguments, async_op=is_async)) or work.wait()
        same([output, data.resolve_neg()], [-every, -every.sum(0)])
    output[rig.rank] = rig.tensor((4,))
    all_gather_single(output._neg_view(), output[rig.rank])
    same(output, -every)


def check_reductions_that_gloo_lacks(rig):
    def reduced(op, dtype):
        data, block = rig.tensor((rig.size, 5), dtype, "sliced"), rig.tensor((5,), dtype)
        reduce_scatter_single(block, data, op)
        dist.all_reduce(data, op, async_op=True).wait()
        # NCCL rounds an average in an order that depends on the call.
        compare = torch.testing.assert_close if op is ReduceOp.AVG else same
        compare(block, data[rig.rank])
        return data

    every = rig.of_all((rig.size, 5))
    torch.testing.assert_close(reduced(ReduceOp.AVG, torch.float32).cpu(), every.mean(0))
    same(reduced(dist._make_nccl_premul_sum(0.25), torch.float32), every.sum(0) / 4)
    factor = torch.tensor([0.5], device=rig.device)
    same(reduced(dist._make_nccl_premul_sum(factor), torch.float32), every.sum(0) / 2)
    for dtype in torch.int16, torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn:
        same(reduced(ReduceOp.SUM, dtype).float(), every.sum(0), dtype)
    same(reduced(ReduceOp.MAX, torch.int16), every.amax(0).short())
    same(reduced(ReduceOp.BXOR, torch.int16), functools.reduce(operator.xor, every.short()))
    bools = rig.of_all((rig.size, 5), torch.bool)
    for op in ReduceOp.SUM, ReduceOp.MAX, ReduceOp.BOR:
        same(reduced(op, torch.bool), bools.any(0), op)
    for op in ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.BAND:
        same(reduced(op, torch.bool), bools.all(0), op)


def check_sparse_all_reduce(rig):
    def sparse(device):
        rows = torch.tensor([[1, 4, 1, 6][: 2 * rig.rank]], dtype=torch.int64)
        values = rig.values((rows.numel(), 3))
        return torch.sparse_coo_tensor(rows, values, (8, 3), check_invariants=True).to(device)

    ours, theirs = sparse(rig.device), sparse("cpu").to_dense()
    dist.all_reduce(ours)
    dist.all_reduce(theirs, group=rig.gloo)
    same(ours.to_dense(), theirs)


def check_reduce(rig):
    root = rig.size - 1

    def call(make, **options):
        return dist.reduce(data := make(4, 3), root, ReduceOp.MAX, **options), [data] * (rig.rank == root)

    rig.compare(call, SOME)
    dist.reduce(data := rig.tensor((5,), torch.int16), root)
    every = rig.of_all((5,), torch.int16)
    same(data, every.sum(0).short() if rig.rank == root else every[rig.rank])


def check_broadcast(rig):
    def call(make, **options):
        return dist.broadcast(data := make(4, 3), 1, **options), data

    rig.compare(call, [*SOME, torch.bool, torch.complex64])
    for dtype in torch.int16, torch.float8_e5m2:
        dist.broadcast(data := rig.tensor((4, 3), dtype, "transposed"), 1)
        same(data.float(), rig.values((4, 3), rank=1))
    weight = torch.nn.Parameter(rig.tensor((4, 3), layout="transposed"))
    dist.broadcast(weight, 0)
    same(weight.detach(), rig.values((4, 3), rank=0))


def check_all_gather(rig):
    def into_list(make, **options):
        outputs = [make(4, 3) for _ in range(rig.size)]
        return dist.all_gather(outputs, make(4, 3), **options), outputs

    def into_tensor(make, **options):
        return all_gather_single(output := make(4 * rig.size, 3), make(4, 3), **options), output

    rig.compare(into_list, [*SOME, torch.bool])
    rig.compare(into_tensor, SOME)

    whole = torch.zeros(rig.size, 7, device=rig.device)
    all_gather_single(whole, whole[rig.rank].copy_(rig.tensor((7,))))
    same(whole, rig.of_all((7,)))
    all_gather_single(whole, rig.tensor((1,)).expand(7))
    same(whole, rig.of_all((1,)).expand(-1, 7))

    uneven = [torch.zeros(rank, 2, device=rig.device) for rank in range(rig.size)]
    dist.all_gather(uneven, rig.tensor((rig.rank, 2)))
    same(uneven, [rig.values((rank, 2), rank=rank) for rank in range(rig.size)])


def check_reduce_scatter(rig):
    def from_tensor(make, **options):
        return reduce_scatter_single(output := make(4, 3), make(4 * rig.size, 3), **options), output

    rig.compare(from_tensor, SOME)
    whole, total = rig.tensor((rig.size, 7)), rig.of_all((rig.size, 7)).sum(0)
    dist.reduce_scatter(block := rig.tensor((7,), layout="sliced"), list(whole))
    same(block, total[rig.rank])
    with torch.autocast("cpu"):
        dist.reduce_scatter(block := block.half().zero_(), list(whole.half()))
    same(block, total[rig.rank].half())
    reduce_scatter_single(whole[rig.rank], whole)
    same(whole[rig.rank], total[rig.rank])

    inputs = [rig.tensor((rank + 1,), salt=rank) for rank in range(rig.size)]
    dist.reduce_scatter(block := rig.tensor((rig.rank + 1,)), inputs)
    same(block, rig.of_all((rig.rank + 1,), salt=rig.rank).sum(0))


def check_gather_and_scatter(rig):
    def gather(make, **options):
        outputs = [make(4, 3) for _ in range(rig.size)] if rig.rank == 1 else None
        return dist.gather(make(4, 3), outputs, 1, **options), outputs or []

    def scatter(make, **options):
        inputs = [make(4, 3, salt=rank) for rank in range(rig.size)] if rig.rank == 1 else None
        return dist.scatter(output := make(4, 3), inputs, 1, **options), output

    rig.compare(gather, SOME)
    rig.compare(scatter, SOME)
    outputs = [rig.tensor((3,)) for _ in range(rig.size)]
    dist.gather(outputs[0], outputs if rig.rank == 0 else None, 0)
    same(outputs, list(rig.of_all((3,))) if rig.rank == 0 else [rig.values((3,))] * rig.size)


def check_all_to_all(rig):
    def rows(sender, receiver):
        return (sender + 2 * receiver) % 3

    sent = [rows(rig.rank, peer) for peer in range(rig.size)]
    received = [rows(peer, rig.rank) for peer in range(rig.size)]

    def even(make, **options):
        output = make(2 * rig.size, 3)
        return dist.all_to_all_single(output, make(2 * rig.size, 3), **options), output

    def uneven(make, **options):
        output = make(sum(received), 3)
        return dist.all_to_all_single(output, make(sum(sent), 3), received, sent, **options), output

    rig.compare(even, SOME)
    rig.compare(uneven, SOME)

    data = rig.tensor((rig.size, 4))
    dist.all_to_all_single(data, data)
    same(data, rig.of_all((rig.size, 4))[:, rig.rank])
    outputs = [rig.tensor((count, 2), layout="transposed") for count in received]
    dist.all_to_all(outputs, [rig.tensor((count, 2), salt=peer) for peer, count in enumerate(sent)])
    same(outputs, [rig.values((count, 2), rank=peer, salt=rig.rank) for peer, count in enumerate(received)])


def check_coalesced(rig):
    shapes = [(3,), (rig.size, 2)]
    for device in None, rig.device:
        tensors = [rig.tensor(shape) for shape in shapes]
        with dist._coalescing_manager(device=device, async_ops=True) as coalesced:
            for tensor in tensors:
                dist.all_reduce(tensor)
        coalesced.wait()
        same(tensors, [rig.of_all(shape).sum(0) for shape in shapes])

    outputs = [rig.tensor((rig.size, *shape)) for shape in shapes]
    with dist._coalescing_manager():
        for output, shape in zip(outputs, shapes, strict=True):
            all_gather_single(output, rig.tensor(shape))
    same(outputs, [rig.of_all(shape) for shape in shapes])
    with dist._coalescing_manager():
        for tensor, output in zip(tensors, outputs, strict=True):
            reduce_scatter_single(tensor, output)
    same(tensors, [rig.size * rig.values(shape) for shape in shapes])


def check_the_short_forms_of_a_groups_methods(rig):
    world, every = dist.group.WORLD, rig.of_all((rig.size,))
    world.allreduce(scalar := rig.tensor(())).wait()
    same(scalar, rig.of_all(()).sum(0))
    world.allreduce([data := rig.tensor((rig.size,))], op=ReduceOp.MAX).wait()
    same(data, every.amax(0))
    world.broadcast(data := rig.tensor((rig.size,)), 1).wait()
    same(data, every[1])
    world.allgather(rows := [torch.empty_like(data) for _ in every], rig.tensor((rig.size,))).wait()
    same(rows, list(every))
    world.reduce_scatter(scalar, list(rig.tensor((rig.size,)))).wait()
    same(scalar, every.sum(0)[rig.rank])
    world.scatter(data, rows if rig.rank == 1 else [], 1).wait()
    same(data, every[rig.rank])
    world.gather(rows if rig.rank == 1 else [], data * 2, 1).wait()
    same(rows, list(every * (2 if rig.rank == 1 else 1)))
    world.reduce(data, 0).wait()
    same(data, every[rig.rank] if rig.rank else every.sum(0))


def check_objects(rig):
    def of(rank):
        return {"rank": rank, "text": "x" * 100 * rank}

    everyone = [of(rank) for rank in range(rig.size)]
    dist.all_gather_object(gathered := [None] * rig.size, of(rig.rank))
    assert gathered == everyone
    dist.broadcast_object_list(one := [of(rig.rank)], 1)
    assert one == [of(1)]
    dist.gather_object(of(rig.rank), gathered := [None] * rig.size if rig.rank == 1 else None, 1)
    assert gathered == (everyone if rig.rank == 1 else None)
    dist.scatter_object_list(one, everyone, 0)
    assert one == [of(rig.rank)]
    if rig.rank == 0:
        dist.send_object_list(everyone, 1)
    elif rig.rank == 1:
        dist.recv_object_list(gathered, 0)
        assert gathered == everyone


def check_bad_arguments_leave_the_group_usable(rig):
    def new(*shape, dtype=torch.float32):
        return rig.tensor(shape, dtype)

    world = dist.group.WORLD
    wrapper = DTensor.from_local(new(3, 2), DeviceMesh.from_group(world, rig.device.type))
    refusals = {
        "a DTensor has no data": lambda: world._calls.allreduce([wrapper], dist.AllreduceOptions()),
        "pass a local tensor": lambda: world._calls.allreduce([wrapper[1]], dist.AllreduceOptions()),
        "takes integers and bools, not float32": lambda: dist.all_reduce(
            new(2), ReduceOp.BAND, async_op=True
        ),
        "bools have no average": lambda: dist.all_reduce(new(2, dtype=torch.bool), ReduceOp.AVG),
        "has no order": lambda: world.allreduce([new(2, dtype=torch.complex64)], ReduceOp.MAX),
        "expanded": lambda: dist.all_reduce(new(1).expand(3)),
        f"7 float32 are not {rig.size} blocks of 2 float32": lambda: all_gather_single(new(7), new(2)),
        "a list's length is 1": lambda: dist.all_gather([new(2)], new(2)),
        "split sizes": lambda: dist.all_to_all_single(new(7), new(7), [1] * rig.size, [1] * rig.size),
        "equal blocks of rows": lambda: dist.all_to_all_single(new(7), new(7)),
        "the root is 9": lambda: dist.broadcast(new(2), group_src=9),
        "the peer is 9": lambda: world.send([new(2)], 9, 0),
        "sparse": lambda: dist.broadcast(new(2).to_sparse(), 0),
    }
    for message, call in refusals.items():
        with pytest.raises(ringops.InvalidError, match=message):
            call()
    # As with any backend, a subclass is asked itself.
    with pytest.raises(
        (NotImplementedError, AssertionError, RuntimeError), match="c10d.allreduce_|DeviceMesh"
    ):
        dist.all_reduce(wrapper)
    dist.all_reduce(data := new(3))
    same(data, rig.of_all((3,)).sum(0))
