"""Plans for torch's calls that only move data. They take any dtype."""

from collections.abc import Sequence

from torch import Tensor

from .._errors import InvalidError
from ._plan import ALL_GATHER, ALL_TO_ALL, BROADCAST, Plan, Transfers, is_dense


def _by_rank(plan: Plan, tensors: Sequence[Tensor]) -> Transfers:
    plan.check_list(tensors)
    return [(tensor, rank) for rank, tensor in enumerate(tensors)]


def broadcast(plan: Plan, tensor: Tensor, root: int) -> None:
    plan.check_rank("root", root)
    data = plan.read(tensor) if plan.rank == root else plan.write(tensor)
    plan.collective(BROADCAST, data, data, root=root)


def all_gather(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    for output, input in zip(outputs, inputs, strict=True):
        plan.check_blocks(output, input, plan.size)
        source = plan.read(input)
        if is_dense(output) and source.data_ptr() == output.data_ptr() + plan.rank * source.nbytes:
            data = plan.update(output)
            plan.collective(ALL_GATHER, data, data)
        else:
            plan.collective(ALL_GATHER, source, plan.write(output, source))


def all_gather_lists(plan: Plan, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """`lists` has the outputs for each input."""
    for outputs, input in zip(lists, inputs, strict=True):
        receives, source = _by_rank(plan, outputs), plan.read(input)
        if any(output.numel() != outputs[0].numel() for output in outputs):
            plan.exchange([(source, rank) for rank in range(plan.size)], receives)
            continue
        joined = plan.empty(plan.size * source.numel(), source.dtype)
        for block, output in zip(joined.view(plan.size, source.numel()), outputs, strict=True):
            plan.check_blocks(output, source, 1)
            plan.deliver(block, output)
        plan.collective(ALL_GATHER, source, joined)


def gather(plan: Plan, outputs: Sequence[Tensor], input: Tensor, root: int) -> None:
    plan.check_rank("root", root)
    plan.exchange([(input, root)], _by_rank(plan, outputs) if plan.rank == root else [])


def gather_single(plan: Plan, output: Tensor, input: Tensor, root: int) -> None:
    blocks: Sequence[Tensor] = []
    if plan.rank == root:
        plan.check_blocks(output, input, plan.size)
        blocks = plan.write(output).view(plan.size, input.numel()).unbind()
    gather(plan, blocks, input, root)


def scatter(plan: Plan, output: Tensor, inputs: Sequence[Tensor], root: int) -> None:
    plan.check_rank("root", root)
    plan.exchange(_by_rank(plan, inputs) if plan.rank == root else [], [(output, root)])


def all_to_all(plan: Plan, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    plan.exchange(_by_rank(plan, inputs), _by_rank(plan, outputs))


def all_to_all_single(
    plan: Plan, output: Tensor, input: Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
) -> None:
    """A side that lists no rows is cut into equal blocks."""
    source = plan.read(input)
    target = plan.write(output, source)
    if output_rows or input_rows:
        all_to_all(plan, _cut(plan, target, output_rows), _cut(plan, source, input_rows))
        return
    plan.check_blocks(target, source, 1)
    _equal_rows(plan, source)
    plan.collective(ALL_TO_ALL, source, target)


def _equal_rows(plan: Plan, tensor: Tensor) -> list[int]:
    if not tensor.dim() or len(tensor) % plan.size:
        raise InvalidError(f"a tensor of shape {list(tensor.shape)} has no {plan.size} equal blocks of rows")
    return [len(tensor) // plan.size] * plan.size


def _cut(plan: Plan, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
    rows = list(rows or _equal_rows(plan, tensor))
    if len(rows) != plan.size or min(rows) < 0 or (sum(rows),) != tensor.shape[:1]:
        raise InvalidError(
            f"split sizes {rows} do not cut a tensor of shape {list(tensor.shape)} for a group of {plan.size}"
        )
    return tensor.split_with_sizes(rows)
