"""The calls of paddle.distributed in dygraph."""

import functools
import itertools
import time

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from paddle.distributed import fleet

import ringops

REDUCTIONS = {
    dist.ReduceOp.SUM: np.sum,
    dist.ReduceOp.MAX: np.max,
    dist.ReduceOp.MIN: np.min,
    dist.ReduceOp.PROD: np.prod,
    dist.ReduceOp.AVG: np.mean,
}
# Where the functions come from, and how they are called.
FORMS = [
    (dist, {}),
    (dist, {"sync_op": False}),
    (dist.stream, {}),
    (dist.stream, {"sync_op": False}),
    (dist.stream, {"use_calc_stream": True}),
]


def values(rank, *shape, dtype="float32"):
    return np.random.default_rng([rank, *shape]).integers(1, 9, shape).astype(dtype)


def tensor(rank, *shape, dtype="float32"):
    return paddle.to_tensor(values(rank, *shape, dtype=dtype))


def caller(module, options, group):
    def call(name, *arguments, **keywords):
        task = getattr(module, name)(*arguments, **keywords, group=group, **options)
        if options.get("sync_op") is False:
            task.wait()
            assert task.is_completed()

    return call


def check_reductions(call, members):
    me, size, root = dist.get_rank(), len(members), members[-1]
    for (op, reduce), shape in itertools.product(REDUCTIONS.items(), [(), (0, 2), (3, 5), (40_000,)]):
        expected = reduce([values(rank, *shape) for rank in members], axis=0)
        call("all_reduce", x := tensor(me, *shape), op=op)
        assert_allclose(x.numpy(), expected, rtol=1e-6)
        call("reduce", x := tensor(me, *shape), dst=root, op=op)
        assert_allclose(x.numpy(), expected if me == root else values(me, *shape), rtol=1e-6)
    for op, reduce in REDUCTIONS.items():
        call("reduce_scatter", x := paddle.empty([2, 3]), list(tensor(me, size, 2, 3)), op=op)
        expected = reduce([values(rank, size, 2, 3) for rank in members], axis=0)
        assert_allclose(x.numpy(), expected[members.index(me)], rtol=1e-6)


def check_moves(call, members):
    me, size, root = dist.get_rank(), len(members), members[-1]
    at = members.index(me)
    for shape in [(), (3, 5), (40_000,)]:
        everyone = [values(rank, *shape) for rank in members]
        call("broadcast", x := tensor(me, *shape), src=root)
        assert_array_equal(x.numpy(), values(root, *shape))
        call("all_gather", gathered := [], tensor(me, *shape))
        assert_array_equal([x.numpy() for x in gathered], everyone)
        call("gather", tensor(me, *shape), gathered := [] if me == root else None, dst=root)
        assert me != root or np.array_equal([x.numpy() for x in gathered], everyone)
        blocks = [paddle.to_tensor(block) for block in values(me, size, *shape)]
        call("scatter", x := paddle.empty(shape), blocks if me == root else None, src=root)
        assert_array_equal(x.numpy(), values(root, size, *shape)[at])
        call("alltoall", received := [], blocks)
        assert_array_equal(
            [x.numpy() for x in received], [values(rank, size, *shape)[at] for rank in members]
        )

    call("alltoall_single", x := paddle.empty([size, 3]), tensor(me, size, 3))
    assert_array_equal(x.numpy(), [values(rank, size, 3)[at] for rank in members])
    # The member at position j gets j rows from each.
    rows, x = list(range(size)), paddle.empty([at * size, 3])
    call("alltoall_single", x, tensor(me, sum(rows), 3), in_split_sizes=rows, out_split_sizes=[at] * size)
    own = slice(sum(rows[:at]), sum(rows[: at + 1]))
    assert_array_equal(x.numpy(), np.concatenate([values(rank, sum(rows), 3)[own] for rank in members]))

    if me == root:
        call("send", tensor(me, 7, 2), dst=members[0])
    elif at == 0:
        call("recv", x := paddle.empty([7, 2]), src=root)
        assert_array_equal(x.numpy(), values(root, 7, 2))


