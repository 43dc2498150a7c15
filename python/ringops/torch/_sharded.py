"""The sampler and the losses over classes that are sharded across the ranks of a group."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from .._errors import InvalidError, MismatchError
from . import _kernels, _linear_loss
from ._arguments import (
    Reduction,
    checked_labels,
    flat_group,
    is_dtensor,
    margin_loss,
    own_classes,
    softmax_loss,
    whole,
)
from ._kernels import FLOATS, SampleShard, untraced
from ._logit_loss import cross_entropy
from ._peers import Peers


def draw_seed() -> int:
    """A seed from torch's generator for the CPU, so that `torch.manual_seed` decides it."""
    return torch.randint(2**62, (), device="cpu").item()  # type: ignore[return-value]


def sample(
    labels: Tensor, num_classes: int, num_samples: int, seed: int | None, peers: Peers
) -> tuple[Tensor, Tensor]:
    if seed is None:
        if labels.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InvalidError("a CUDA graph would draw the same sample in every replay; sample outside it")
        seed = draw_seed()
    shard = SampleShard(num_classes, num_samples, peers.rank, peers.size)
    headers = peers.gather(_kernels.describe(shard, labels)) if peers.size > 1 else None
    outputs = _kernels.sample(shard, seed, labels, headers)
    if labels.numel() > num_samples:
        # The host has waited for the sample's size anyway. A fault from an earlier call may be this rank's alone.
        with peers.together("class_center_sample"):
            _kernels.raise_fault(peers.device)
    return outputs


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    is_on = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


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
    peers = Peers(group, labels.device)
    labels = checked_labels(labels, labels.shape[:1], peers.device)
    fewest = _fewest_classes(labels.numel(), num_classes, num_samples, peers)
    if not 0 < num_samples <= fewest:
        raise InvalidError(f"num_samples is {num_samples}, and must be from 1 to num_classes ({fewest})")
    return sample(
        labels, num_classes, num_samples, None if seed is None else operator.index(seed) % 2**64, peers
    )


