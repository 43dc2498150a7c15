"""The heads that exist, so that hooks in torch's tools can tell a shard from a replicated parameter."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn

from .._errors import InvalidError
from ._arguments import is_dtensor
from ._peers import Peers


class Head(Protocol):
    weight: nn.Parameter
    classes: range
    num_classes: int
    group: dist.ProcessGroup | None

    def _peers(self) -> Peers: ...


heads: WeakSet[Head] = WeakSet()


def share(num_classes: int, rank: int, ranks: int) -> range:
    return range(num_classes * rank // ranks, num_classes * (rank + 1) // ranks)


def check_shape(weight: Tensor, classes: range, in_features: int) -> None:
    """For centres that were assigned by hand."""
    if weight.shape != (len(classes), in_features):
        raise InvalidError(
            f"weight has the shape {list(weight.shape)}, and must have {[len(classes), in_features]}, with "
            f"the centres of the classes in {classes}"
        )


def is_sharded(head: Head) -> bool:
    return len(head.classes) < head.num_classes


def holders(parameters: Iterable[Tensor]) -> list[Head]:
    """The heads whose weights are among these, in their order."""
    by_weight = {id(head._parameters.get("weight")): head for head in list(heads)}  # type: ignore[attr-defined]
    return [by_weight[id(each)] for each in parameters if id(each) in by_weight]


def members(group: dist.ProcessGroup | None) -> set[int]:
    return set(dist.get_process_group_ranks(group or dist.distributed_c10d._get_default_group()))


def is_mixed_by(head: Head, group: dist.ProcessGroup | None) -> bool:
    """Whether the group has ranks with other classes of the head than this one has."""
    return is_sharded(head) and len(members(head.group) & members(group)) > 1


def _place(head: Head, is_per_rank: bool) -> tuple[range, int]:
    """This rank's rows, and how many all ranks have."""
    if not is_per_rank:
        return head.classes, head.num_classes
    peers = head._peers()
    return range(peers.rank, peers.rank + 1), peers.size


def for_state_dict(head: Head, rows: Tensor, is_per_rank: bool = False) -> Tensor:
    """This rank's rows, as part of a tensor with a row for each class, or for each rank.

    They stay plain if the rank is alone or its group has ended.
    """
    with suppress(InvalidError, ValueError):
        if is_sharded(head) and (group := head._peers().group) is not None:
            from ._class_shards import ClassShards

            return ClassShards.of(rows, *_place(head, is_per_rank), group)
    return rows


def from_state_dict(head: Head, rows: Tensor, is_per_rank: bool = False) -> Tensor | None:
    """This rank's rows of a tensor with all ranks'. None if it is a plain shard, which does not know its place."""
    own, total = _place(head, is_per_rank)
    if rows.ndim == 0 or len(rows) != total:
        return None
    if not is_dtensor(rows):
        part = rows[own.start : own.stop]
        return part.clone() if is_sharded(head) else part
    from ._class_shards import own_rows

    return own_rows(rows, own)
