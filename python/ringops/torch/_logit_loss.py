"""A loss on logits that exist, as a function for autograd and as operators for the compiler.

An operator's dispatch takes longer than a small loss does, so eager calls go round it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._errors import InvalidError
from . import _kernels
from ._arguments import Loss, checked_labels, flat_group, is_dtensor, own_classes, peers_of_flat
from ._autograd import first_order
from ._kernels import FLOATS, LossShard, LossSteps, loss_dtype
from ._peers import Peers

_PLAIN = (Tensor, torch.nn.Parameter)


def cross_entropy(logits: Tensor, labels: Tensor, loss: Loss, group: ProcessGroup | None) -> Any:
    if logits.dtype not in FLOATS or logits.ndim == 0:
        raise InvalidError(
            f"logits are floats with an axis of classes, not {logits.dtype} {list(logits.shape)}"
        )
    sharded, device = True, logits.device
    is_plain = type(logits) in _PLAIN
    if not is_plain and is_dtensor(logits):
        logits, group = own_classes("logits", logits, logits.ndim - 1, group, keeps_replicas=True)
        sharded, is_plain = group is not None, type(logits) in _PLAIN
    logits, labels = logits.contiguous(), checked_labels(labels, logits.shape[:-1], device)
    # A subclass may have no memory of its own.
    if torch.compiler.is_compiling() or not is_plain or type(labels) is not Tensor:
        result, entropies, _, _ = _operator(logits, labels, *loss.flat(), flat_group(group, sharded))
        return (result, entropies) if loss.has_entropy else result
    peers = Peers(group, device, sharded)
    _agree(labels, loss, peers)
    return agreed_cross_entropy(logits, labels, loss, peers)


def agreed_cross_entropy(logits: Tensor, labels: Tensor, loss: Loss, peers: Peers) -> Any:
    """For contiguous tensors, and ranks that are known to make the same call."""
    return _CrossEntropy.apply(logits, labels, loss, peers)


def _agree(labels: Tensor, loss: Loss, peers: Peers) -> None:
    if peers.size == 1:
        return peers.raise_earlier_fault()
    call = "vocab_parallel_cross_entropy" if isinstance(loss.kind, int) else "margin_cross_entropy"
    peers.agree(call, {"the number of labels": labels.numel(), **loss.described()})


def _has_bad_label(shard: LossShard) -> bool:
    labels, counts = shard.labels.long(), shard.class_counts
    counted = labels[labels != shard.loss] if isinstance(shard.loss, int) else labels
    return counts is not None and bool(((counted < 0) | (counted >= counts.sum())).any())


def all_summaries(steps: LossSteps, shard: LossShard, logits: Tensor, peers: Peers) -> Tensor | None:
    """Every rank's, for `finish`. A lone rank needs none."""
    if peers.size == 1:
        return None
    try:
        own = steps.summarise(shard, logits)
    except InvalidError:
        # Ranks that lack this bad label are waiting. They will find that the labels differ.
        if _has_bad_label(shard):
            peers.gather(_kernels.labels_as_summaries(shard))
        raise
    return peers.gather(own)


