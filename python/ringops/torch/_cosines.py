"""The cosines between all ranks' features and one rank's class centres, with their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import _kernels
from ._autograd import first_order
from ._peers import Peers


class _UnitRows(torch.autograd.Function):
    """Gathers, normalises and casts rows in one pass. The gradient of chosen rows is sparse."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(table, rows)
        return _kernels.normalise(table, rows, dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, units_grad: Tensor) -> tuple[Tensor, None, None]:
        table, rows = saved
        grad = _kernels.normalise_grad(table, rows, units_grad.contiguous())
        if rows is not None:
            # As `nn.Embedding` wraps its own. `torch.sparse_coo_tensor` warns in some versions.
            grad = torch.ops.aten.embedding_sparse_backward.default(grad, rows, table.shape[0], -1, False)
        return grad, None, None


class _Cosines(torch.autograd.Function):
    """Normalises this rank's features, joins all ranks', and multiplies them with the unit centres."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, centres: Tensor, batches: Sequence[int], peers: Peers) -> Tensor:
        joined = peers.join(_kernels.normalise(features, None, centres.dtype), batches)
        ctx.save_for_backward(features, joined, centres)
        ctx.batches, ctx.peers = batches, peers
        return functional.linear(joined, centres)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (features, joined, centres), peers = saved, ctx.peers
        if grad.is_cuda:
            # Autograd's thread may not have used the GPU yet, and torch would warn of that at the product.
            torch.cuda.set_device(grad.device)
        centres_grad = grad.T @ joined if ctx.needs_input_grad[1] else None
        if not ctx.needs_input_grad[0]:
            return None, centres_grad, None, None
        units_grad = grad @ centres
        if peers.size > 1:
            # DDP will divide by the number of ranks.
            units_grad = units_grad.to(features.dtype).mul_(peers.size)
            if centres_grad is not None and centres.dtype == torch.float16:
                # An overflow in one shard becomes NaN on all ranks, so that their GradScalers stay in step.
                units_grad += centres_grad.sum(dtype=features.dtype) * 0
            units_grad = peers.sum_and_split(units_grad, ctx.batches)
        return _kernels.normalise_grad(features, None, units_grad), centres_grad, None, None


def cosines(
    features: Tensor,
    weight: Tensor,
    rows: Tensor | None,
    dtype: torch.dtype,
    batches: Sequence[int],
    peers: Peers,
) -> Tensor:
    """A row for each of all ranks' features, and a column for each of `rows`, or else of all of `weight`."""
    centres = _UnitRows.apply(weight.contiguous(), rows, dtype)
    products: Tensor = _Cosines.apply(features.to(weight.dtype).contiguous(), centres, batches, peers)
    return products
