"""Gives a head's gradient the norm of all its shards, so that clipping treats all ranks alike."""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _foreach_utils

from ._heads import Head, heads, is_sharded


class HeadGradient(Tensor):
    """A plain tensor, except to the two functions with which `clip_grad_norm_` measures it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if args and func is torch.linalg.vector_norm:
                return _norm(*args, **(kwargs or {}))
            if args and func is torch._foreach_norm:
                return _norms(*args, **(kwargs or {}))
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()


# Otherwise the backbone's gradients would be clipped one by one.
_foreach_utils._foreach_supported_types.append(HeadGradient)


def _norm(grad: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    head = next((head for head in list(heads) if getattr(head.weight, "grad", None) is grad), None)
    if head is None or dim is not None or keepdim or options.get("out") is not None:
        return torch.linalg.vector_norm(grad, ord, dim, keepdim, **options)
    peers = head._peers()
    peers.agree("the norm of a PartialFC's gradient", {"the order": float(ord)})
    values = grad.coalesce().values() if grad.is_sparse else grad
    norms = peers.gather(
        torch.linalg.vector_norm(values if len(values) else values.new_zeros(1), ord, **options)
    )
    return norms.sum() if ord == 0 else torch.linalg.vector_norm(norms, ord)


def _norms(grads: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    plain = [grad for grad in grads if not isinstance(grad, HeadGradient)]
    norms = iter(torch._foreach_norm(plain, ord, dtype=dtype) if plain else ())
    return tuple(
        _norm(grad, ord, dtype=dtype) if isinstance(grad, HeadGradient) else next(norms) for grad in grads
    )


def _mark(weight: Tensor) -> None:
    if type(weight.grad) is Tensor:
        weight.grad.__class__ = HeadGradient


def watch_gradient(head: Head, is_sparse: bool) -> None:
    """torch measures a lone rank's dense gradient rightly by itself."""
    weight = head.weight
    is_needed = weight.is_leaf and weight.requires_grad and (is_sparse or is_sharded(head))
    if is_needed and _mark not in (weight._post_accumulate_grad_hooks or {}).values():
        weight.register_post_accumulate_grad_hook(_mark)  # type: ignore[no-untyped-call]
