"""Keeps data-parallel wrappers from taking the ranks' different centres for replicas of one parameter."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging import utils as averaging
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from .._errors import InvalidError
from ._heads import Head, holders, is_mixed_by, is_sharded, members


@functools.cache
def watch_all_wrappers() -> None:
    """A wrapper registers its module before it broadcasts the parameters."""
    register_module_module_registration_hook(_on_wrapping)
    # `PostLocalSGDOptimizer` and every averager end in this function. A script may have imported it by
    # name already, so the function itself is changed.
    average: Any = averaging.average_parameters
    original = FunctionType(average.__code__, average.__globals__)
    average.__code__, average.__kwdefaults__ = (
        _forward.__code__,
        {"to": functools.partial(_average, original)},
    )


def _forward(params: Any, process_group: Any, *, to: Any) -> None:
    to(params, process_group)


def _average(original: Callable[..., None], parameters: Iterator[nn.Parameter], group: Any) -> None:
    refusal = "averaging the model would mix centres of different classes; average only the backbone"
    if group is not dist.GroupMember.NON_GROUP_MEMBER and (
        others := _replicas(list(parameters), group, refusal)
    ):
        original(iter(others), group)


def _replicas(parameters: list[nn.Parameter], group: Any, refusal: str) -> list[nn.Parameter]:
    """Those that are the same on the group's ranks. A head may be left out only if the group is its own."""
    mixed = [head for head in holders(parameters) if is_mixed_by(head, group)]
    if any(members(head.group) != members(group) for head in mixed):
        raise InvalidError(refusal)
    weights = {id(head.weight) for head in mixed}
    return [each for each in parameters if id(each) not in weights]


def _on_wrapping(wrapper: Any, name: str, module: nn.Module | None) -> None:
    if isinstance(wrapper, DistributedDataParallel) and name == "module" and module is not None:
        _leave_out_of_ddp(wrapper, module)


def _leave_out_of_ddp(ddp: Any, module: nn.Module) -> None:
    refusal = "DDP would average centres of different classes; wrap only the backbone in it"
    others = _replicas(ddp._module_parameters, ddp.process_group, refusal)
    weights = set(map(id, ddp._module_parameters)) - set(map(id, others))
    if not weights:
        return
    if not any(each.requires_grad for each in others):
        raise InvalidError(refusal)
    ddp._module_parameters = others
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if id(parameter) in weights:
            # DDP's reducer puts a dot before the root's own parameters.
            ddp.parameters_to_ignore.update([name, f".{name}"])


def refuse_fsdp() -> None:
    raise InvalidError(
        "FSDP would join centres of different classes; shard only the backbone, or leave the head out with "
        "fully_shard's ignored_params or FullyShardedDataParallel's ignored_states"
    )


def check_call(head: Head, is_first: bool) -> None:
    """For the wrappers that no hook shows at work."""
    if not is_sharded(head):
        return
    is_view = not isinstance(head.weight, nn.Parameter) and hasattr(head, "_is_fsdp_managed_module")
    if is_view or getattr(head.weight, "_fsdp_flattened", False):
        refuse_fsdp()
    if "weight" not in head._parameters:  # type: ignore[attr-defined]
        raise InvalidError(
            "torch's tools would mix the shards of a weight that is parametrized or pruned; remove that, "
            "since the head normalises its centres itself"
        )
    # Its engine leaves no mark on a module, which it need not even call.
    engine = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None) if is_first else None
    engines = [each for each in gc.get_objects() if issubclass(type(each), engine)] if engine else []
    if any(module is head for each in engines for module in each.modules()):
        raise InvalidError("DeepSpeed would average centres of different classes; give it only the backbone")
