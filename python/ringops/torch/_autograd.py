"""What the hand-written backward passes share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError

Backward = Callable[..., tuple[Tensor | None, ...]]


class _Final(torch.autograd.Function):
    """Passes a gradient on. It depends on `sources` in a way that cannot be differentiated."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *sources: Tensor) -> Tensor:
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise InvalidError(
            "the losses of ringops have no second derivative; use torch's own where a gradient is "
            "differentiated, as in a gradient penalty"
        )


def first_order(backward: Backward) -> Backward:
    """Calls `backward(ctx, saved_tensors, *grads)`, and refuses to differentiate its results.

    torch's `once_differentiable` forgets that they depend on the saved tensors, and so gives wrong values.
    """

    @functools.wraps(backward)
    def checked(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *grads)
        with torch.no_grad():
            results = backward(ctx, saved, *grads)
        sources = [each for each in (*saved, *grads) if each is not None]
        return tuple(None if each is None else _Final.apply(each.detach, *sources) for each in results)

    return checked