def check_whole_tensors(call, members):
    """Only the stream forms take a tensor in place of a list."""
    me, size, root = dist.get_rank(), len(members), members[-1]
    at, everyone = members.index(me), np.array([values(rank, size, 3) for rank in members])
    call("all_gather", x := paddle.empty([size * size, 3]), tensor(me, size, 3))
    assert_array_equal(x.numpy(), np.concatenate(everyone))
    call("reduce_scatter", x := paddle.empty([1, 3]), tensor(me, size, 3))
    assert_array_equal(x.numpy()[0], everyone.sum(0)[at])
    call("alltoall", x := paddle.empty([size, 3]), tensor(me, size, 3))
    assert_array_equal(x.numpy(), everyone[:, at])
    call("scatter", x := paddle.empty([1, 3]), tensor(me, size, 3) if me == root else None, src=root)
    assert_array_equal(x.numpy()[0], everyone[-1, at])

    # Paddle's sharding passes a slice of the input as the output, and the reverse.
    x = tensor(me, size, 3)
    call("reduce_scatter", x._slice(at, at + 1), x)
    call("all_gather", x, x._slice(at, at + 1))
    assert_array_equal(x.numpy(), everyone.sum(0))
    call("alltoall", x := tensor(me, size, 3), x)
    assert_array_equal(x.numpy(), everyone[:, at])


@pytest.mark.parametrize("nproc", [2, 4])
def test_every_call_in_every_form(ranks, nproc):
    def rank():
        dist.init_parallel_env()
        assert dist.get_backend() == "RINGOPS"
        groups = [None, *([dist.new_group([0, 2, 3])] if nproc == 4 else [])]
        for group, (module, options) in itertools.product(groups, FORMS):
            members = group.ranks if group else list(range(nproc))
            if dist.get_rank() in members:
                call = caller(module, options, group)
                check_reductions(call, members)
                check_moves(call, members)
                if module is dist.stream:
                    check_whole_tensors(call, members)
                dist.barrier(group)

    ranks(nproc, rank)


