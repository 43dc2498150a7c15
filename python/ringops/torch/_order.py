"""A rank's calls that the program has not waited for, and the memory that they use."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from ._plan import Plan
from ._regions import Region, RegionIndex, region_of
from ._work import CpuWork, GpuWork

# Up to this many calls in flight, each new one looks for those that are over.
_FEW = 4


class Call:
    __slots__ = ("end", "is_captured", "is_receive", "owner", "plan", "work")

    def __init__(self, work: CpuWork | GpuWork, plan: Plan, owner: object, is_receive: bool) -> None:
        self.work: Any = work
        self.plan, self.owner, self.is_receive = plan, owner, is_receive
        self.is_captured = type(work) is GpuWork and torch.cuda.is_current_stream_capturing()
        self.end: torch.cuda.Event | None = None

    def precedes(self, plan: Plan) -> bool:
        """Whether it ends before the calls of a later `plan` start, even if they do not wait for it."""
        return plan.lane is not None and plan.lane == self.plan.lane and self.plan.is_direct

    def is_over(self) -> bool:
        """A failed call on the CPU is not, since its output must reach no other call."""
        if type(self.work) is CpuWork:
            return self.work.has_delivered()
        is_capturing = torch.cuda.is_current_stream_capturing()
        if is_capturing or self.is_captured:
            # The GPU is idle when a capture starts, and a graph's calls have all been joined when it ends.
            return is_capturing != self.is_captured
        if self.end is None:
            self.end = self.work._stream.record_event()
        return bool(self.end.query())


class InFlight:
    """A call that is waited for before the next one costs only its entry in `calls`."""

    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        # Receives from this rank itself that have no send yet. No ring has them, so no call can follow them.
        self.unmet: dict[object, Region] = {}
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._reads, self._writes = RegionIndex(), RegionIndex()
        self._unindexed: list[int] = []
        self._sweep_at = 0

    def add(self, work: CpuWork | GpuWork, plan: Plan, owner: object, is_receive: bool = False) -> None:
        call = Call(work, plan, owner, is_receive)
        with self._lock:
            if not self.calls:
                self._unindexed.clear()
            self._unindexed.append(number := next(self._numbers))
            self.calls[number] = call
        work.retire = functools.partial(self.calls.pop, number, None)

    def take(self, is_taken: Callable[[Call], bool]) -> list[Call]:
        """Removes calls, and returns them in the order issued."""
        with self._lock:
            taken = {number: call for number, call in self.calls.copy().items() if is_taken(call)}
            for number in taken:
                self.calls.pop(number, None)
            return list(taken.values())

    def writers(self, tensor: Tensor) -> list[Call]:
        return self._find(tensor, self._writes)

    def users(self, tensor: Tensor) -> list[Call]:
        return self._find(tensor, self._reads, self._writes)

    def _find(self, tensor: Tensor, *indices: RegionIndex) -> list[Call]:
        region = region_of(tensor)
        if self.unmet and any(map(region.overlaps, self.unmet.copy().values())):
            raise InvalidError(
                "this rank receives into the tensor from itself; issue that send before this call"
            )
        with self._lock:
            numbers = sorted({number for index in indices for number in index.overlapping(region)})
            return [call for call in map(self.calls.get, numbers) if call and not call.is_over()]

    def refreshed(self) -> "InFlight | None":
        """Brings the indices up to date for a new plan. It is None if no call is left."""
        with self._lock:
            unindexed, self._unindexed = self._unindexed, []
            # Past a few calls, a sweep comes when they have doubled, so its cost stays in proportion.
            if len(self.calls) <= _FEW or self._size() > self._sweep_at:
                self.take(Call.is_over)
                self._reads.keep(self.calls.__contains__)
                self._writes.keep(self.calls.__contains__)
                self._sweep_at = 2 * self._size()
            for number in unindexed:
                if call := self.calls.get(number):
                    self._index(number, call.plan)
            return self if self.calls or self.unmet else None

    def _size(self) -> int:
        return len(self.calls) + len(self._reads) + len(self._writes)

    def _index(self, number: int, plan: Plan) -> None:
        for region in map(region_of, plan.reads):
            self._reads.add(region, number)
        for region in map(region_of, plan.writes):
            # Whoever waits for this call has waited for those before it.
            self._reads.remove_covered(region)
            self._writes.remove_covered(region)
            self._writes.add(region, number)


@functools.cache
def in_flight_of(_pid: int) -> InFlight:
    """A process has one, since groups of different jobs can share a tensor too."""
    return InFlight()


def gate_of(plan: Plan) -> tuple[list[Any], Callable[[], None] | None] | None:
    """On the CPU: the native works that must succeed before a plan's calls, and what then prepares their inputs."""
    if not plan.awaited:
        return None
    calls, plan.awaited = plan.awaited, []
    for call in calls:
        # Peers may now depend on it, so destroying its group must wait for it, as for a send.
        call.is_receive = False
    works = [call.work for call in calls if plan.preparations or not call.precedes(plan)]

    def prepare() -> None:
        for work in works:
            work.complete()
        plan.run_preparations()

    natives = [each.native for work in works for each in (*work.predecessors(), work)]
    needs_python = plan.preparations or not all(call.plan.is_direct for call in calls)
    return (natives, prepare if needs_python else None) if natives else None


def order_on_gpu(plan: Plan, stream: torch.cuda.Stream) -> None:
    """Makes the `stream` of a plan's calls wait for the calls that come first, and prepares their inputs."""
    awaited = [call for call in plan.awaited if not call.precedes(plan)]
    handle = stream.device_index, stream.cuda_stream
    plan.steps += [functools.partial(call.work._native.precede, handle) for call in plan.overwritten]
    plan.awaited, plan.overwritten = [], []
    for call in awaited:
        call.work._native.precede(handle)
    if plan.preparations:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        with torch.cuda.stream(stream):
            plan.run_preparations()
