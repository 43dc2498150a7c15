"""Plans for torch's reductions."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .._errors import InvalidError
from ._plan import ALL_REDUCE, DTYPES, REDUCE, REDUCE_SCATTER, Plan, is_dense, span

# The native module numbers them in the same order.
_NAMES = ["SUM", "MAX", "MIN", "PRODUCT", "AVG", "BAND", "BOR", "BXOR"]
_NUMBERS: dict[Any, int] = {getattr(ReduceOp, name): number for number, name in enumerate(_NAMES)}


def plain_all_reduce(tensor: Tensor, op: Any) -> tuple[object, ...] | None:
    """The ring's call, if the tensor and the reduction can go to it as they are."""
    if type(tensor) is not Tensor or tensor.layout is not torch.strided or not is_dense(tensor):
        return None
    number = _NUMBERS.get(op.op)
    return (
        None if number is None or tensor.dtype not in DTYPES else (ALL_REDUCE, None, span(tensor), number, 0)
    )


def all_reduce(plan: Plan, tensors: Sequence[Tensor], op: Any) -> None:
    for tensor in tensors:
        data = plan.update(tensor)
        _reduce(plan, ALL_REDUCE, data, data, op)


def reduce(plan: Plan, output: Tensor, input: Tensor, op: Any, root: int) -> None:
    """Only the root's output is written."""
    plan.check_rank("root", root)
    if plan.rank != root:
        source = plan.read(input)
        target = torch.empty_like(source)
    elif output is input:
        source = target = plan.update(input)
    else:
        plan.check_blocks(output, source := plan.read(input), 1)
        target = plan.write(output, source)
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
        parts = [plan.read(input).view(-1) for input in inputs]
        plan.tensors += parts
        plan.prepare(functools.partial(torch.cat, parts, out=joined))
        # Where the list states a shape for each rank, they need not agree.
        if all(input.shape == inputs[0].shape for input in inputs):
            joined = joined.view(plan.size, *inputs[0].shape)
        reduce_scatter(plan, [output], [joined], op)
    else:
        for root, input in enumerate(inputs):
            reduce(plan, output, input, op, root)


def _reduce(plan: Plan, kind: int, source: Tensor, target: Tensor, op: Any, root: int = 0) -> None:
    """Both tensors are dense."""
    number, dtype = _NUMBERS.get(op.op), source.dtype
    if dtype in DTYPES and number is not None:
        plan.collective(kind, source, target, number, root)
    elif op.op.name == "PREMUL_SUM" and dtype in DTYPES and (dtype.is_floating_point or dtype.is_complex):
        # Every supported torch pickles the factor, but not all name it. torch cannot multiply float8.
        factor = op.__getstate__()[1]
        scaled = torch.empty_like(source)
        plan.tensors.append(source)
        plan.prepare(lambda: scaled.copy_((source.float() if dtype.itemsize == 1 else source) * factor))
        plan.collective(kind, scaled, target, _NUMBERS[ReduceOp.SUM], root)
    else:
        raise InvalidError(f"ReduceOp.{op.op.name} cannot reduce {dtype}")
