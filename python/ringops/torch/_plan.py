"""Turns one of torch's calls into calls on a ring, which take only dense buffers."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError

Span = tuple[int, int, int, Sequence[int] | None]
"""An address, a count, a dtype's number, and the shape unless it is flat."""

Transfers = Sequence[tuple[Tensor, int]]
"""Tensors, each with its peer's rank in the group."""

# The native module numbers kinds and dtypes in the same order.
ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL, BARRIER, GATHER, SCATTER = range(9)
_DTYPE_NAMES = ["bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]
_DTYPE_NAMES += ["int16", "uint16", "uint32", "uint64", "complex64", "complex128"]
_DTYPE_NAMES += ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
DTYPES: dict[torch.dtype, int] = {getattr(torch, name): number for number, name in enumerate(_DTYPE_NAMES)}
_NOTHING = (0, 0, 0, None)


def span(tensor: Tensor) -> Span:
    dtype = DTYPES.get(tensor.dtype)
    if dtype is None:
        # It travels as bytes, under a number that tells its dtype from others.
        dtype = len(DTYPES) + zlib.crc32(str(tensor.dtype).encode()) % 0x7FFF
        return tensor.data_ptr(), tensor.nbytes, dtype, (*tensor.shape, tensor.element_size())
    return tensor.data_ptr(), tensor.numel(), dtype, tensor.shape if tensor.dim() > 1 else None


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether two dense tensors share memory."""
    start, other = first.data_ptr(), second.data_ptr()
    return start < other + second.nbytes and other < start + first.nbytes


def describe(tensor: Tensor) -> str:
    return f"{tensor.numel()} {str(tensor.dtype).removeprefix('torch.')}"


class Plan:
    """The calls to make, the tensors that they use, and the steps that deliver their results."""

    __slots__ = ("calls", "device", "rank", "size", "steps", "tensors")

    def __init__(self, rank: int, size: int, device: torch.device) -> None:
        self.rank, self.size, self.device = rank, size, device
        self.calls: list[Any] = []
        self.tensors: list[Tensor] = []
        self.steps: list[Callable[[], object]] = []

    def plain(self, tensor: Tensor) -> Tensor:
        """The tensor's elements, with no subclass or autograd around them."""
        if tensor.device != self.device:
            raise InvalidError(f"one call has tensors on {self.device} and on {tensor.device}")
        if tensor.layout is not torch.strided:
            raise InvalidError(f"only all_reduce takes sparse tensors, and only COO; this is {tensor.layout}")
        if type(tensor) is not Tensor:
            # The result of a functional collective wraps a tensor that may still be in flight.
            tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
            # A wrapper's storage lies at address 0.
            if tensor.numel() and tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size()):
                raise InvalidError(f"a {type(tensor).__name__} has no data of its own; pass a local tensor")
        return tensor.detach() if tensor.requires_grad else tensor

    def read(self, tensor: Tensor) -> Tensor:
        """A dense tensor with the same elements."""
        tensor = self.plain(tensor)
        return tensor if is_dense(tensor) else tensor.resolve_conj().resolve_neg().contiguous()

    def write(self, tensor: Tensor, apart_from: Tensor | None = None) -> Tensor:
        """A dense tensor whose elements will reach `tensor`, and that does not overlap `apart_from`."""
        tensor = self.plain(tensor)
        if is_dense(tensor) and (apart_from is None or not overlap(tensor, apart_from)):
            return tensor
        return self._stand_in(tensor)

    def update(self, tensor: Tensor) -> Tensor:
        """Both `read` and `write`."""
        tensor = self.plain(tensor)
        return tensor if is_dense(tensor) else self._stand_in(tensor).copy_(tensor)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        dense = self.empty(tensor.numel(), tensor.dtype).view(tensor.shape)
        self.deliver(dense, tensor)
        return dense

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def deliver(self, dense: Tensor, tensor: Tensor) -> None:
        """Copies `dense` to `tensor` after the calls, and after the steps that are added later."""
        target = self.plain(tensor)
        if any(
            stride == 0 and length > 1 for length, stride in zip(target.shape, target.stride(), strict=True)
        ):
            if not target.numel():
                return
            raise InvalidError("an expanded tensor cannot take a result, since its elements share memory")
        self.tensors += (dense, target)
        self.steps.append(lambda: target.copy_(dense.view(target.shape)))

    def collective(
        self, kind: int, source: Tensor, target: Tensor, reduction: int = 0, root: int = 0
    ) -> None:
        """Adds a call on dense tensors."""
        self.tensors += (source, target)
        self.calls.append((kind, None if target is source else span(source), span(target), reduction, root))

    def all_to_all(self, source: Tensor, send_rows: list[int], target: Tensor, recv_rows: list[int]) -> None:
        """Adds a call on dense tensors."""
        self.tensors += (source, target)
        self.calls.append((span(source), send_rows, span(target), recv_rows))

    def barrier(self) -> None:
        self.calls.append((BARRIER, None, _NOTHING, 0, 0))

    def exchange(
        self, sends: Transfers, receives: Transfers, kind: int | None = None, root: int | None = None
    ) -> None:
        """Adds sends and receives of tensors in any layout. With `kind`, they make up that collective."""
        sends = [(self.read(tensor), peer) for tensor, peer in sends]
        storages = {tensor.untyped_storage().data_ptr() for tensor, _ in sends}

        def target(tensor: Tensor) -> Tensor:
            dense = self.write(tensor)
            return self._stand_in(dense) if dense.untyped_storage().data_ptr() in storages else dense

        receives = [(target(tensor), peer) for tensor, peer in receives]
        self.check_own(
            *([tensor for tensor, peer in side if peer == self.rank] for side in (sends, receives))
        )
        for tensor, peer in (*sends, *receives):
            self.check_rank("peer", peer)
            self.tensors.append(tensor)
        sides = ([(span(tensor), peer) for tensor, peer in side] for side in (sends, receives))
        self.calls.append((*sides, kind, root))

    def check_own(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None:
        sent, received = (", ".join(map(describe, side)) or "nothing" for side in (sends, receives))
        if sent != received:
            raise InvalidError(f"this rank sends itself {sent}, but receives {received} from itself")

    def check_rank(self, role: str, rank: int) -> None:
        if not 0 <= rank < self.size:
            raise InvalidError(f"the {role} is {rank}, but the group's size is {self.size}")

    def check_blocks(self, whole: Tensor, block: Tensor, blocks: int) -> None:
        if whole.dtype != block.dtype or whole.numel() != blocks * block.numel():
            raise InvalidError(f"{describe(whole)} are not {blocks} blocks of {describe(block)}")

    def check_list(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self.size:
            raise InvalidError(f"a list's length is {len(tensors)}, but the group's size is {self.size}")

    def finish(self) -> None:
        """Delivers the results, once the calls have ended or are queued on the current stream."""
        # Only this mode may write to all tensors, whichever mode and thread made them.
        with torch.inference_mode():
            while self.steps:
                self.steps.pop()()
