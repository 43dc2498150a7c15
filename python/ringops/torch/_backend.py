"""What torch takes for a group's backend on one kind of device."""

# mypy: disable-error-code="override, assignment"

from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torch._C import _distributed_c10d as c10d

from ._calls import Calls
from ._dispatch import HAS_PYTHON_BACKENDS
from ._work import Work

NAME = "ringops"


class Options(c10d.Backend.Options):
    def __init__(self, timeout: timedelta, group_name: str, ranks: list[int]) -> None:
        super().__init__(NAME, timeout)
        self.group_name, self.global_ranks_in_group = group_name, ranks

    def __copy__(self) -> "Options":
        return Options(self._timeout, self.group_name, self.global_ranks_in_group)

    def __deepcopy__(self, _memo: object) -> "Options":
        return self.__copy__()


class _Described:
    """Stands in for c10d's class, where that cannot be extended."""

    supports_time_estimate = False

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = (lambda: rank), (lambda: size)


if TYPE_CHECKING:
    _Base = Any
else:
    _Base = c10d.Backend if HAS_PYTHON_BACKENDS else _Described


class Backend(_Base):  # type: ignore[misc]
    """`add_calls` gives it the collectives."""

    supports_splitting = supports_shrinking = True

    def __init__(self, calls: Calls, options: Options, device_type: str) -> None:
        super().__init__(calls.routes.rank, len(calls.routes.members))
        self._calls, self._options, self._device_type = calls, options, device_type

    @property
    def options(self) -> Options:
        return self._options

    @property
    def supports_coalescing(self) -> bool:
        """On the CPU, `batch_isend_irecv` returns a work for each send and receive, as with Gloo."""
        return self._device_type == "cuda"

    def name(self) -> str:
        return NAME

    getBackendName = _get_backend_name = name

    def supports_tensor_alloc(self, _device: object) -> bool:
        return False

    def eager_connect_single_device(self, device: torch.device) -> None:
        """Only here does torch name its `device_id`. The first call still makes the connection."""
        self._calls.bound_device = device

    def perform_nocolor_split(self, _device: torch.device) -> None:
        """A new group needs nothing of the ranks outside it."""

    def shrink(self, excluded: list[int], flags: int, _options: object) -> object:
        # That module builds on this one.
        from . import _shrink

        _shrink.serve_shrink_group()
        return _shrink.Request(excluded, flags)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls.sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self._calls.routes.set_timeout(timeout)

    _set_default_timeout = set_timeout

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        self._calls.monitored_barrier(getattr(opts, "timeout", opts))

    def start_coalescing(self) -> None:
        self._calls.start_coalescing()

    def end_coalescing(self) -> Work:
        return self._calls.end_coalescing()
