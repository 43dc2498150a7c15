"""The sampler and the losses over classes that are sharded across the ranks of a group."""

import operator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed import ProcessGroup

from .._errors import InvalidError
from . import _kernels
from ._kernels import LossShard, Margin, SampleShard, untraced
from ._peers import Peers

Reduction = Literal["mean", "sum", "none"]

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def checked_margin(margin1: float, margin2: float, margin3: float, scale: float) -> Margin:
    margin = float(margin1), float(margin2), float(margin3), float(scale)
    for name, value in zip(("margin1", "margin2", "margin3", "scale"), margin, strict=True):
        if not abs(value) <= torch.finfo(torch.float32).max:
            raise InvalidError(f"{name} is {value}, which is no finite float32")
    return margin


def checked_labels(labels: Tensor, shape: torch.Size, device: torch.device) -> Tensor:
    """One label for each place in `shape`, flat and contiguous."""
    if labels.dtype not in (torch.int32, torch.int64):
        raise InvalidError(f"labels are int32 or int64, not {labels.dtype}")
    if labels.shape not in (shape, (*shape, 1)):
        raise InvalidError(f"labels have the shape {list(labels.shape)}, and must have {list(shape)}")
    if labels.device != device:
        raise InvalidError(f"labels are on {labels.device}, and must be on {device}")
    return labels.contiguous().view(-1)


def draw_seed() -> int:
    """A seed from torch's generator for the CPU, so that `torch.manual_seed` decides it."""
    return int(torch.randint(2**62, (), device="cpu"))


def sample(
    labels: Tensor, num_classes: int, num_samples: int, seed: int, peers: Peers
) -> tuple[Tensor, Tensor]:
    shard = SampleShard(num_classes, num_samples, peers.rank, peers.size)
    headers = peers.gather(_kernels.describe(shard, labels)) if peers.size > 1 else None
    return _kernels.sample(shard, seed, labels, headers)


class _RowLosses(torch.autograd.Function):
    """Keeps the logits and one log-sum for each row. Its backward pass does not communicate."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, shard: LossShard, peers: Peers) -> Tensor:
        losses, log_sums = _kernels.finish(shard, logits, peers.gather(_kernels.summarise(shard, logits)))
        ctx.save_for_backward(logits, log_sums, shard.labels)
        ctx.shard = shard
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, losses_grad: Tensor) -> tuple[Tensor, None, None]:
        logits, log_sums, labels = ctx.saved_tensors
        shard = ctx.shard._replace(labels=labels)
        return _kernels.loss_gradient(shard, logits, log_sums, losses_grad.contiguous()), None, None


def row_losses(logits: Tensor, labels: Tensor, loss: Margin | int, peers: Peers) -> Tensor:
    """The loss of each row of a contiguous matrix."""
    counts = peers.gather(labels.new_full((), logits.shape[1], dtype=torch.int64)) if peers.size > 1 else None
    losses: Tensor = _RowLosses.apply(logits, LossShard(loss, labels, peers.rank, counts), peers)
    return losses


@untraced
def _cross_entropy(
    call: str, logits: Tensor, labels: Tensor, loss: Margin | int, group: ProcessGroup | None, reduction: str
) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise InvalidError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}")
    if logits.dtype not in FLOATS or logits.ndim == 0:
        raise InvalidError(
            f"logits are floats with an axis of classes, not {logits.dtype} {list(logits.shape)}"
        )
    labels = checked_labels(labels, logits.shape[:-1], logits.device)
    peers = Peers(group, logits.device)
    setting = "ignore_index" if isinstance(loss, int) else "[margin1, margin2, margin3, scale]"
    peers.agree(call, {"the number of labels": len(labels), setting: loss, "reduction": reduction})
    losses = row_losses(logits.contiguous().view(len(labels), logits.shape[-1]), labels, loss, peers)
    _kernels.check_later(logits.device)()
    if reduction == "none":
        return losses.view(logits.shape[:-1])
    if reduction == "sum":
        return losses.sum()
    return losses.sum() / (labels != loss).sum() if isinstance(loss, int) else losses.mean()


@untraced
def class_center_sample(
    labels: Tensor,
    num_classes: int,
    num_samples: int,
    *,
    group: ProcessGroup | None = None,
    seed: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Chooses which of this rank's classes a step trains: those in the batch, then random others.

    `labels` are the whole batch's, the same on all ranks, and count all ranks' classes in rank order.
    `num_classes` is this rank's share. Without a `seed`, torch's generator for the CPU gives one.

    Returns the labels as indices into all ranks' samples, and this rank's sample: `num_samples` of
    its own classes, or all that the batch has if those are more.
    """
    num_classes, num_samples = operator.index(num_classes), operator.index(num_samples)
    labels = checked_labels(labels, labels.shape[:1], labels.device)
    peers = Peers(group, labels.device)
    class_counts = peers.agree("class_center_sample", {"num_samples": num_samples}, num_classes)
    if not 0 < num_samples <= min(class_counts):
        raise InvalidError(
            f"num_samples is {num_samples}, and must be from 1 to num_classes ({min(class_counts)})"
        )
    seed = draw_seed() if seed is None else operator.index(seed) % 2**64
    outputs = sample(labels, num_classes, num_samples, seed, peers)
    _kernels.check_later(labels.device)()
    return outputs


def margin_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    margin1: float = 1.0,
    margin2: float = 0.5,
    margin3: float = 0.0,
    scale: float = 64.0,
    group: ProcessGroup | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The ArcFace, CosFace or SphereFace loss over all ranks' classes.

    The last axis of `logits` holds the cosines of this rank's classes. The label's cosine becomes
    `cos(margin1 * acos(x) + margin2) - margin3`, and then all are multiplied by `scale`. The rest
    is as in `vocab_parallel_cross_entropy`.
    """
    margin = checked_margin(margin1, margin2, margin3, scale)
    return _cross_entropy("margin_cross_entropy", logits, labels, margin, group, reduction)


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    group: ProcessGroup | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Cross entropy over all ranks' classes, of which the last axis of `logits` holds this rank's.

    `labels` are the same on all ranks, and count all ranks' classes in rank order. Every rank gets
    the same loss, in at least float32, and the gradient of that one loss for its own logits. Rows
    with the label `ignore_index` have no loss and no gradient, and do not count in the mean.
    """
    return _cross_entropy(
        "vocab_parallel_cross_entropy", logits, labels, operator.index(ignore_index), group, reduction
    )