def test_dtypes_and_objects(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        names = "int8 uint8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128"
        for dtype in names.split():
            dist.all_reduce(x := tensor(me, 5).astype(dtype))
            assert_array_equal(
                x.real().astype("float32").numpy() if x.is_complex() else x.astype("float32").numpy(),
                values(0, 5) + values(1, 5),
            )
        dist.all_reduce(x := paddle.to_tensor([me == 0, False]), op=dist.ReduceOp.MAX)
        assert x.tolist() == [True, False]
        dist.all_reduce(x := paddle.to_tensor([3 + 2 * me]), op=dist.ReduceOp.AVG)
        assert x.tolist() == [4]

        dist.all_gather_object(objects := [], {"rank": "x" * me})
        assert objects == [{"rank": ""}, {"rank": "x"}]
        dist.broadcast_object_list(objects := [("from", me)], src=1)
        assert objects == [("from", 1)]
        dist.scatter_object_list(objects := [], ["a", "bcd"] if me == 1 else None, src=1)
        assert objects == [["a", "bcd"][me]]

    ranks(2, rank)


def test_objects_in_a_smaller_group(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        group, objects = dist.new_group([1, 2]), []
        if me > 0:
            dist.scatter_object_list(objects, ["a", "bcd"] if me == 2 else None, src=2, group=group)
        return objects

    assert ranks(3, rank) == [[], ["a"], ["bcd"]]


def test_calls_without_sync_op_do_not_block(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        groups, xs = [dist.new_group([0, 1]) for _ in range(2)], [tensor(me, 9), tensor(me, 11)]
        # The ranks use the groups in opposite orders, and both send before they receive.
        tasks = [dist.all_reduce(xs[at], group=groups[at], sync_op=False) for at in (me, 1 - me)]
        tasks.append(dist.isend(tensor(me, 1 << 20), 1 - me))
        dist.recv(received := paddle.empty([1 << 20]), 1 - me)
        assert_array_equal(received.numpy(), values(1 - me, 1 << 20))
        for task in tasks:
            task.wait()
        for x in xs:
            assert_array_equal(x.numpy(), values(0, *x.shape) + values(1, *x.shape))

        received = paddle.empty([4])
        batch = [dist.P2POp(dist.irecv, received, 1 - me), dist.P2POp(dist.isend, tensor(me, 4), 1 - me)]
        for task in dist.batch_isend_irecv(batch):
            task.wait()
        assert_array_equal(received.numpy(), values(1 - me, 4))

    ranks(2, rank)


def test_a_call_in_flight_ends_before_its_tensor_is_used_again(ranks):
    def rank():
        me, total = dist.init_parallel_env().rank, values(0, 6) + values(1, 6)
        other = dist.new_group([0, 1])
        ways = [
            (dist.wait, total),
            (functools.partial(dist.wait, use_calc_stream=False), total),
            (lambda _: paddle.device.synchronize(), total),
            (functools.partial(dist.all_reduce, group=other), 2 * total),
        ]
        for finish, expected in ways:
            time.sleep(0.05 * me)
            dist.all_reduce(x := tensor(me, 6), sync_op=False)
            finish(x)
            assert_array_equal(x.numpy(), expected)
        # Neither the tensor nor the task is kept, and the sender ends at once.
        if me == 0:
            dist.isend(tensor(0, 1 << 20), 1)
            tensor(5, 1 << 20)
        else:
            time.sleep(0.2)
            dist.recv(x := paddle.empty([1 << 20]), 0)
            assert_array_equal(x.numpy(), values(0, 1 << 20))

    ranks(2, rank)


def test_views_are_read_by_their_strides(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        view = tensor(me, 3, 4).t()
        assert not view.is_contiguous()
        dist.stream.all_gather(x := paddle.empty([8, 3]), view)
        assert_array_equal(x.numpy(), np.concatenate([values(rank, 3, 4).T for rank in (0, 1)]))
        dist.all_reduce((x := tensor(me, 3, 4))[1])
        assert_array_equal(x.numpy()[:2], [values(me, 3, 4)[0], (values(0, 3, 4) + values(1, 3, 4))[1]])

    ranks(2, rank)


def test_bad_arguments_are_refused_and_leave_the_group_usable(ranks):
    def rank():
        me = dist.init_parallel_env().rank
        x, freed, stream = tensor(me, 3, 4), tensor(me, 2), dist.stream
        freed._clear_data()
        for sync_op in (True, False):
            refusals = {
                "not contiguous": (dist.all_reduce, x.t()),
                "has no memory": (dist.all_reduce, freed),
                r"float32\[5, 4\] is not 2 blocks of float32\[3, 4\]": (
                    stream.all_gather,
                    tensor(0, 5, 4),
                    x,
                ),
                "is not 2 blocks of int64": (stream.reduce_scatter, tensor(0, 6, dtype="int64"), x),
                r"the row counts \[1, 1\] do not cut": (dist.alltoall_single, x.clone(), x),
                "has 3 inputs": (dist.alltoall, [], list(x)),
                "share memory": (dist.alltoall, [x, x], [x.clone(), x.clone()]),
                "no other rank": (dist.send, x, me),
                "complex64": (dist.all_reduce, x.astype("complex64"), dist.ReduceOp.MAX),
            }
            for message, (call, *arguments) in refusals.items():
                with pytest.raises(ringops.InvalidError, match=message):
                    call(*arguments, sync_op=sync_op)
        dist.all_reduce(x)
        assert_array_equal(x.numpy(), values(0, 3, 4) + values(1, 3, 4))

    ranks(2, rank)


@pytest.mark.parametrize(("nproc", "is_static"), [(1, False), (3, False), (2, True)])
def test_fleets_utilities_and_metrics_span_the_ranks(ranks, nproc, is_static):
    def rank():
        if is_static:
            paddle.enable_static()
        fleet.init(is_collective=True)
        me, everyone = fleet.worker_index(), np.stack([values(rank, 2, 3) for rank in range(nproc)])
        assert_array_equal(fleet.util.all_reduce(everyone[me].T), everyone.sum(0).T)
        assert_array_equal(fleet.metrics.max(everyone[me]), everyone.max(0))
        assert fleet.util.all_reduce([me + 5, 9 - me], "min").tolist() == [5, 10 - nproc]
        assert fleet.util.all_gather(me + 0.5) == [rank + 0.5 for rank in range(nproc)]
        assert fleet.util.all_reduce(True) == nproc
        fleet.barrier_worker()
        for message, arguments in {
            "mode": (1, "mean"),
            "only workers": (1, "sum", "server"),
            "numbers": ("a",),
        }.items():
            with pytest.raises(ringops.InvalidError, match=message):
                fleet.util.all_reduce(*arguments)

    ranks(nproc, rank)
