"""The native kernels on torch's tensors. They run on the current stream, in memory that torch allocates.

Every tensor that is passed is contiguous. Nothing here communicates.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._errors import Error, InvalidError
from .._native import Kernels

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# margin1, margin2, margin3 and scale.
Margin = tuple[float, float, float, float]


class SampleShard(NamedTuple):
    num_classes: int
    num_samples: int
    rank: int
    ranks: int


class LossShard(NamedTuple):
    # A margin, or else the plain loss's `ignore_index`.
    loss: Margin | int
    labels: Tensor
    rank: int
    # Every rank's number of columns. A lone rank needs none.
    class_counts: Tensor | None


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, in the form that does not load the compiler when this package is imported."""
    return _disable_dynamo(function)


@cache
def _open(gpu: int | None) -> Kernels:
    return Kernels(gpu)


def _of(tensor: Tensor) -> Kernels:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InvalidError(
            f"the tensors are on {tensor.device}, and the kernels run only on the CPU or a CUDA GPU"
        )
    return _open(tensor.get_device() if tensor.is_cuda else None)


def _lend(tensor: Tensor | None) -> object:
    """DLPack would drop a lazy negation. Resolving one copies, so a tensor that is written has none."""
    return None if tensor is None else to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def _launch(
    method: Callable[..., _Result], settings: tuple[object, ...], first: Tensor, *others: Tensor | None
) -> _Result:
    """Calls a method of `Kernels` with `settings` and then the tensors, on their current stream."""
    kernels = _of(first)
    lent = [_lend(tensor) for tensor in (first, *others)]
    if not first.is_cuda:
        return method(kernels, *settings, *lent)
    gpu = first.get_device()
    # A launch selects its GPU, and the caller's choice must come back.
    with torch.cuda.device(gpu):
        return method(kernels.on(torch._C._cuda_getCurrentRawStream(gpu)), *settings, *lent)


def check_later(device: torch.device) -> Callable[[], None]:
    """Gives a call that waits for the kernels queued so far, and raises a fault that they found in their data.

    Work that is queued in between keeps the GPU busy during that wait. The CPU's kernels raise at once.
    """
    if device.type != "cuda":
        return lambda: None
    stream, kernels = torch.cuda.current_stream(device.index), _open(device.index)
    event = stream.record_event()

    def check() -> None:
        event.synchronize()
        try:
            kernels.take_fault()
        except Error:
            # Later kernels may trip over the same data, which must not fail the next call.
            stream.synchronize()
            with suppress(Error):
                kernels.take_fault()
            raise

    return check


def describe(shard: SampleShard, labels: Tensor) -> Tensor:
    """What `sample` needs to know of each rank."""
    header = labels.new_empty(Kernels.HEADER_WORDS, dtype=torch.int64)
    _launch(Kernels.describe, (shard,), labels, header)
    return header


def sample(shard: SampleShard, seed: int, labels: Tensor, headers: Tensor | None) -> tuple[Tensor, Tensor]:
    """The remapped labels and the sampled classes."""
    batch, remapped = labels.numel(), torch.empty_like(labels)
    sampled = labels.new_empty(max(shard.num_samples, min(batch, shard.num_classes)))
    scratch = labels.new_empty(_of(labels).sample_scratch_words(shard, batch), dtype=torch.int64)
    count = _launch(Kernels.sample, (shard, seed), labels, headers, scratch, remapped, sampled)
    return remapped, sampled[:count]


def _launch_loss(method: Callable[..., None], shard: LossShard, logits: Tensor, *others: Tensor) -> None:
    size = _of(logits).loss_scratch_bytes(str(logits.dtype).removeprefix("torch."), *logits.shape)
    lent = shard.loss, _lend(shard.labels), shard.rank, _lend(shard.class_counts)
    _launch(method, (lent,), logits, logits.new_empty(size, dtype=torch.uint8), *others)


def summarise(shard: LossShard, logits: Tensor) -> Tensor:
    """What `finish` needs to know of each rank's columns."""
    summaries = logits.new_empty((logits.shape[0], Kernels.SUMMARY_WORDS), dtype=torch.int64)
    _launch_loss(Kernels.summarise, shard, logits, summaries)
    return summaries


def finish(shard: LossShard, logits: Tensor, summaries: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, in at least float32, and the log-sums that `loss_gradient` needs."""
    losses = logits.new_empty(logits.shape[0], dtype=torch.promote_types(logits.dtype, torch.float32))
    log_sums = torch.empty_like(losses, dtype=torch.float64)
    _launch_loss(Kernels.finish, shard, logits, summaries, losses, log_sums)
    return losses, log_sums


def loss_gradient(shard: LossShard, logits: Tensor, log_sums: Tensor, losses_grad: Tensor) -> Tensor:
    logits_grad = torch.empty_like(logits)
    _launch_loss(Kernels.loss_gradient, shard, logits, log_sums, losses_grad, logits_grad)
    return logits_grad


def normalise(table: Tensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """These rows of the table, or all, each divided by its length."""
    units = table.new_empty(table.shape if rows is None else (rows.numel(), table.shape[1]), dtype=dtype)
    _launch(Kernels.normalise, (), table, rows, units)
    return units


def normalise_grad(table: Tensor, rows: Tensor | None, units_grad: Tensor) -> Tensor:
    """The gradient of the rows that `normalise` read."""
    rows_grad = torch.empty_like(units_grad, dtype=table.dtype)
    _launch(Kernels.normalise_grad, (), table, rows, units_grad, rows_grad)
    return rows_grad


@untraced
def descend(
    descent: tuple[float, float, float, bool],
    rows: Tensor,
    values: Tensor,
    table: Tensor,
    velocity: Tensor | None,
) -> None:
    """Takes a step of SGD on `rows`, which may repeat. `descent` is lr, momentum, weight_decay and nesterov."""
    if table.is_neg() or (velocity is not None and velocity.is_neg()):
        raise InvalidError("SparseSGD cannot update a negated view; use x.resolve_neg()")
    _launch(Kernels.descend, (descent,), *torch.sort(rows, stable=True), values, table, velocity)
    torch.autograd.graph.increment_version(table)
