"""Tensors as the shim passes them, and as the native half takes them."""

import ctypes
from collections.abc import Sequence

from .._errors import InvalidError

Span = tuple[int, int, int, Sequence[int] | None]
"""An address, a count, a dtype's number, and the dimensions unless it is flat."""
Region = tuple[int, int]
"""The first address, and the one after the last."""

_ITEM_SIZES = (1, 1, 1, 4, 8, 2, 2, 4, 8, 2, 2, 4, 8, 8, 16, 1, 1, 1)
DTYPE_NAMES = (
    *("bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64", "int16"),
    *("uint16", "uint32", "uint64", "complex64", "complex128", "float8_e4m3fn", "", "float8_e5m2"),
)
EMPTY: Span = (0, 0, 0, None)


def dims_of(span: Span) -> list[int]:
    return [span[1]] if span[3] is None else list(span[3])


def describe(span: Span) -> str:
    return f"{DTYPE_NAMES[span[2]]}{dims_of(span)}"


def region_of(span: Span) -> Region:
    return span[0], span[0] + span[1] * _ITEM_SIZES[span[2]]


def overlap(one: Region, other: Region) -> bool:
    return max(one[0], other[0]) < min(one[1], other[1])


def part(span: Span, offset: int, count: int, dims: Sequence[int] | None = None) -> Span:
    """Some of its elements. As in Paddle, a negative count stands for the whole tensor."""
    if count < 0:
        return span
    if not 0 <= offset <= span[1] - count:
        raise InvalidError(f"{describe(span)} has no {count} elements from {offset} on")
    return span[0] + offset * _ITEM_SIZES[span[2]], count, span[2], dims


def blocks(whole: Span, block: Span, count: int) -> list[Span]:
    """Cuts `whole` into `count` tensors like `block`."""
    if (whole[1], whole[2]) != (count * block[1], block[2]):
        raise InvalidError(f"{describe(whole)} is not {count} blocks of {describe(block)}")
    return [part(whole, index * block[1], block[1], block[3]) for index in range(count)]


def like(span: Span, held: list[object]) -> Span:
    """A new tensor, whose memory lasts as long as `held`."""
    start, end = region_of(span)
    memory = (ctypes.c_double * ((end - start + 7) // 8))()
    held.append(memory)
    return ctypes.addressof(memory), *span[1:]


def copy(source: Span, target: Span) -> Span:
    """Both have one size. Returns `target`."""
    start, end = region_of(source)
    if start != target[0]:
        ctypes.memmove(target[0], start, end - start)
    return target
