"""Plans for torch's calls that only move data. They take any dtype."""

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from torch import Tensor

from .._errors import InvalidError
from ._plan import ALL_GATHER, ALL_TO_ALL, BROADCAST, GATHER, SCATTER, Plan, Transfers, is_dense


def _by_rank(plan: Plan, tensors: Sequence[Tensor]) -> Transfers:
    plan.check_list(tensors)
    return [(tensor, rank) for rank, tensor in enumerate(tensors)]


def _check_own_shape(stated: Tensor, input: Tensor) -> None:
    """One must merge adjacent axes of the other, as between ranks."""
    ours, theirs = ({1, *accumulate(tensor.shape, mul)} for tensor in (stated, input))
    if input.numel() and stated.numel() == input.numel() and not (ours <= theirs or theirs <= ours):
        raise InvalidError(
            f"the input has shape {list(input.shape)}, but this rank's own output has {list(stated.shape)}"
        )


def broadcast(plan: Plan, tensor: Tensor, root: int) -> None:
    plan.check_rank("root", root)
    data = plan.read(tensor) if plan.rank == root else plan.write(tensor)
    plan.collective(BROADCAST, data, data, root=root)


def all_gather(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        plan.check_blocks(output, input, plan.size)
        source = plan.read(input)
        if is_dense(output) and source.data_ptr() == output.data_ptr() + plan.rank * source.nbytes:
            data = plan.update(output, is_input=False)
            if source.dim() > 1 or data.dim() > 1:
                data = data.view(plan.size, *source.shape)
            plan.collective(ALL_GATHER, data, data)
        else:
            plan.collective(ALL_GATHER, source, plan.write(output, source))


def all_gather_lists(plan: Plan, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """`lists` has the outputs for each input."""
    for outputs, input in zip(lists, inputs, strict=True):
        receives, source = _by_rank(plan, outputs), plan.read(input)
        if any(output.numel() != outputs[0].numel() for output in outputs):
            plan.exchange([(source, rank) for rank in range(plan.size)], receives, ALL_GATHER)
            continue
        if outputs[plan.rank].shape != input.shape:
            _check_own_shape(outputs[plan.rank], input)
        if any(output.shape != outputs[0].shape for output in outputs):
            # The list states each rank's shape, so they need not agree.
            source = source.view(-1)
        joined = plan.empty(plan.size * source.numel(), source.dtype)
        for block, output in zip(joined.view(plan.size, source.numel()), outputs, strict=True):
            plan.check_blocks(output, source, 1)
            plan.deliver(block, output)
        plan.collective(ALL_GATHER, source, joined)


def gather(plan: Plan, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
    plan.check_rank("root", root)
    plan.exchange([(input, root)], _by_rank(plan, outputs) if plan.rank == root else [], GATHER, root)


def gather_single(plan: Plan, output: Tensor, input: Tensor, root: int) -> None:
    blocks: Sequence[Tensor] = []
    if plan.rank == root:
        plan.check_blocks(output, input, plan.size)
        blocks = plan.write(output).view(plan.size, *input.shape).unbind()
    gather(plan, blocks, input, root)


def scatter(plan: Plan, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    plan.check_rank("root", root)
    plan.exchange(_by_rank(plan, inputs) if plan.rank == root else [], [(output, root)], SCATTER, root)


def all_to_all(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    plan.exchange(_by_rank(plan, inputs), _by_rank(plan, outputs), ALL_TO_ALL)


def all_to_all_single(
    plan: Plan, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    """A side that lists no rows is cut into equal blocks. Other ranks' blocks may still differ."""
    source = plan.read(input)
    target = plan.write(output, source)
    send_rows = _rows(plan, source, input_rows)
    if len(output_rows) or len(input_rows):
        recv_rows = _rows(plan, target, output_rows)
        plan.check_own([source[: send_rows[plan.rank]]], [target[: recv_rows[plan.rank]]])
    else:
        plan.check_blocks(target, source, 1)
        recv_rows = send_rows
        target = target if target.shape == source.shape else target.view(source.shape)
    plan.all_to_all(source, send_rows, target, recv_rows)


def _rows(plan: Plan, tensor: Tensor, stated: Sequence[int]) -> list[int]:
    shape = list(tensor.shape)
    if not len(stated):
        if not shape or shape[0] % plan.size:
            raise InvalidError(f"a tensor of shape {shape} has no {plan.size} equal blocks of rows")
        return [shape[0] // plan.size] * plan.size
    rows = [int(count) for count in stated]
    if len(rows) != plan.size or min(rows) < 0 or [sum(rows)] != shape[:1]:
        raise InvalidError(
            f"split sizes {rows} do not cut a tensor of shape {shape} for a group of {plan.size}"
        )
    return rows
