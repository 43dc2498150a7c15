"""Under `ringops exec`: serves the groups that a script asks of torch's backends, if all their ranks can do the same."""

import inspect
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import distributed_c10d as c10d

from .._native import cpu_domain
from .._notices import print_notice
from ._aliases import make_on_ringops
from ._group import Group

# A rank that is not under `ringops exec` never answers, and meanwhile waits for the others in its backend.
_PATIENCE = timedelta(seconds=20)
_SERVED = "served"
_ABSENT = "some of its ranks are late, or not under `ringops exec`"
_APART = "its ranks have different builds of ringops, or are on several hosts and the build lacks Gloo"
_MIXED = "it has another backend too, and ringops serves whole groups"

# By backend: the notes on a group that is served, and on one that is not.
_NOTES = {
    "gloo": (
        'groups on "gloo" run on ringops; --keep-gloo leaves them on Gloo',
        "a group stays on Gloo, unchecked",
    ),
    "nccl": ('groups on "nccl" run on ringops, and share one GPU', "a group stays on NCCL, over loopback"),
}

# Each with the backend that was asked for.
_verdicts: set[tuple[str, str]] = set()


def make_group(make: Callable[..., Any], call: inspect.BoundArguments, names: set[str]) -> Any:
    """`make` is torch's `_new_process_group_helper`, and `call` asks it for a backend with one of these names."""
    given = call.arguments
    if given["group_rank"] is None:
        return make(*call.args, **call.kwargs)
    world = dist.group.WORLD
    asked = set(c10d.BackendConfig(given["backend"]).get_device_backend_map().values())
    if not asked <= names:
        verdict = _MIXED
    elif given["global_ranks_in_group"] and isinstance(world, Group) and world._calls.has_cpu:
        # All ranks are in the default group's job already.
        verdict = _SERVED
    else:
        store = PrefixStore(f"ringops-exec/{given['group_name']}", given["store"])
        patience = min(_PATIENCE, (given.get("timeout") or 2 * _PATIENCE) / 2)
        verdict = _agree(store, given["group_rank"], given["group_size"], patience)
    for name in sorted(asked & names):
        # The rank that is first in the group may be the one that is not under `ringops exec`.
        if (name, verdict) not in _verdicts and (given["group_rank"] == 0 or verdict == _ABSENT):
            served, kept = _NOTES[name]
            print_notice(served if verdict == _SERVED else f"{kept}: {verdict}")
        _verdicts.add((name, verdict))
    return make_on_ringops(make, call) if verdict == _SERVED else make(*call.args, **call.kwargs)


def _agree(store: Store, rank: int, size: int, patience: timedelta) -> str:
    """The first rank to reach a verdict sets it for all, so a rank that comes late follows the others."""
    keys = [str(member) for member in range(size)]
    if any(verdict == _ABSENT for _, verdict in _verdicts):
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
