"""An output layer and its loss, a chunk of tokens at a time.

For a sum or a mean, the gradients are known up to one factor. The forward pass then makes them while
it has each chunk's logits, so a step takes three matrix products. Otherwise the backward pass computes
the logits again.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import InvalidError, MismatchError
from . import _kernels
from ._arguments import Loss, peers_of_flat
from ._autograd import first_order
from ._kernels import LossShard, LossSteps, loss_dtype
from ._logit_loss import all_summaries, entropies_in, packed_counts, unpacked_counts
from ._peers import Peers

# A 16-bit gradient of the weight is rounded once for each chunk. With more chunks it is summed in float32.
MOST_ROUNDINGS = 4
# Fewer tokens than the least leave the products waiting for memory.
LEAST_CHUNK, USUAL_CHUNK = 1024, 2048
CHUNK_ALIGNMENT = 128

# Those of `hidden`, `weight` and `bias`.
Gradients = list[Tensor | None]


class Layer(NamedTuple):
    # A matrix, with one label for each row.
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    labels: Tensor
    # That of the products.
    dtype: torch.dtype
    # 0 leaves the choice to `chunk_rows`.
    chunk_size: int

    def chunk_rows(self) -> int:
        if self.chunk_size:
            return self.chunk_size
        tokens, width = self.hidden.shape
        rows = max(-(-tokens // (MOST_ROUNDINGS * CHUNK_ALIGNMENT)) * CHUNK_ALIGNMENT, LEAST_CHUNK)
        # A sum in float32 takes the memory of this many more rows.
        saved = 2 * width if self.weight.element_size() == 2 else 0
        return rows if rows <= USUAL_CHUNK + saved else USUAL_CHUNK


def makes_gradients_early(layer: Layer, loss: Loss) -> bool:
    """In float16 they would underflow without a `GradScaler`'s factor."""
    dtypes = layer.dtype, *(leaf.dtype for leaf in layer[:3] if leaf is not None)
    return loss.reduction != "none" and not loss.has_entropy and torch.float16 not in dtypes


class _Products:
    """The three matrix products of each chunk."""

    def __init__(self, layer: Layer, wanted: Sequence[bool]) -> None:
        hidden, weight, bias, _, dtype, _ = self.layer = layer
        self.hidden, self.weight = hidden.to(dtype), weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.rows = layer.chunk_rows()
        is_long = len(hidden) > MOST_ROUNDINGS * self.rows
        self.hidden_grad = self.hidden.new_empty(hidden.shape) if wanted[0] else None
        self.weight_grad, self.bias_grad = None, None
        if wanted[1]:
            wide = is_long or weight.dtype != dtype
            make = weight.new_empty if len(hidden) else weight.new_zeros
            self.weight_grad = make(weight.shape, dtype=loss_dtype(dtype) if wide else dtype)
        if wanted[2]:
            self.bias_grad = weight.new_zeros(len(weight), dtype=loss_dtype(dtype))

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's tokens and logits. All share one buffer."""
        tokens = len(self.hidden)
        buffer = self.hidden.new_empty(min(self.rows, tokens), len(self.weight))
        for start in range(0, tokens, self.rows):
            rows, logits = slice(start, start + self.rows), buffer[: tokens - start]
            if self.bias is None:
                yield rows, torch.mm(self.hidden[rows], self.weight.T, out=logits)
            else:
                yield rows, torch.addmm(self.bias, self.hidden[rows], self.weight.T, out=logits)

    def add(self, rows: slice, logits_grad: Tensor) -> None:
        if self.hidden_grad is not None:
            torch.mm(logits_grad, self.weight, out=self.hidden_grad[rows])
        if self.weight_grad is not None:
            _add_product(self.weight_grad, logits_grad.T, self.hidden[rows], is_first=rows.start == 0)
        if self.bias_grad is not None:
            self.bias_grad += logits_grad.sum(0, dtype=self.bias_grad.dtype)

    def gradients(self, peers: Peers) -> Gradients:
        grads, leaves = (self.hidden_grad, self.weight_grad, self.bias_grad), self.layer[:3]
        hidden_grad, *others = (
            None if grad is None or leaf is None else grad.to(leaf.dtype)
            for grad, leaf in zip(grads, leaves, strict=True)
        )
        if hidden_grad is not None:
            peers.add_up(hidden_grad)
        return [hidden_grad, *others]


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if is_first else 1)
    elif not total.is_cuda and left.dtype == torch.float16:
        # An overflow on one rank alone would give the ranks' `GradScaler`s different scales.
        total.addmm_(left.float(), right.float(), beta=0 if is_first else 1)
    elif not total.is_cuda:
        # Only CUDA's products widen their results.
        (total.copy_ if is_first else total.add_)(torch.mm(left, right, out=left.new_empty(total.shape)))
    elif is_first:
        torch.mm(left, right, out_dtype=total.dtype, out=total)
    else:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def _agree(layer: Layer, loss: Loss, wanted: Sequence[bool], peers: Peers) -> None:
    shared = {
        "the shape of hidden": list(layer.hidden.shape),
        "the dtype of hidden": str(layer.hidden.dtype),
        "the dtype of the logits": str(layer.dtype),
        "the number of tokens in a chunk": layer.chunk_rows(),
        "whether hidden needs a gradient": wanted[0],
    }
    peers.agree("linear_cross_entropy", shared | loss.described())


