"""The process group that torch calls, and how one is made and ended."""

# torch's stubs describe these methods as their callers see them, with overloads.
# mypy: disable-error-code="override, assignment"

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed.constants import default_pg_timeout

from .._errors import InvalidError
from . import _dispatch, _work
from ._backend import NAME, Backend, Options
from ._calls import NO_TIMEOUT, Calls
from ._job import Job
from ._routes import CPU, Routes
from ._work import Work

__all__ = ["NAME", "Group", "create_group", "register"]

_CUDA = torch.device("cuda")
_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def register() -> None:
    """Makes "ringops" a backend of torch.distributed."""
    if NAME not in dist.Backend.backend_list:
        dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def create_group(
    store: Store, rank: int, size: int, timeout: timedelta = default_pg_timeout, *, name: str = NAME
) -> dist.ProcessGroup:
    """A process group of the `size` ranks that call this with the same `store`. It waits for them all.

    It needs no default group, and is independent of any other. Its `shutdown` or `abort` ends it.
    `name` stands in its messages.
    """
    return Group(Job(store, rank, size, timeout), list(range(size)), name, store, timeout, owns_job=True)


def _create(options: Any, _backend_options: object) -> "Group":
    ranks, world = list(options.global_ranks_in_group), dist.group.WORLD
    name, store, timeout = options.group_id, options.store, options.timeout
    if ranks and isinstance(world, Group):
        group = Group(
            world._routes.job, [world._routes.members[rank] for rank in ranks], name, store, timeout
        )
    else:
        job = Job(store, options.group_rank, options.group_size, timeout)
        group = Group(job, list(range(options.group_size)), name, store, timeout, owns_job=True)
    group.options.global_ranks_in_group = ranks or list(range(options.group_size))
    group._is_torchs = True
    return group


def _is_recorded() -> bool:
    """torch would record every group, but that takes several times as long as a small call."""
    size = next(filter(None, map(os.environ.get, _RECORDER_VARIABLES)), "0")
    return hasattr(torch._C._distributed_c10d, "FlightRecorderHook") and int(size) > 0


class Group(dist.ProcessGroup):
    """`add_calls` gives it the collectives. `members` are ranks of the `job`."""

    def __init__(
        self,
        job: Job,
        members: list[int],
        name: str,
        store: Store,
        timeout: timedelta,
        owns_job: bool = False,
        key: str | None = None,
    ) -> None:
        super().__init__(members.index(job.rank), len(members))
        self._name, self._description, self._store, self._owns_job = name, "", store, owns_job
        self._routes = Routes(job, name, job.key(key or name, members), members, timeout)
        self._calls = Calls(self._routes, job.runtime.serves_on_cpu(members))
        self.options = Options(timeout, name, members)
        self._backends = {kind: Backend(self._calls, self.options, kind) for kind in ("cpu", "cuda")}
        self._has_hooks_of_c10d = _is_recorded()
        # Whether torch lists it among its groups, or is about to.
        self._is_torchs = False
        # Whether it is what shrinks have left of the default group.
        self._is_whole_job = False
        self._splits = 0
        if _dispatch.HAS_PYTHON_BACKENDS:
            for device in CPU, _CUDA:
                self._register_backend(device, self.BackendType.CUSTOM, self._backends["cuda"])
            self._set_default_backend(self.BackendType.CUSTOM)
        _dispatch.register_kernels(only_unannounced=True)
        _dispatch.announce_batches()

    def boxed(self) -> Any:
        _dispatch.register_kernels()
        return super().boxed()

    def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        super().register_pre_hook(hook_id, hook)
        self._has_hooks_of_c10d = True

    def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        super().register_post_hook(hook_id, hook)
        self._has_hooks_of_c10d = True

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        self._calls.monitored_barrier(NO_TIMEOUT if timeout is None else timeout)

    def _start_coalescing(self, device: torch.device) -> None:
        self._calls.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self._calls.end_coalescing()

    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "Group | None":
        """All of this group's ranks call it. One that is not among `ranks` gets None."""
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < self.size() for rank in ranks):
            raise InvalidError(f"{list(ranks)} are not distinct ranks of a group of {self.size()}")
        self._splits += 1
        if self.rank() not in ranks:
            return None
        # torch's name for the new group can differ between its ranks.
        routes, key = self._routes, f"split {self._splits} of {list(ranks)}"
        group = Group(
            routes.job,
            [routes.members[rank] for rank in ranks],
            group_name or f"{self._name}:{key}",
            PrefixStore(key, self._store),
            routes.timeout if timeout is None else timeout,
            key=f"{routes.key}/{key}",
        )
        group.options.global_ranks_in_group = [self.options.global_ranks_in_group[rank] for rank in ranks]
        group._set_group_desc(group_desc or "undefined")
        group.bound_device_id, group._is_torchs = self.bound_device_id, self._is_torchs
        return group

    def shutdown(self) -> None:
        self._close(settle=True)

    def abort(self) -> None:
        self._close(settle=False)

    def _close(self, settle: bool) -> None:
        try:
            self._routes.close(settle)
        finally:
            if self._owns_job:
                self._routes.job.close(settle)

    def set_timeout(self, timeout: timedelta) -> None:
        self._backends["cpu"].set_timeout(timeout)

    def _get_backend(self, device: torch.device) -> Any:
        kind = torch.device(device).type
        if kind not in self._backends:
            raise InvalidError(f"the ringops backend takes tensors on the CPU and on CUDA, not on {device}")
        return self._backends[kind]

    get_backend = _get_backend

    def _get_sequence_number_for_group(self) -> int:
        return self._calls.sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    @property
    def bound_device_id(self) -> torch.device | None:
        return self._calls.bound_device

    @bound_device_id.setter
    def bound_device_id(self, device: torch.device | None) -> None:
        self._calls.bound_device = device

    @property
    def _device_types(self) -> list[torch.device]:
        # While it makes a group, torch attaches its flight recorder if there are any.
        if (
            self._is_torchs
            and not self._has_hooks_of_c10d
            and self not in dist.distributed_c10d._world.pg_map
        ):
            return []
        return [CPU] * self._calls.has_cpu + [_CUDA]

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def _set_group_name(self, name: str) -> None:
        self._name = self.options.group_name = name

    def getGroupDesc(self) -> str:
        return self._description

    def _set_group_desc(self, description: str) -> None:
        self._description = description
        self._routes.describe(description)

    def get_group_store(self) -> Any:
        return self._store

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


_dispatch.add_calls(Group, Backend)
_dispatch.hide_from_dynamo(Group, Backend, Work, _work.CallFuture, *Work.__subclasses__())
