"""Paddle's CPU kernels for the collective operators. Each gives its outputs their shapes, and runs ours.

A kernel gets its ring's id, and then the arguments that Paddle passes to a kernel of its name.
"""

import ctypes
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from paddle.base import core

from .._errors import InvalidError
from .._native import Operator
from . import _job
from ._order import in_flight, wait_for_memory
from ._spans import DTYPE_NAMES, Span, copy, describe, dims_of


class Output(Protocol):
    def allocate(self, dtype: int, dims: Sequence[int]) -> Span: ...


_KERNELS: dict[str, Callable[..., None]] = {}


def run(name: str, ring: int | None, arguments: list[Any]) -> None:
    """What the shim calls."""
    _KERNELS[name](ring, *arguments)


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    _KERNELS[function.__name__] = function
    return function


class _Call:
    """An operator whose ring is connected. With `nranks` 1, it needs no job."""

    def __init__(self, name: str, ring: int | None, **attrs: Any) -> None:
        if attrs.get("nranks") == 1:
            self._runtime, ring, self.size = _job.alone(), 0, 1
        elif ring is None:
            raise InvalidError(f"Paddle has not told {name} its ring; make the group with new_group")
        else:
            self.size, self._runtime = _job.connect(ring, name), _job.joined()
        self._operator = _operator(name, ring_id=ring, **attrs)

    def __call__(
        self, inputs: Mapping[str, Span], outputs: Mapping[str, Span | None]
    ) -> list[tuple[list[int], bytes]]:
        if in_flight:
            wait_for_memory(list(inputs.values()), [span for span in outputs.values() if span])
        return self._runtime.run(self._operator, list(inputs.items()), list(outputs.items()))


@functools.lru_cache(maxsize=1024)
def _operator(name: str, **attrs: Any) -> Operator:
    return Operator(name, attrs)


def _like(out: Output, x: Span) -> Span:
    return out.allocate(x[2], dims_of(x))


def _resized(out: Output, x: Span, axis: int, times: int = 1, parts: int = 1) -> Span:
    """An output like `x`, with one axis longer or shorter. A 0-d tensor counts as one element."""
    dims = dims_of(x) or [1]
    if dims[axis] % parts:
        raise InvalidError(f"{describe(x)} cannot be cut into {parts} equal parts along axis {axis}")
    dims[axis] = dims[axis] * times // parts
    return out.allocate(x[2], dims)


def _per_row(out: Output, logits: Span) -> Span:
    return out.allocate(logits[2], [*dims_of(logits)[:-1], 1])


def _fill(out: Output, dtype: int, made: list[tuple[list[int], bytes]]) -> None:
    """For an output whose shape only running could tell."""
    [(dims, data)] = made
    ctypes.memmove(out.allocate(dtype, dims)[0], data, len(data))


@_kernel
def all_gather(ring: int, x: Span, nranks: int, out: Output) -> None:
    call = _Call("all_gather", ring, nranks=nranks)
    call({"x": x}, {"out": _resized(out, x, 0, times=call.size)})


@_kernel
def all_reduce(ring: int, x: Span, reduce_type: int, out: Output) -> None:
    _Call("all_reduce", ring, reduce_type=reduce_type)({"x": x}, {"out": _like(out, x)})


@_kernel
def all_to_all(ring: int, x: Span, out: Output) -> None:
    _Call("all_to_all", ring)({"x": x}, {"out": _like(out, x)})


@_kernel
def barrier(ring: int, x: Span, out: Output) -> None:
    _Call("barrier", ring)({"X": x}, {"Out": _like(out, x)})


@_kernel
def broadcast(ring: int, x: Span, root: int, out: Output) -> None:
    _Call("broadcast", ring, root=root)({"x": x}, {"out": _like(out, x)})


@_kernel
def c_allreduce_sum(_: int, x: Span, ring: int, _calc: bool, _parallel: bool, out: Output) -> None:
    _Call("c_allreduce_sum", ring)({"X": x}, {"Out": _like(out, x)})


@_kernel
def c_concat(
    _: int, x: Span, rank: int, nranks: int, ring: int, _calc: bool, _parallel: bool, out: Output
) -> None:
    call = _Call("c_concat", ring, rank=rank, nranks=nranks)
    call({"X": x}, {"Out": _resized(out, x, -1, times=call.size)})


@_kernel
def c_identity(_: int, x: Span, _ring: int, _calc: bool, _parallel: bool, out: Output) -> None:
    sync_calc_stream(None, x, out)


@_kernel
def c_scatter(_: int, x: Span, ring: int, root: int, nranks: int, _calc: bool, out: Output) -> None:
    call = _Call("c_scatter", ring, root=root, nranks=nranks)
    call({"X": x}, {"Out": _resized(out, x, 0, parts=call.size)})


@_kernel
def c_softmax_with_cross_entropy(
    ring: int,
    logits: Span,
    label: Span,
    ignore_index: int,
    rank: int,
    nranks: int,
    softmax: Output,
    loss: Output,
) -> None:
    call = _Call("c_softmax_with_cross_entropy", ring, ignore_index=ignore_index, rank=rank, nranks=nranks)
    call(
        {"Logits": logits, "Label": label},
        {"Softmax": _like(softmax, logits), "Loss": _per_row(loss, logits)},
    )


