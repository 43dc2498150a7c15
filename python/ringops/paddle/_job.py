"""This process's rank in Paddle's job, and the rings that Paddle's ids stand for."""

import atexit
import functools
import os
import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import paddle

from .._errors import Error, InvalidError
from .._native import Runtime
from .._notices import print_notice
from ._build import load_shim
from ._group import Group
from ._order import in_flight

# The rank is the one that Paddle takes itself for, whatever other launchers' variables say.
_PASSED_ON = ("PADDLE_", "MASTER_", "RINGOPS_JOB", "RINGOPS_TOKEN", "RINGOPS_HOST", "RINGOPS_MASTER")
# Set under `ringops exec`.
_EXEC_VARIABLE = "RINGOPS_EXEC_MARKER"
# No ring of Paddle's has this id.
_WORKERS = -1

shim = load_shim()
members_of: dict[int, list[int]] = {}
"""The ranks of each ring that a group or a program has named, by its id."""
_groups: dict[int, Group] = {}
_connected: set[int] = set()


def default_timeout() -> timedelta:
    return timedelta(milliseconds=paddle.distributed.ParallelEnv().pg_timeout)


@functools.cache
def joined() -> Runtime:
    """Returns once all ranks have joined."""
    variables = [(name, text) for name, text in os.environ.items() if name.startswith(_PASSED_ON)]
    runtime = Runtime.launched(variables, default_timeout())
    if _EXEC_VARIABLE in os.environ and paddle.distributed.get_rank() == 0:
        print_notice("Paddle's groups run on ringops; --keep-gloo leaves them on Gloo")
    atexit.register(_leave, runtime, os.getpid(), getattr(sys, "last_value", None))
    return runtime


@functools.cache
def alone() -> Runtime:
    """A job of one, for operators that need no other rank."""
    runtime = Runtime.launched([], default_timeout())
    runtime.create_ring(0, [0])
    return runtime


def declare_ring(ring_id: int, members: Sequence[int]) -> None:
    """Says which ranks an id stands for. The first operator that uses the ring connects it."""
    known = members_of.setdefault(ring_id, list(members))
    if known != list(members):
        raise InvalidError(
            f"ring {ring_id} has the ranks {known} in this process, so it cannot have {list(members)}"
        )
    shim.add_ring(ring_id)


def new_process_group(number: int, members: Sequence[int], timeout: timedelta) -> Any:
    """Paddle's operators name the group by its number."""
    declare_ring(number, members)
    rank = position_in(number)
    _groups[number] = Group(joined(), f"group {number}", members, rank, timeout)
    return shim.process_group(_groups[number], rank, len(members), number)


def group_of_workers() -> Group:
    """All ranks, for Fleet's own calls. In a static graph, no other group need have them."""
    if _WORKERS not in _groups:
        members, rank = range(paddle.distributed.get_world_size()), paddle.distributed.get_rank()
        _groups[_WORKERS] = Group(joined(), "Fleet's workers", members, rank, default_timeout())
    return _groups[_WORKERS]


def connect(ring_id: int, label: str) -> int:
    """Makes a ring ready for the operator named `label`, and returns its size."""
    if ring_id not in _connected:
        if ring_id == 0 and 0 not in members_of:
            declare_ring(0, range(paddle.distributed.get_world_size()))
        if ring_id in _groups:
            _groups[ring_id].ring.register(label, ring_id)
        elif ring_id in members_of:
            joined().create_ring(ring_id, members_of[ring_id])
        else:
            raise InvalidError(
                f"{label} uses ring {ring_id}, which neither a group nor Fleet has made on this rank"
            )
        _connected.add(ring_id)
    return len(members_of[ring_id])


def position_in(ring_id: int) -> int:
    return members_of[ring_id].index(paddle.distributed.get_rank())


def synchronize(ring_id: int) -> None:
    """Only a group has calls in flight."""
    if ring_id in _groups:
        _groups[ring_id].synchronize()


def _leave(runtime: Runtime, pid: int, earlier_exception: object) -> None:
    if os.getpid() != pid:
        return
    rank, uncaught = paddle.distributed.get_rank(), getattr(sys, "last_value", None)
    if uncaught is not earlier_exception:
        runtime.abort(f"rank {rank} ended with {type(uncaught).__name__}: {uncaught}")
    elif failure := _settle():
        print_notice(f"rank {rank} never waited for a call that failed: {type(failure).__name__}: {failure}")
        Runtime.fail_at_exit()
    for group in _groups.values():
        group.ring.close()
        group.mailbox.close()
    runtime.close()


def _settle() -> Error | None:
    """Waits for all that peers may depend on, and returns the first failure that the program has not seen."""
    calls = sorted(in_flight, key=lambda call: call.is_receive)
    steps: list[Callable[[], None]] = [functools.partial(call.work.settle, call.is_receive) for call in calls]
    steps += [settle for group in _groups.values() for settle in (group.ring.drain, group.mailbox.settle)]
    failures = []
    for step in steps:
        try:
            step()
        except Error as error:
            failures.append(error)
    return failures[0] if failures else None