def _fewest_classes(batch: int, num_classes: int, num_samples: int, peers: Peers) -> int:
    """Those of the rank with the fewest. It checks that all make the same call."""
    if peers.size == 1:
        peers.raise_earlier_fault()
        return num_classes
    notes = peers.agree("class_center_sample", {"num_samples": num_samples}, (num_classes, batch))
    class_counts, batches = zip(*notes, strict=True)
    # The kernels would find this too, but ranks with fewer labels would not wait to hear it.
    for rank, theirs in enumerate(batches):
        if theirs != batches[0]:
            raise MismatchError(
                f"class_center_sample: there are {batches[0]} labels on rank 0 of the group and {theirs} on rank {rank}"
            )
    return int(min(class_counts))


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
    loss: Tensor = cross_entropy(
        logits, labels, margin_loss(margin1, margin2, margin3, scale, reduction), group
    )
    return loss


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    group: ProcessGroup | None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    return_entropy: bool = False,
) -> Any:
    """Cross entropy over all ranks' classes, of which the last axis of `logits` holds this rank's.

    `labels` are the same on all ranks, and count all ranks' classes in rank order. Every rank gets
    the same loss, in at least float32, and the gradient of that one loss for its own logits. Rows
    with the label `ignore_index` have no loss and no gradient, and do not count in the mean.

    With `softcap`, a logit `x` first becomes `softcap * tanh(x / softcap)`. `z_loss` times the square of
    a row's log-sum-exp is added to its loss. With `return_entropy`, the result is the loss and each
    row's entropy, which has a gradient too.
    """
    loss = softmax_loss(ignore_index, label_smoothing, z_loss, softcap, reduction, return_entropy)
    return cross_entropy(logits, labels, loss, group)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    group: ProcessGroup | None = None,
    sharded: bool = True,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    chunk_size: int | None = None,
) -> Any:
    """`vocab_parallel_cross_entropy` of `linear(hidden, weight, bias)`, with one chunk of the logits at a time.

    `weight` and `bias` have a row for each of this rank's classes. `hidden` and `labels` are the same
    on all ranks, and the gradient of `hidden` is summed over them. With `sharded=False`, as under DDP,
    each rank has all classes and a batch of its own, and does not communicate.

    `chunk_size` is the number of tokens in a chunk: by default a quarter of them and at least 1,024; or
    2,048, where that takes less memory. A 16-bit weight's gradient is rounded once for each chunk, up to
    four times. With more chunks, or a float32 weight, it is summed in float32.

    It follows `torch.autocast`. For a sum or a mean, the forward pass makes the gradients too, so a step has
    the usual three matrix products. With `reduction="none"`, `return_entropy` or float16, the backward pass
    computes the logits again, which is a fourth.
    """
    loss = softmax_loss(ignore_index, label_smoothing, z_loss, softcap, reduction, return_entropy)
    if group is not None and not sharded:
        raise InvalidError("with sharded=False no ranks share the classes, so there can be no group")
    if chunk_size is not None and (chunk_size := operator.index(chunk_size)) < 1:
        raise InvalidError(f"chunk_size is {chunk_size}, and must be at least 1")
    if not sharded and (is_dtensor(weight) or is_dtensor(bias)):
        raise InvalidError(
            "with sharded=False, a DTensor's gradient would have only this rank's batch; under FSDP, call this "
            "in the forward of the module that holds the weight, and otherwise pass plain tensors"
        )
    # A replica is split too, so that the ranks compare their labels.
    if is_dtensor(weight):
        weight, group = own_classes("weight", weight, 0, group)
    if is_dtensor(bias):
        bias, group = own_classes("bias", bias, 0, group)
    hidden = whole(hidden)
    dtype, shape = _product_dtype(hidden, weight, bias), hidden.shape[:-1]
    labels = checked_labels(labels, shape, hidden.device).view(-1)
    layer = hidden.reshape(labels.size(0), hidden.size(-1)), weight, bias, labels, dtype, chunk_size or 0
    is_recorded = torch.is_grad_enabled()
    wanted = [is_recorded and leaf is not None and leaf.requires_grad for leaf in (hidden, weight, bias)]
    if torch.compiler.is_compiling() or type(labels) is not Tensor or hidden.is_meta:
        outputs = _linear_loss.operator(*layer, *loss.flat(), wanted, flat_group(group, sharded))
    else:
        outputs = _linear_loss.LinearCrossEntropy.apply(
            *layer, loss, wanted, Peers(group, hidden.device, sharded)
        )
        outputs = outputs if return_entropy else [outputs]
    result = outputs[0].view(shape) if reduction == "none" else outputs[0]
    return (result, outputs[1].view(shape)) if return_entropy else result


def _product_dtype(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
    """Checks the layer's tensors."""
    if hidden.ndim == 0 or weight.ndim != 2 or hidden.size(-1) != weight.size(1):
        raise InvalidError(
            f"hidden is {list(hidden.shape)} and weight {list(weight.shape)}; they must be [..., width] and "
            "[classes, width]"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise InvalidError(f"bias has the shape {list(bias.shape)}, and must have [{weight.size(0)}]")
    lowered = autocast_dtype(hidden.device)
    for name, tensor in (("hidden", hidden), ("weight", weight), ("bias", weight if bias is None else bias)):
        if tensor.dtype not in FLOATS:
            raise InvalidError(f"{name} is {tensor.dtype}, and must be float16, bfloat16, float32 or float64")
        if tensor.device != hidden.device:
            raise InvalidError(f"{name} is on {tensor.device}, and hidden is on {hidden.device}")
        if tensor.dtype != hidden.dtype and (
            lowered is None or torch.float64 in (tensor.dtype, hidden.dtype)
        ):
            raise InvalidError(
                f"{name} is {tensor.dtype} and hidden {hidden.dtype}; cast one, or use torch.autocast"
            )
    return hidden.dtype if lowered is None or hidden.dtype == torch.float64 else lowered