def _divisor(layer: Layer, loss: Loss) -> Tensor:
    dtype = loss_dtype(layer.dtype)
    if loss.reduction == "mean":
        # torch would wrap an `ignore_index` that is no int32.
        return layer.labels.long().ne(loss.flat()[0]).sum().to(dtype)
    return layer.labels.new_ones((), dtype=dtype)


def _forward(
    layer: Layer, loss: Loss, wanted: Sequence[bool], peers: Peers
) -> tuple[Tensor, Tensor, Tensor | None, Gradients]:
    """The result, what is kept of each token, all ranks' numbers of classes, and any early gradients."""
    try:
        _agree(layer, loss, wanted, peers)
        return _agreed_forward(layer, loss, wanted, peers)
    except MismatchError as error:
        advice = "If each rank has the whole weight and a batch of its own, pass sharded=False."
        raise MismatchError(f"{error}\n{advice}") from None


def _agreed_forward(
    layer: Layer, loss: Loss, wanted: Sequence[bool], peers: Peers
) -> tuple[Tensor, Tensor, Tensor | None, Gradients]:
    is_early = any(wanted) and makes_gradients_early(layer, loss)
    products, tokens = _Products(layer, wanted if is_early else [False] * 3), len(layer.labels)
    counts = peers.class_counts(len(layer.weight))
    losses = layer.hidden.new_empty(tokens, dtype=loss_dtype(layer.dtype))
    kept = losses.new_empty((tokens, _kernels.kept_size(1, loss.extras, "none")), dtype=torch.float64)
    divisor = None
    for rows, logits in products.chunks():
        if divisor is None:
            # Queued behind the first product, so that the GPU has work meanwhile.
            divisor = _divisor(layer, loss)
            losses_grad = divisor.reciprocal()
        shard = LossShard(loss.kind, loss.extras, layer.labels[rows], peers.rank, counts)
        try:
            if is_early and counts is None and loss.extras is None:
                _kernels.train(shard, logits, losses_grad, losses[rows], kept[rows])
            else:
                steps = LossSteps(logits, len(logits))
                summaries = all_summaries(steps, shard, logits, peers)
                steps.finish(shard, "none", logits, summaries, losses[rows], kept[rows])
                if is_early:
                    steps.gradient(shard, logits, kept[rows], losses_grad, None, logits)
        except (InvalidError, MismatchError) as error:
            # All but the labels has passed with the first chunk.
            if rows.start:
                raise type(error)(f"{error}\nRow 0 of this chunk is token {rows.start}.") from None
            raise
        products.add(rows, logits)
    if loss.reduction != "none":
        losses = losses.sum() / (_divisor(layer, loss) if divisor is None else divisor)
    return losses, kept, counts, products.gradients(peers)


def _backward(
    layer: Layer,
    loss: Loss,
    wanted: Sequence[bool],
    peers: Peers,
    kept: Tensor,
    rank: int,
    counts: Tensor | None,
    result_grad: Tensor,
    entropies_grad: Tensor | None,
) -> Gradients:
    """From the logits, which it computes again."""
    losses_grad = (result_grad / _divisor(layer, loss)).expand(len(layer.labels)).contiguous()
    products = _Products(layer, wanted)
    for rows, logits in products.chunks():
        shard = LossShard(loss.kind, loss.extras, layer.labels[rows], rank, counts)
        own_entropies = None if entropies_grad is None else entropies_grad[rows]
        LossSteps(logits, len(logits)).gradient(
            shard, logits, kept[rows], losses_grad[rows], own_entropies, logits
        )
        products.add(rows, logits)
    return products.gradients(peers)


def _entropies(kept: Tensor, dtype: torch.dtype) -> Tensor:
    return entropies_in(kept.view(-1), kept.shape[:1], dtype)


