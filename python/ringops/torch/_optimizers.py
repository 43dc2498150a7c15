"""Makes any optimiser that trains a head treat its state as sharded."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from .._errors import InvalidError
from ._arguments import is_dtensor
from ._heads import Head, for_state_dict, from_state_dict, holders, is_mixed_by, is_sharded
from ._kernels import untraced

# In a state dict, it tells whose rows a head's state has.
FIRST_CLASS = "first_class"
# Adafactor's one row of means over the classes, which differs between the ranks.
_PER_RANK = "col_var"
# State of any other shape stands in a dict, under a key with this start and the rank's classes.
_OF_CLASSES = "of_classes_"

_watched: WeakSet[Optimizer] = WeakSet()


@functools.cache
def watch_all_optimizers() -> None:
    """torch has no hook for the making of an optimiser, so each is met at its first step or state dict."""
    register_optimizer_step_pre_hook(_before_step)
    # The hooks for these two belong to one optimiser.
    for name in ("state_dict", "load_state_dict"):
        setattr(Optimizer, name, _watching(getattr(Optimizer, name)))


def _watching(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        _watch(self)
        return method(self, *args, **kwargs)

    return untraced(watched)


def _trained(optimizer: Optimizer) -> list[Head]:
    found = holders(weight for group in optimizer.param_groups for weight in group["params"])
    # FSDP looks after the state of a lone rank's head that it has sharded.
    return [head for head in found if not is_dtensor(head.weight)]


def _watch(optimizer: Optimizer) -> None:
    """Checks the state that it has so far, and sees to its later state dicts."""
    if optimizer in _watched or not (trained := _trained(optimizer)):
        return
    zero = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    for head in trained:
        is_zero = zero is not None and isinstance(optimizer, zero.ZeroRedundancyOptimizer)
        if is_zero and is_mixed_by(head, optimizer.process_group):  # type: ignore[attr-defined]
            raise InvalidError(
                "ZeroRedundancyOptimizer would overwrite a PartialFC's centres with another rank's; give "
                "the head an optimizer of its own"
            )
        if head.weight in optimizer.state:
            optimizer.state[head.weight] = _own_state(head, optimizer.state[head.weight])
    optimizer.register_state_dict_post_hook(_after_state_dict)
    optimizer.register_load_state_dict_pre_hook(_before_load)
    _watched.add(optimizer)


@untraced
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _watch(optimizer)
    if not isinstance(optimizer, torch.optim.SGD) or optimizer not in _watched:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _make_dense(optimizer)
        return None

    def closure_with_dense_gradients() -> Any:
        loss = closure()
        _make_dense(optimizer)
        return loss

    return args[:1] + args[2:], kwargs | {"closure": closure_with_dense_gradients}


def _make_dense(optimizer: Optimizer) -> None:
    """SGD moves every row that has momentum, and a sparse buffer would grow by each step's rows."""
    for group in optimizer.param_groups:
        for head in holders(group["params"]) if group["momentum"] or group["weight_decay"] else ():
            if head.weight.grad is not None and head.weight.grad.is_sparse:
                head.weight.grad = head.weight.grad.to_dense()


def _entries(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Head]]:
    """The key of each head that has state in the state dict."""
    by_weight = {id(head.weight): head for head in _trained(optimizer)}
    for group, packed in zip(optimizer.param_groups, state_dict["param_groups"], strict=False):
        for weight, key in zip(group["params"], packed["params"], strict=False):
            if id(weight) in by_weight and key in state_dict["state"]:
                yield key, by_weight[id(weight)]


def _has_own_rows(head: Head, value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and len(value) == len(head.classes)


def _has_other_shape(head: Head, name: str, value: object) -> bool:
    """Whether it is state that differs between the ranks, and cannot be joined by rows."""
    has_tensors = any(isinstance(leaf, Tensor) and leaf.ndim > 0 for leaf in tree_leaves(value))
    return has_tensors and name != _PER_RANK and not _has_own_rows(head, value)


def _own_key(head: Head) -> str:
    return f"{_OF_CLASSES}{head.classes.start}_{head.classes.stop}"


def _after_state_dict(optimizer: Optimizer, state_dict: dict[str, Any]) -> None:
    """Gives the state a form that no tool takes for the same on all ranks."""
    for key, head in _entries(optimizer, state_dict):
        if not is_sharded(head):
            continue
        state: dict[str, Any] = {}
        for name, value in state_dict["state"][key].items():
            if _has_other_shape(head, name, value):
                state |= {name: {_own_key(head): value}, FIRST_CLASS: head.classes.start}
            elif isinstance(value, Tensor) and value.ndim > 0:
                state |= {
                    name: for_state_dict(head, value, name == _PER_RANK),
                    FIRST_CLASS: head.classes.start,
                }
            else:
                state[name] = value
        state_dict["state"][key] = state


def _before_load(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    own = {key: _own_state(head, state_dict["state"][key]) for key, head in _entries(optimizer, state_dict)}
    return state_dict | {"state": state_dict["state"] | own}


def _own_state(head: Head, stored: dict[str, Any]) -> dict[str, Any]:
    first = stored.get(FIRST_CLASS)
    return {
        name: _own_value(head, name, value, first) for name, value in stored.items() if name != FIRST_CLASS
    }


def _own_value(head: Head, name: str, value: Any, first: int | None) -> Any:
    if isinstance(value, dict) and any(str(key).startswith(_OF_CLASSES) for key in value):
        if list(value) != [_own_key(head)] or first not in (None, head.classes.start):
            raise InvalidError(
                f"the optimizer's {name} is another rank's, and this one has {head.classes}; load each rank's "
                "own state dict"
            )
        return value[_own_key(head)]
    if not isinstance(value, Tensor) or value.ndim != 2:
        return value
    # Earlier releases let SGD's momentum be sparse.
    value = value.to_dense() if value.is_sparse else value
    is_per_rank = name == _PER_RANK and len(value) > 1
    if (own := from_state_dict(head, value, is_per_rank)) is not None:
        return own
    if is_per_rank:
        raise InvalidError(f"the optimizer's {name} is from {len(value)} ranks, and loads only on as many")
    width = head.weight.size(1)
    # Without `first`, it may be state of another shape, which version 1 did not mark.
    has_rows = first is not None or (len(value) not in (1, width) and value.size(1) in (1, width))
    if name != _PER_RANK and (
        first not in (None, head.classes.start) or (has_rows and len(value) != len(head.classes))
    ):
        raise InvalidError(
            f"the optimizer's {name} has {len(value)} classes{'' if first is None else f' from {first} on'}, "
            f"and this rank needs {head.classes}; load each rank's own state dict, or use "
            "save_checkpoint and load_checkpoint"
        )
    return value
