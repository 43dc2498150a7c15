"""Checks the losses' arguments, and takes DTensors apart."""

import operator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import ProcessGroup

from .._errors import InvalidError
from ._kernels import Extras, Margin
from ._peers import Peers

Reduction = Literal["mean", "sum", "none"]

_LARGEST = torch.finfo(torch.float32).max
_SMALLEST = torch.finfo(torch.float32).tiny
_INTEGERS = (torch.int32, torch.int64)


class Loss(NamedTuple):
    """The settings of a loss."""

    # A margin, or else the plain loss's `ignore_index`.
    kind: Margin | int
    extras: Extras | None
    reduction: str
    has_entropy: bool

    def described(self) -> dict[str, object]:
        kind = "ignore_index" if isinstance(self.kind, int) else "[margin1, margin2, margin3, scale]"
        return {
            kind: self.kind,
            "[label_smoothing, z_loss, softcap]": self.extras,
            "reduction": self.reduction,
            "return_entropy": self.has_entropy,
        }

    def flat(self) -> tuple[int, list[float], str, bool]:
        """As an operator's arguments. The length of the list tells a margin from extras."""
        if isinstance(self.kind, int):
            return self.kind, list(self.extras or ()), self.reduction, self.has_entropy
        return 0, list(self.kind), self.reduction, self.has_entropy

    @staticmethod
    def of_flat(ignore_index: int, numbers: list[float], reduction: str, has_entropy: bool) -> "Loss":
        given: Any = tuple(numbers) or None
        kind, extras = (given, None) if len(numbers) == 4 else (ignore_index, given)
        return Loss(kind, extras, reduction, has_entropy)


def flat_group(group: ProcessGroup | None, sharded: bool) -> str | None:
    """A group as an operator's argument: its name, "" for the default one, or None for this rank alone."""
    return None if not sharded else "" if group is None else group.group_name


def peers_of_flat(name: Any, device: torch.device) -> Peers:
    return Peers(_resolve_process_group(name) if name else None, device, name is not None)


def _checked_reduction(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise InvalidError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    return reduction


def margin_loss(margin1: float, margin2: float, margin3: float, scale: float, reduction: str) -> Loss:
    return Loss(checked_margin(margin1, margin2, margin3, scale), None, _checked_reduction(reduction), False)


def softmax_loss(
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    reduction: str,
    has_entropy: bool,
) -> Loss:
    extras = None
    if label_smoothing != 0 or z_loss != 0 or softcap is not None or has_entropy:
        if not 0 <= label_smoothing <= 1:
            raise InvalidError(f"label_smoothing is {label_smoothing}, and must be from 0 to 1")
        if not 0 <= z_loss <= _LARGEST:
            raise InvalidError(f"z_loss is {z_loss}, and must be a finite float32 of at least 0")
        if softcap is not None and not _SMALLEST <= softcap <= _LARGEST:
            raise InvalidError(f"softcap is {softcap}, and must be None or a finite float32 above 0")
        extras = float(label_smoothing), float(z_loss), float(softcap or 0)
    ignore_index = operator.index(ignore_index)
    if not -(2**63) <= ignore_index < 2**63:
        raise InvalidError(f"ignore_index is {ignore_index}, which is no int64")
    return Loss(ignore_index, extras, _checked_reduction(reduction), bool(has_entropy))


def checked_margin(margin1: float, margin2: float, margin3: float, scale: float) -> Margin:
    margin = float(margin1), float(margin2), float(margin3), float(scale)
    for name, value in zip(("margin1", "margin2", "margin3", "scale"), margin, strict=True):
        if not abs(value) <= _LARGEST:
            raise InvalidError(f"{name} is {value}, which is no finite float32")
    return margin


def checked_labels(labels: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    """One label for each place in `shape`, contiguous. They may have one more axis, of length 1."""
    labels = labels if type(labels) is Tensor else whole(labels)
    if labels.dtype not in _INTEGERS:
        raise InvalidError(f"labels are int32 or int64, not {labels.dtype}")
    if labels.shape != shape and labels.shape != (*shape, 1):
        raise InvalidError(f"labels have the shape {list(labels.shape)}, and must have {list(shape)}")
    if labels.device != device:
        raise InvalidError(f"labels are on {labels.device}, and must be on {device}")
    return labels.contiguous()


def is_dtensor(tensor: Tensor | None) -> bool:
    """Without importing DTensor, which takes long."""
    return hasattr(tensor, "device_mesh")


def whole(tensor: Any) -> Tensor:
    """A plain tensor as it is, or all of a DTensor."""
    plain: Tensor = tensor.full_tensor() if is_dtensor(tensor) else tensor
    return plain


def own_classes(
    name: str, tensor: Any, axis: int, group: ProcessGroup | None, keeps_replicas: bool = False
) -> tuple[Tensor, ProcessGroup | None]:
    """This rank's part of a DTensor with classes along `axis`, and the ranks' group, or None for a kept replica."""
    from torch.distributed.tensor import Shard

    mesh = tensor.device_mesh
    if mesh.ndim != 1:
        raise InvalidError(f"{name} is a DTensor on a mesh of {mesh.ndim} dimensions, and must be on one")
    if group is not None and group.group_name != mesh.get_group().group_name:
        raise InvalidError(f"{name} is a DTensor whose mesh has another group than `group`; leave that out")
    if keeps_replicas and tensor.placements[0].is_replicate():
        return tensor.to_local(), None
    return tensor.redistribute(placements=[Shard(axis)]).to_local(), mesh.get_group()
