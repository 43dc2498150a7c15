"""The native kernels on torch's tensors. They run on the current stream, in memory that torch allocates.

Every tensor that is passed is contiguous. Nothing here communicates. A small call's time is the host's,
so each step is one native call with few allocations.
"""

import atexit
import os
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch._compile import _disable_dynamo
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .._errors import Error, InvalidError
from .._native import Kernels, Runtime
from .._notices import print_notice

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# margin1, margin2, margin3 and scale.
Margin = tuple[float, float, float, float]
# label_smoothing, z_loss, and softcap or 0.
Extras = tuple[float, float, float]

# Takes the shape, the strides and the dtype.
Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]

FLOATS = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
_IS_MEAN = {"mean": True, "sum": False, "none": None}


class SampleShard(NamedTuple):
    num_classes: int
    num_samples: int
    rank: int
    ranks: int


class LossShard(NamedTuple):
    # A margin, or else the plain loss's `ignore_index`.
    loss: Margin | int
    extras: Extras | None
    labels: Tensor
    rank: int
    # Every rank's number of columns. A lone rank needs none.
    class_counts: Tensor | None


def untraced(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """`torch.compiler.disable`, in the form that does not load the compiler when this package is imported."""
    return _disable_dynamo(function)


def loss_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


@cache
def _open(gpu: int | None) -> Kernels:
    kernels = Kernels(gpu)
    if gpu is not None:
        atexit.register(_report_at_exit, kernels, os.getpid())
    return kernels


@lru_cache(maxsize=256)
def _on_stream(gpu: int, stream: int) -> Kernels:
    return _open(gpu).on(stream)


def _with_allocator(tensor: Tensor) -> tuple[Kernels, Allocate]:
    """Where it can, the allocator is that of compiled code, which takes a third of the time."""
    if tensor.is_cuda:
        gpu = tensor.get_device()
        kernels = _on_stream(gpu, torch._C._cuda_getCurrentRawStream(gpu))
        return kernels, _empty_strided_cuda if gpu == torch._C._cuda_getDevice() else partial(
            _allocate_on, gpu
        )
    if not tensor.is_cpu:
        raise InvalidError(
            f"the tensors are on {tensor.device}, and the kernels run only on the CPU or a CUDA GPU"
        )
    return _open(None), partial(_allocate_on, "cpu")


def _of(tensor: Tensor) -> Kernels:
    return _with_allocator(tensor)[0]


def _allocate_on(
    device: int | str, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _lend(tensor: Tensor | None) -> object:
    """DLPack would drop a lazy negation. Resolving one copies, so a tensor that is written has none."""
    return None if tensor is None else to_dlpack(tensor.resolve_neg() if tensor.is_neg() else tensor)


def _lend_shard(shard: LossShard) -> object:
    loss, extras, labels, rank, counts = shard
    return loss, extras, _lend(labels), rank, None if counts is None else to_dlpack(counts)


@cache
def fault_check(device: torch.device) -> Callable[[], bool]:
    """It says whether a kernel that has run so far found a fault in its data. The CPU's kernels raise at once."""
    return _open(device.index if device.type == "cuda" else None).has_fault


def raise_fault(device: torch.device) -> None:
    """Waits for the kernels that are queued, and raises the first fault that they found."""
    if device.type == "cuda":
        # Queued kernels may trip over the same data, which must not fail a later call.
        torch.cuda.current_stream(device).synchronize()
        _open(device.index).take_fault()


def _report_at_exit(kernels: Kernels, pid: int) -> None:
    if os.getpid() != pid:
        return
    try:
        kernels.take_fault()
    except Error as error:
        print_notice(f"a call on the GPU failed: {type(error).__name__}: {error}")
        Runtime.fail_at_exit()


def describe(shard: SampleShard, labels: Tensor) -> Tensor:
    """What `sample` needs to know of each rank."""
    header = labels.new_empty(Kernels.HEADER_WORDS, dtype=torch.int64)
    _of(labels).describe(shard, _lend(labels), to_dlpack(header))
    return header


def sample(shard: SampleShard, seed: int, labels: Tensor, headers: Tensor | None) -> tuple[Tensor, Tensor]:
    """The remapped labels and the sampled classes."""
    (kernels, allocate), batch, dtype = _with_allocator(labels), labels.numel(), labels.dtype
    room = max(shard.num_samples, min(batch, shard.num_classes))
    remapped, sampled = allocate((batch,), (1,), dtype), allocate((room,), (1,), dtype)
    scratch = allocate((kernels.sample_scratch_words(shard, batch),), (1,), torch.int64)
    count = kernels.sample(
        shard,
        seed,
        _lend(labels),
        None if headers is None else to_dlpack(headers),
        to_dlpack(scratch),
        to_dlpack(remapped),
        to_dlpack(sampled),
    )
    return remapped, sampled if count == room else sampled[:count]


def _summary_words(shard: LossShard) -> int:
    return Kernels.SUMMARY_WORDS if shard.extras is None else Kernels.EXTENDED_SUMMARY_WORDS


def labels_as_summaries(shard: LossShard) -> Tensor:
    """Of these, `finish` can only compare the labels."""
    return shard.labels.reshape(-1).long().repeat_interleave(_summary_words(shard))


def kept_size(rows: int, extras: Extras | None, reduction: str) -> int:
    """Each row's log-sum, with extras followed by its entropy. A reduction adds its divisor and the losses."""
    return rows * (1 if extras is None else 2) + (0 if reduction == "none" else 1 + rows)


class LossSteps:
    """The steps of a loss on logits like these, on the stream that is current now. They share one scratch."""

    __slots__ = "_kernels", "_scratch", "allocate"

    def __init__(self, logits: Tensor, rows: int) -> None:
        self._kernels, self.allocate = _with_allocator(logits)
        words = self._kernels.loss_scratch_words(FLOATS[logits.dtype], rows, logits.size(-1))
        self._scratch = to_dlpack(self.allocate((words,), (1,), torch.int64))

    def summarise(self, shard: LossShard, logits: Tensor) -> Tensor:
        """What `finish` needs to know of each rank's columns."""
        summaries = self.allocate((shard.labels.numel() * _summary_words(shard),), (1,), torch.int64)
        self._kernels.summarise(_lend_shard(shard), _lend(logits), self._scratch, to_dlpack(summaries))
        return summaries

    def finish(
        self,
        shard: LossShard,
        reduction: str,
        logits: Tensor,
        summaries: Tensor | None,
        result: Tensor,
        kept: Tensor,
    ) -> None:
        """Writes the loss or losses, and what `gradient` needs. A lone rank needs no `summaries`."""
        self._kernels.finish(
            _lend_shard(shard),
            _IS_MEAN[reduction],
            _lend(logits),
            self._scratch,
            None if summaries is None else to_dlpack(summaries),
            to_dlpack(result),
            to_dlpack(kept),
        )

    def gradient(
        self,
        shard: LossShard,
        logits: Tensor,
        kept: Tensor,
        result_grad: Tensor,
        entropies_grad: Tensor | None,
        logits_grad: Tensor,
    ) -> None:
        """`logits_grad` may be `logits`, and one `result_grad` may stand for all rows."""
        self._kernels.loss_gradient(
            _lend_shard(shard),
            _lend(logits),
            self._scratch,
            to_dlpack(kept),
            _lend(result_grad.contiguous()),
            None if entropies_grad is None else _lend(entropies_grad.contiguous()),
            to_dlpack(logits_grad),
        )


def train(shard: LossShard, logits: Tensor, losses_grad: Tensor, losses: Tensor, kept: Tensor) -> None:
    """A lone rank's `finish` and `loss_gradient` in one call, in place, for a loss without extras."""
    _of(logits).train(_lend_shard(shard), *map(_lend, (logits, losses_grad, losses, kept)))


def rescale(values: Tensor, factor: Tensor) -> None:
    """`values *= factor`, which costs nothing if that is 1."""
    if values.numel():
        _of(values).rescale(_lend(factor), to_dlpack(values))


def normalise(table: Tensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
    """These rows of the table, or all, each divided by its length."""
    units = table.new_empty(table.shape if rows is None else (rows.numel(), table.shape[1]), dtype=dtype)
    _of(table).normalise(*map(_lend, (table, rows, units)))
    return units


def normalise_grad(table: Tensor, rows: Tensor | None, units_grad: Tensor) -> Tensor:
    """The gradient of the rows that `normalise` read."""
    rows_grad = torch.empty_like(units_grad, dtype=table.dtype)
    _of(table).normalise_grad(*map(_lend, (table, rows, units_grad, rows_grad)))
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
    _of(table).descend(descent, *map(_lend, (*torch.sort(rows, stable=True), values, table, velocity)))
    torch.autograd.graph.increment_version(table)
