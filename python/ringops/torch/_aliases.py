"""Serves the groups that a job asks of torch's own backends."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from .._errors import InvalidError
from ._group import NAME, Group

_VARIABLE = "RINGOPS_SERVE_AS"
_NAMES = ("gloo", "nccl")

_served: set[str] = set()


def serve_as(*names: str) -> None:
    """From now on, a new group that asks torch for one of these backends, "gloo" or "nccl", gets ringops.

    Every rank must do the same. Each call replaces the names of the last; none gives torch its backends back.
    `torch.distributed.get_backend` still returns the name that was asked for.

    A group on "cpu:gloo,cuda:nccl" needs both names; with one, it keeps torch's backends, and warns. A backend
    that is built by its class, such as `ProcessGroupGloo(store, rank, size)`, stays torch's. The profiler and
    DDP's logs do not name a served group's calls "gloo" or "nccl".
    """
    _serve(names, "serve_as")


def serve_as_the_environment_says() -> None:
    if names := os.environ.get(_VARIABLE):
        _serve(tuple(name.strip() for name in names.split(",")), _VARIABLE)


def get_backend(group: dist.ProcessGroup | None = None) -> str:
    """The backend that really serves the group, or the default group: "ringops", or torch's name of another."""
    group = group or c10d._get_default_group()
    return NAME if isinstance(group, Group) else str(dist.get_backend(group))


def _serve(names: tuple[str, ...], source: str) -> None:
    for name in names:
        if name not in _NAMES:
            raise InvalidError(f"{source} takes the names {' and '.join(map(repr, _NAMES))}, not {name!r}")
    _intercept_new_groups()
    _served.clear()
    _served.update(names)


@functools.cache
def _intercept_new_groups() -> None:
    """torch 2.11 builds its own backends without a look at those registered under their names."""
    make_group: Callable[..., Any] = c10d._new_process_group_helper
    signature = inspect.signature(make_group)

    @functools.wraps(make_group)
    def make_served_group(*arguments: Any, **named: Any) -> Any:
        call = signature.bind(*arguments, **named)
        asked = call.arguments["backend"]
        names = set(c10d.BackendConfig(asked).get_device_backend_map().values())
        if not names & _served:
            return make_group(*arguments, **named)
        if others := names - _served - {NAME}:
            reason = f"ringops serves whole groups, and not under the name {' or '.join(sorted(others))}"
            warnings.warn(f"a group on {asked} keeps torch's backends: {reason}", stacklevel=2)
            return make_group(*arguments, **named)
        return make_on_ringops(make_group, call)

    c10d._new_process_group_helper = make_served_group


def make_on_ringops(make_group: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    """Has torch's `make_group` build the group on ringops, under the name of the backend that `call` asks for."""
    asked, call.arguments["backend"] = call.arguments["backend"], dist.Backend(NAME)
    group, store = make_group(*call.args, **call.kwargs)
    # Otherwise this rank is no member, or torch found an older group by its tag.
    if c10d._world.pg_names.get(group) == call.arguments["group_name"]:
        c10d._world.pg_map[group] = asked, store
        c10d._world.pg_backend_config[group] = str(c10d.BackendConfig(asked))
    return group, store
