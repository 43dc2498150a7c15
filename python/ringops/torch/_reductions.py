"""Plans for torch's reductions, including those and the dtypes that rings lack."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import InvalidError
from ._plan import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, DTYPES, REDUCE, REDUCE_SCATTER, Plan

# The native module numbers them in the same order.
_SUM, _MAX, _MIN, _PRODUCT, _AVG = range(5)
_NUMBERS: dict[Any, int] = {
    ReduceOp.SUM: _SUM,
    ReduceOp.MAX: _MAX,
    ReduceOp.MIN: _MIN,
    ReduceOp.PRODUCT: _PRODUCT,
    ReduceOp.AVG: _AVG,
}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_WIDER = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e4m3fnuz: torch.float32,
    torch.float8_e5m2: torch.float32,
    torch.float8_e5m2fnuz: torch.float32,
}


def all_reduce(plan: Plan, tensors: Sequence[Tensor], op: Any) -> None:
    for tensor in tensors:
        data = plan.update(tensor)
        _reduce(plan, ALL_REDUCE, data, data, op)


def reduce(plan: Plan, output: Tensor, input: Tensor, op: Any, root: int) -> None:
    """Only the root's output is written."""
    plan.check_rank("root", root)
    source = plan.read(input)
    if plan.rank != root:
        target = torch.empty_like(source)
    else:
        plan.check_blocks(output, source, 1)
        target = source if output is source else plan.write(output, source)
    _reduce(plan, REDUCE, source, target, op, root)


def reduce_scatter(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor], op: Any) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        plan.check_blocks(input, output, plan.size)
        source = plan.read(input)
        _reduce(plan, REDUCE_SCATTER, source, plan.write(output, source), op)


def reduce_scatter_list(plan: Plan, output: Tensor, inputs: Sequence[Tensor], op: Any) -> None:
    plan.check_list(inputs)
    if all(input.numel() == inputs[0].numel() for input in inputs):
        for input in inputs:
            plan.check_blocks(output, input, 1)
        # With `out`, autocast leaves the dtype alone.
        joined = plan.empty(plan.size * output.numel(), output.dtype)
        torch.cat([plan.read(input).view(-1) for input in inputs], out=joined)
        reduce_scatter(plan, [output], [joined], op)
    else:
        for root, input in enumerate(inputs):
            reduce(plan, output, input, op, root)


def _reduce(plan: Plan, kind: int, source: Tensor, target: Tensor, op: Any, root: int = 0) -> None:
    """Both tensors are dense."""
    number, dtype = _NUMBERS.get(op.op), source.dtype
    if number is not None and dtype in DTYPES and (number != _AVG or dtype is not torch.bool):
        plan.collective(kind, source, target, number, root)
        return
    name = op.op.name
    if name in _BITWISE and not (dtype.is_floating_point or dtype.is_complex):
        _fold(plan, kind, source, target, name)
    elif dtype.is_complex and name in ("SUM", "AVG", "PREMUL_SUM"):
        real = torch.view_as_real(source)
        _reduce(plan, kind, real, real if target is source else torch.view_as_real(target), op, root)
    elif dtype is torch.uint64 and name in ("SUM", "PRODUCT"):
        _reduce(plan, kind, source.view(torch.int64), target.view(torch.int64), op, root)
    elif name == "PREMUL_SUM" and dtype.is_floating_point:
        # Every supported torch pickles the factor, but not all name it.
        scaled = source.to(_WIDER.get(dtype, dtype)) * op.__getstate__()[1]
        _reduce_copy(plan, kind, scaled, target, _SUM, root)
    elif number is not None and dtype in _WIDER:
        _reduce_copy(plan, kind, source.to(_WIDER[dtype]), target, number, root)
    else:
        raise InvalidError(f"ReduceOp.{name} cannot reduce {dtype}")


def _reduce_copy(plan: Plan, kind: int, copy: Tensor, target: Tensor, number: int, root: int) -> None:
    result = plan.empty(target.numel(), copy.dtype) if kind == REDUCE_SCATTER else copy
    plan.collective(kind, copy, result, number, root)
    plan.deliver(result, target)


def _fold(plan: Plan, kind: int, source: Tensor, target: Tensor, name: str) -> None:
    """Brings each rank's part here, and combines their bytes."""
    parts = plan.empty(plan.size * target.numel(), source.dtype)
    plan.collective(ALL_TO_ALL if kind == REDUCE_SCATTER else ALL_GATHER, source, parts)
    first, *others = parts.view(torch.uint8).view(plan.size, target.nbytes)
    plan.deliver(parts[: target.numel()], target)
    combine = functools.partial(_BITWISE[name], first, out=first)
    plan.steps.append(lambda: [combine(other) for other in others])