@_kernel
def c_softmax_with_cross_entropy_grad(
    ring: int,
    softmax: Span,
    label: Span,
    loss_grad: Span,
    ignore_index: int,
    rank: int,
    nranks: int,
    out: Output,
) -> None:
    call = _Call(
        "c_softmax_with_cross_entropy_grad", ring, ignore_index=ignore_index, rank=rank, nranks=nranks
    )
    call({"Softmax": softmax, "Label": label, "Loss@GRAD": loss_grad}, {"Logits@GRAD": _like(out, softmax)})


@_kernel
def c_split(ring: int, x: Span, rank: int, nranks: int, _parallel: bool, out: Output) -> None:
    call = _Call("c_split", ring, rank=rank, nranks=nranks)
    call({"X": x}, {"Out": _resized(out, x, -1, parts=call.size)})


@_kernel
def class_center_sample(_: int, label: Span, *arguments: Any) -> None:
    num_classes, num_samples, ring, rank, nranks, fix_seed, seed, remapped, sampled = arguments
    # So that `paddle.seed` decides the samples.
    seed = seed if fix_seed else core.default_cpu_generator().random() >> 1
    sizes = {"num_classes": num_classes, "num_samples": num_samples}
    call = _Call("class_center_sample", ring, rank=rank, nranks=nranks, fix_seed=True, seed=seed, **sizes)
    outputs = {"RemappedLabel": _like(remapped, label), "SampledLocalClassCenter": None}
    _fill(sampled, label[2], call({"Label": label}, outputs))


def _exchange_rows(name: str, ring: int, x: Span, local_count: Span, global_count: Span, out: Output) -> None:
    inputs = {"X": x, "local_count": local_count, "global_count": global_count}
    _fill(out, x[2], _Call(name, ring)(inputs, {"Out": None}))


_KERNELS |= {name: functools.partial(_exchange_rows, name) for name in ("global_gather", "global_scatter")}


def _margin_call(name: str, attrs: Sequence[Any]) -> _Call:
    _return_softmax, ring, *values = attrs
    names = "rank", "nranks", "margin1", "margin2", "margin3", "scale"
    return _Call(name, ring, **dict(zip(names, values, strict=True)))


@_kernel
def margin_cross_entropy(_: int, logits: Span, label: Span, *arguments: Any) -> None:
    *attrs, softmax, loss = arguments
    call = _margin_call("margin_cross_entropy", attrs)
    call(
        {"Logits": logits, "Label": label},
        {"Softmax": _like(softmax, logits), "Loss": _per_row(loss, logits)},
    )


@_kernel
def margin_cross_entropy_grad(
    _: int, logits: Span, label: Span, softmax: Span, loss_grad: Span, *arguments: Any
) -> None:
    *attrs, out = arguments
    inputs = {"Softmax": softmax, "Label": label, "Loss@GRAD": loss_grad, "Logits": logits}
    _margin_call("margin_cross_entropy_grad", attrs)(inputs, {"Logits@GRAD": _like(out, softmax)})


@_kernel
def mp_allreduce_sum(ring: int, x: Span, out: Output) -> None:
    _Call("mp_allreduce_sum", ring)({"X": x}, {"Out": _like(out, x)})


@_kernel
def p_recv(ring: int, peer: int, dtype: int, dims: list[int], dynamic_shape: bool, out: Output) -> None:
    attrs = {"dtype": DTYPE_NAMES[dtype], "out_shape": tuple(dims), "dynamic_shape": dynamic_shape}
    _fill(out, dtype, _Call("p_recv", ring, peer=peer, **attrs)({}, {"out": None}))


@_kernel
def p_send(ring: int, x: Span, peer: int, dynamic_shape: bool) -> None:
    _Call("p_send", ring, peer=peer, dynamic_shape=dynamic_shape)({"x": x}, {})


@_kernel
def partial_allgather(ring: int, x: Span, nranks: int, rank: int, out: Output) -> None:
    _Call("partial_allgather", ring, rank=rank, nranks=nranks)({"X": x}, {"Out": _like(out, x)})


@_kernel
def partial_recv(
    ring: int, peer: int, dtype: int, dims: list[int], num: int, index: int, out: Output
) -> None:
    call = _Call(
        "partial_recv", ring, peer=peer, dtype=DTYPE_NAMES[dtype], out_shape=tuple(dims), num=num, id=index
    )
    call({}, {"Out": out.allocate(dtype, dims)})


@_kernel
def partial_send(ring: int, x: Span, peer: int, num: int, index: int) -> None:
    _Call("partial_send", ring, peer=peer, num=num, id=index)({"X": x}, {})


@_kernel
def reduce(ring: int, x: Span, root: int, reduce_type: int, out: Output) -> None:
    call = _Call("reduce", ring, root_id=root, reduce_type=reduce_type)
    # The other ranks keep their tensors.
    is_root = _job.position_in(ring) == root
    call({"x": x}, {"out": _like(out, x) if is_root else None})
    if not is_root:
        copy(x, _like(out, x))


@_kernel
def reduce_scatter(ring: int, x: Span, nranks: int, out: Output) -> None:
    call = _Call("reduce_scatter", ring, nranks=nranks)
    call({"x": x}, {"out": _resized(out, x, 0, parts=call.size)})


@_kernel
def sync_calc_stream(_: int | None, x: Span, out: Output) -> None:
    """Whichever stream `paddle.distributed.wait` is asked for, the tensor's calls have ended afterwards."""
    wait_for_memory([], [x])
    copy(x, _like(out, x))


@_kernel
def sync_comm_stream(_: int | None, xs: list[Span], ring: int, outs: list[Output]) -> None:
    _job.synchronize(ring)
    for x, out in zip(xs, outs, strict=False):
        sync_calc_stream(None, x, out)
