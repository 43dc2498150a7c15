"""Calls that the program has not waited for, and the memory that they use."""

from collections.abc import Hashable, Sequence
from datetime import timedelta

from .._native import Work
from ._spans import Span, overlap, region_of


class Pending:
    """A call in flight. Those of one `lane` run in the order issued."""

    def __init__(
        self,
        work: Work,
        lane: Hashable,
        reads: Sequence[Span],
        writes: Sequence[Span],
        is_receive: bool = False,
    ) -> None:
        self.work, self.lane, self.is_receive = work, lane, is_receive
        self.reads, self.writes = list(map(region_of, reads)), list(map(region_of, writes))
        in_flight[self] = None

    def is_completed(self) -> bool:
        """As on a GPU, a call that has failed raises, so that its output is not taken for a result."""
        self.work.start_deadline()
        if not self.work.has_ended():
            return False
        self.wait()
        return True

    def wait(self, milliseconds: int = 0) -> None:
        try:
            self.work.wait(timedelta(milliseconds=milliseconds) if milliseconds > 0 else None)
        finally:
            if self.work.has_ended():
                in_flight.pop(self, None)


in_flight: dict[Pending, None] = {}
"""In the order issued. A call that has failed stays until the program has been told."""


def wait_for_memory(reads: Sequence[Span], writes: Sequence[Span], lane: Hashable = None) -> None:
    """Waits for the calls of other lanes that must end before a new one uses these tensors."""
    read, written = list(map(region_of, reads)), list(map(region_of, writes))
    for call in list(in_flight):
        if call.work.has_ended() and call.work.failure() is None:
            in_flight.pop(call, None)
        elif call.lane != lane and (
            any(overlap(own, other) for own in read + written for other in call.writes)
            or any(overlap(own, other) for own in written for other in call.reads)
        ):
            call.wait()


def wait_for_all() -> None:
    for call in list(in_flight):
        call.wait()
