"""The bytes that a strided tensor covers, and whether two tensors share any."""

import bisect
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


class Region(NamedTuple):
    """Runs of `run` bytes between two addresses. `axes` has the lengths and byte strides that place them."""

    start: int
    end: int
    run: int
    axes: tuple[tuple[int, int], ...] = ()

    def covers(self, other: "Region") -> bool:
        return self == other or (not self.axes and self.start <= other.start and other.end <= self.end)

    def overlaps(self, other: "Region") -> bool:
        """It is exact: the columns of a matrix interleave, but a call on one must not wait for another's."""
        if max(self.start, other.start) >= min(self.end, other.end):
            return False
        if self.covers(other) or other.covers(self) or not (self.axes or other.axes):
            return True
        period = math.gcd(*(stride for _, stride in self.axes + other.axes))
        if self.run <= (other.start - self.start) % period <= period - other.run:
            return False
        ours, theirs = self._starts().sort().values, other._starts()
        return bool(
            (
                torch.searchsorted(ours, theirs + other.run) > torch.searchsorted(ours + self.run - 1, theirs)
            ).any()
        )

    def _starts(self) -> Tensor:
        starts = torch.tensor([self.start], device="cpu")
        for length, stride in self.axes:
            starts = (starts[:, None] + torch.arange(length, device="cpu") * stride).view(-1)
        return starts


def region_of(tensor: Tensor) -> Region:
    start = tensor.data_ptr()
    if tensor.is_contiguous() or not tensor.numel():
        return Region(start, start + tensor.nbytes, tensor.nbytes)
    size = run = tensor.element_size()
    axes = []
    for stride, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride * size == run:
            run *= length
        elif stride and length > 1:
            axes.append((length, stride * size))
    return Region(
        start, start + run + sum((length - 1) * stride for length, stride in axes), run, tuple(axes)
    )


class RegionIndex:
    """Regions, each with a number, in the order of their addresses."""

    def __init__(self) -> None:
        self._entries: list[tuple[Region, int]] = []
        self._longest = 0

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, region: Region, number: int) -> None:
        bisect.insort(self._entries, (region, number))
        self._longest = max(self._longest, region.end - region.start)

    def _near(self, region: Region) -> slice:
        first, last = (
            bisect.bisect(self._entries, ((at,),)) for at in (region.start - self._longest, region.end)
        )
        return slice(first, last)

    def overlapping(self, region: Region) -> Iterator[int]:
        return (number for other, number in self._entries[self._near(region)] if region.overlaps(other))

    def remove_covered(self, region: Region) -> None:
        near = self._near(region)
        self._entries[near] = [entry for entry in self._entries[near] if not region.covers(entry[0])]

    def keep(self, is_wanted: Callable[[int], bool]) -> None:
        self._entries = [entry for entry in self._entries if is_wanted(entry[1])]
        self._longest = max((region.end - region.start for region, _ in self._entries), default=0)