def _forward(
    steps: LossSteps, logits: Tensor, labels: Tensor, loss: Loss, peers: Peers
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result, what the backward pass needs of each row, and all ranks' numbers of classes."""
    kind, extras, reduction, _ = loss
    counts, dtype = peers.class_counts(logits.size(-1)), loss_dtype(logits.dtype)
    shard = LossShard(kind, extras, labels, peers.rank, counts)
    summaries = all_summaries(steps, shard, logits, peers)
    result = (
        logits.new_empty(logits.shape[:-1], dtype=dtype)
        if reduction == "none"
        else steps.allocate((), (), dtype)
    )
    kept = steps.allocate((_kernels.kept_size(labels.numel(), extras, reduction),), (1,), torch.float64)
    steps.finish(shard, reduction, logits, summaries, result, kept)
    return result, kept, counts


def entropies_in(kept: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return kept.new_empty(shape, dtype=dtype).copy_(kept[1 : 2 * shape.numel() : 2].view(shape))


class _CrossEntropy(torch.autograd.Function):
    """Keeps the logits and a few numbers for each row. Its backward pass does not communicate."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, loss: Loss, peers: Peers) -> Any:
        steps = LossSteps(logits, labels.numel())
        result, kept, counts = _forward(steps, logits, labels, loss, peers)
        ctx.save_for_backward(logits, labels, kept)
        # Autograd runs the backward pass on the same stream.
        ctx.steps, ctx.settings = steps, (loss, peers.rank, counts)
        return (result, entropies_in(kept, logits.shape[:-1], result.dtype)) if loss.has_entropy else result

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: Any, result_grad: Tensor, entropies_grad: Tensor | None = None
    ) -> tuple[Tensor, None, None, None]:
        (logits, labels, kept), (loss, rank, counts) = saved, ctx.settings
        # A program may keep its losses, which must not keep their scratch.
        steps, ctx.steps = ctx.steps or LossSteps(logits, labels.numel()), None
        shard = LossShard(loss.kind, loss.extras, labels, rank, counts)
        logits_grad = steps.allocate(tuple(logits.shape), logits.stride(), logits.dtype)
        steps.gradient(shard, logits, kept, result_grad, entropies_grad, logits_grad)
        return logits_grad, None, None, None


def packed_counts(counts: Tensor | None, rank: int, like: Tensor) -> Tensor:
    """The classes before this rank's, its own, and those after; or zeros on a lone rank.

    The size must not depend on the group's, since a compiled graph is reused with another number of ranks.
    """
    if counts is None:
        return like.new_zeros(3, dtype=torch.int64)
    return torch.stack([part.sum() for part in counts.tensor_split([rank, rank + 1])])


def unpacked_counts(packed: Tensor, peers: Peers) -> tuple[int, Tensor | None]:
    """A `LossShard`'s rank and class counts, for a gradient."""
    return (0, None) if peers.size == 1 else (1, packed)


@torch.library.custom_op("ringops::cross_entropy", mutates_args=())
def _operator(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    numbers: list[float],
    reduction: str,
    has_entropy: bool,
    group: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the entropies, what is kept of each row, and the packed counts. Absent entropies are empty."""
    loss, peers = (
        Loss.of_flat(ignore_index, numbers, reduction, has_entropy),
        peers_of_flat(group, logits.device),
    )
    _agree(labels, loss, peers)
    result, kept, counts = _forward(
        LossSteps(logits, labels.numel()), logits.contiguous(), labels.contiguous(), loss, peers
    )
    entropies = entropies_in(kept, logits.shape[:-1], result.dtype) if has_entropy else result.new_empty(0)
    return result, entropies, kept, packed_counts(counts, peers.rank, kept)


@_operator.register_fake
def _(logits: Tensor, labels: Tensor, *settings: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    loss = Loss.of_flat(*settings[:-1])
    result = logits.new_empty(
        logits.shape[:-1] if loss.reduction == "none" else (), dtype=loss_dtype(logits.dtype)
    )
    kept = logits.new_empty(
        _kernels.kept_size(labels.numel(), loss.extras, loss.reduction), dtype=torch.float64
    )
    entropies = result.new_empty(logits.shape[:-1] if loss.has_entropy else 0)
    return result, entropies, kept, packed_counts(None, 0, kept)


@torch.library.custom_op("ringops::cross_entropy_backward", mutates_args=())
def _backward_operator(
    logits: Tensor,
    labels: Tensor,
    kept: Tensor,
    counts: Tensor,
    result_grad: Tensor,
    entropies_grad: Tensor,
    ignore_index: int,
    numbers: list[float],
    reduction: str,
    has_entropy: bool,
    group: str | None,
) -> Tensor:
    loss, peers = (
        Loss.of_flat(ignore_index, numbers, reduction, has_entropy),
        peers_of_flat(group, logits.device),
    )
    shard = LossShard(loss.kind, loss.extras, labels.contiguous(), *unpacked_counts(counts, peers))
    steps, logits_grad = LossSteps(logits, labels.numel()), logits.new_empty(logits.shape)
    steps.gradient(
        shard, logits.contiguous(), kept, result_grad, entropies_grad if has_entropy else None, logits_grad
    )
    return logits_grad


@_backward_operator.register_fake
def _(logits: Tensor, *others: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:2], *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.settings = inputs[2:]


@first_order
def _differentiate(ctx: Any, saved: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    return _backward_operator(*saved, *grads[:2], *ctx.settings), *[None] * 6


_operator.register_autograd(_differentiate, setup_context=_save)
