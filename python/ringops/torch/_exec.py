"""Under `ringops exec`: serves the groups that a script asks of Gloo, if all their ranks can do the same."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d as c10d

from .._native import cpu_domain
from ._aliases import make_on_ringops
from ._group import Group

# A rank that is not under `ringops exec` never answers, and meanwhile waits for the others in Gloo.
_PATIENCE = timedelta(seconds=20)
_SERVED = "served"
_ABSENT = "some of its ranks are late, or not under `ringops exec`"
_APART = "its ranks have different builds of ringops, or are on several hosts and the build lacks Gloo"
_MIXED = "it has another backend too, and ringops serves whole groups"

_verdicts: set[str] = set()


def make_group(make: Callable[..., Any], call: inspect.BoundArguments) -> Any:
    """`make` is torch's `_new_process_group_helper`, and `call` asks it for Gloo."""
    given = call.arguments
    if given["group_rank"] is None:
        return make(*call.args, **call.kwargs)
    world = dist.group.WORLD
    if set(c10d.BackendConfig(given["backend"]).get_device_backend_map().values()) != {"gloo"}:
        verdict = _MIXED
    elif given["global_ranks_in_group"] and isinstance(world, Group) and world._calls.has_cpu:
        # All ranks are in the default group's job already.
        verdict = _SERVED
    else:
        store = PrefixStore(f"ringops-exec/{given['group_name']}", given["store"])
        patience = min(_PATIENCE, (given.get("timeout") or 2 * _PATIENCE) / 2)
        verdict = _agree(store, given["group_rank"], given["group_size"], patience)
    # The rank that is first in the group may be the one that is not under `ringops exec`.
    if verdict not in _verdicts and (given["group_rank"] == 0 or verdict == _ABSENT):
        served = 'groups on "gloo" run on ringops; --keep-gloo leaves them on Gloo'
        note = served if verdict == _SERVED else f"a group stays on Gloo, unchecked: {verdict}"
        # The process may have no stderr, or a closed one.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"ringops: {note}\n")
    _verdicts.add(verdict)
    return make_on_ringops(make, call) if verdict == _SERVED else make(*call.args, **call.kwargs)


def _agree(store: Store, rank: int, size: int, patience: timedelta) -> str:
    """The first rank to reach a verdict sets it for all, so a rank that comes late follows the others."""
    keys = [str(member) for member in range(size)]
    if _ABSENT in _verdicts:
        # The job has waited in vain once, and should not for every group.
        store.compare_set("verdict", "", _ABSENT)
    store.set(keys[rank], cpu_domain())
    start = time.monotonic()
    while not store.check(["verdict"]):
        waited = time.monotonic() - start
        if store.check(keys):
            store.compare_set("verdict", "", _SERVED if len(set(map(store.get, keys))) == 1 else _APART)
        elif waited >= patience.total_seconds():
            store.compare_set("verdict", "", _ABSENT)
        else:
            time.sleep(min(0.1, 0.001 + waited / 8))
    return store.get("verdict").decode()