class LinearCrossEntropy(torch.autograd.Function):
    """For eager calls. It hands early gradients over without a copy."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        layer, (loss, wanted, peers) = Layer(*arguments[:6]), arguments[6:]
        result, kept, counts, ctx.early = _forward(layer, loss, wanted, peers)
        ctx.save_for_backward(*layer[:4], kept, counts)
        ctx.settings = arguments[4:]
        return (result, _entropies(kept, result.dtype)) if loss.has_entropy else result

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: Any, result_grad: Tensor, entropies_grad: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        (*tensors, kept, counts), (dtype, chunk_size, loss, wanted, peers) = saved, ctx.settings
        # They are scaled in place and given away, so a second pass through a retained graph starts anew.
        grads, ctx.early = ctx.early, None
        layer = Layer._make([*tensors, dtype, chunk_size])
        if grads is None or not makes_gradients_early(layer, loss):
            grads = _backward(
                layer, loss, wanted, peers, kept, peers.rank, counts, result_grad, entropies_grad
            )
        else:
            for grad in grads:
                if grad is not None:
                    _kernels.rescale(grad, result_grad)
        return *grads, *[None] * 6


def _or_empty(like: Tensor, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [like.new_empty(0) if tensor is None else tensor for tensor in tensors]


def _fake_gradients(leaves: Sequence[Any], wanted: Sequence[bool]) -> list[Tensor]:
    grads = [leaf.new_empty(leaf.shape) if want else None for leaf, want in zip(leaves, wanted, strict=True)]
    return _or_empty(leaves[0], grads)


@torch.library.custom_op("ringops::linear_cross_entropy", mutates_args=())
def operator(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    ignore_index: int,
    numbers: list[float],
    reduction: str,
    has_entropy: bool,
    wanted: list[bool],
    group: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the entropies, what is kept, the packed counts and three gradients. Absent ones are empty."""
    layer = Layer(hidden, weight, bias, labels.contiguous(), dtype, chunk_size)
    loss = Loss.of_flat(ignore_index, numbers, reduction, has_entropy)
    peers = peers_of_flat(group, hidden.device)
    result, kept, counts, early = _forward(layer, loss, wanted, peers)
    entropies = _entropies(kept, result.dtype) if has_entropy else result.new_empty(0)
    counts = packed_counts(counts, peers.rank, kept)
    hidden_grad, weight_grad, bias_grad = _or_empty(hidden, early)
    return result, entropies, kept, counts, hidden_grad, weight_grad, bias_grad


@operator.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    layer, loss, wanted = Layer(*arguments[:6]), Loss.of_flat(*arguments[6:10]), arguments[10]
    tokens = layer.labels.size(0)
    result = layer.hidden.new_empty(tokens if loss.reduction == "none" else (), dtype=loss_dtype(layer.dtype))
    kept = result.new_empty((tokens, _kernels.kept_size(1, loss.extras, "none")), dtype=torch.float64)
    early = _fake_gradients(layer[:3], wanted if makes_gradients_early(layer, loss) else [False] * 3)
    return (
        result,
        result.new_empty(tokens if loss.has_entropy else 0),
        kept,
        packed_counts(None, 0, kept),
        *early,
    )


@torch.library.custom_op("ringops::linear_cross_entropy_backward", mutates_args=())
def _backward_operator(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    kept: Tensor,
    counts: Tensor,
    result_grad: Tensor,
    entropies_grad: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    ignore_index: int,
    numbers: list[float],
    reduction: str,
    has_entropy: bool,
    wanted: list[bool],
    group: str | None,
) -> list[Tensor]:
    layer = Layer(hidden, weight, bias, labels.contiguous(), dtype, chunk_size)
    loss, peers = (
        Loss.of_flat(ignore_index, numbers, reduction, has_entropy),
        peers_of_flat(group, hidden.device),
    )
    place, given_entropies = unpacked_counts(counts, peers), entropies_grad if has_entropy else None
    return _or_empty(
        hidden, _backward(layer, loss, wanted, peers, kept, *place, result_grad, given_entropies)
    )


@_backward_operator.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return _fake_gradients(arguments[:3], arguments[-2])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.settings, ctx.is_early = (
        inputs[4:],
        makes_gradients_early(Layer(*inputs[:6]), Loss.of_flat(*inputs[6:10])),
    )
    ctx.save_for_backward(*inputs[:4], *(output[4:] if ctx.is_early else output[2:4]))
    ctx.mark_non_differentiable(*output[2:])


@first_order
def _differentiate(ctx: Any, saved: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_early:
        results = [early * grads[0] for early in saved[4:]]
    else:
        results = _backward_operator(*saved, *grads[:2], *ctx.settings)
    return *(grad if want else None for grad, want in zip(results, ctx.settings[-2], strict=True)), *[
        None
    ] * 9


operator.register_autograd(_differentiate, setup_context=_save)
