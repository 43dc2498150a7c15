"""The collectives of `fleet.util` and `fleet.metrics`, on numbers and arrays.

Paddle gives them a Gloo of their own only with `PADDLE_WITH_GLOO`, and otherwise ignores the other ranks.
"""

from typing import Any

import numpy as np

from .._errors import InvalidError
from . import _job
from ._edit import Edits
from ._group import ALL_GATHER, ALL_REDUCE, BARRIER
from ._spans import DTYPE_NAMES, EMPTY, Span

# In the native half's order.
_MODES = ("sum", "max", "min")


def serve_fleet_util(edits: Edits) -> None:
    for name in ("barrier", "all_gather", "all_reduce"):
        edits.replace(
            f"distributed.fleet.base.role_maker:PaddleCloudRoleMaker._{name}",
            {"self._gloo.": "_workers_of(self)."},
            _workers_of=_workers_of,
        )


def _workers_of(role_maker: Any) -> Any:
    """A job with parameter servers is not ours."""
    is_ours = role_maker._is_collective and not role_maker._gloo._is_initialized
    return _Workers(role_maker._worker_num()) if is_ours else role_maker._gloo


class _Workers:
    """All of the job's ranks, with the methods of Fleet's `Gloo`."""

    def __init__(self, size: int) -> None:
        self._size = size

    def barrier(self, comm_world: str) -> None:
        self._run("fleet.util.barrier", comm_world, (BARRIER, None, EMPTY, 0, 0))

    def all_reduce(self, values: Any, mode: str, comm_world: str) -> Any:
        if mode not in _MODES:
            raise InvalidError(f"the mode is {mode!r}, and must be one of {', '.join(_MODES)}")
        result = np.array(values, order="C")
        # As on Fleet's Gloo, a sum of flags is a count, and one of small integers does not wrap.
        if result.dtype.kind in "biu" and result.itemsize < 8:
            result = result.astype("int64")
        self._run(
            "fleet.util.all_reduce", comm_world, (ALL_REDUCE, None, _span(result), _MODES.index(mode), 0)
        )
        return result

    def all_gather(self, value: Any, comm_world: str) -> Any:
        # In place, only this rank's row counts.
        result = np.array([value] * self._size, order="C")
        self._run("fleet.util.all_gather", comm_world, (ALL_GATHER, None, _span(result), 0, 0))
        return result.tolist()

    def _run(self, label: str, comm_world: str, call: object) -> None:
        if comm_world not in ("worker", "all"):
            raise InvalidError(f"{label} has comm_world={comm_world!r}, but the job has only workers")
        if self._size > 1:
            _job.group_of_workers().ring.run(label, [call])


def _span(array: Any) -> Span:
    if array.dtype.name not in DTYPE_NAMES:
        raise InvalidError(f"fleet.util takes numbers, not {array.dtype}")
    return array.ctypes.data, array.size, DTYPE_NAMES.index(array.dtype.name), array.shape
