"""Turns one of torch's calls into calls on a ring, which take only dense buffers."""

import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._errors import InvalidError

if TYPE_CHECKING:
    from ._order import Call, InFlight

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
    """The calls to make, the tensors that they use, and the steps that deliver their results.

    It keeps program order with the calls `in_flight`. It starts after those that write what it reads. If they
    only use what it writes, it goes ahead into another buffer, since they may be waiting for it at a peer.
    """

    __slots__ = (
        *("awaited", "calls", "checks_nan", "device", "in_flight", "is_direct", "lane", "overwritten"),
        *("preparations", "rank", "reads", "size", "steps", "tensors", "writes"),
    )

    def __init__(
        self,
        rank: int,
        size: int,
        device: torch.device,
        in_flight: "InFlight",
        lane: object,
        checks_nan: bool,
    ) -> None:
        self.rank, self.size, self.device, self.checks_nan = rank, size, device, checks_nan
        self.in_flight = in_flight.refreshed() if in_flight.calls or in_flight.unmet else None
        # Calls with the same lane, other than None, run one after another.
        self.lane = lane
        self.calls: list[Any] = []
        self.tensors: list[Tensor] = []
        self.steps: list[Callable[[], object]] = []
        # Whether the calls write to the caller's own tensors, so that no step follows them.
        self.is_direct = True
        # The caller's tensors that are in use until the plan has finished.
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []
        # The calls that end before `preparations` run, and those that end before `steps` do.
        self.awaited: list[Call] = []
        self.overwritten: list[Call] = []
        self.preparations: list[Callable[[], object]] = []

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

    def prepare(self, step: Callable[[], object]) -> None:
        """Runs a step that reads the plan's inputs, as soon as they have been written."""
        if self.awaited:
            self.preparations.append(step)
        else:
            step()

    def read(self, tensor: Tensor) -> Tensor:
        """A dense tensor that will have the same elements. Only the calls and `prepare` may read it."""
        tensor = self.plain(tensor)
        if self.in_flight:
            self.awaited += self.in_flight.writers(tensor)
        if is_dense(tensor):
            self.reads.append(dense := tensor)
        else:
            dense = self.empty(tensor.numel(), tensor.dtype).view(tensor.shape)
            self._fill(dense, tensor)
        if self.checks_nan:
            self._check_for_nan(dense)
        return dense

    def write(self, tensor: Tensor, apart_from: Tensor | None = None) -> Tensor:
        """A dense tensor whose elements will reach `tensor`, and that does not overlap `apart_from`."""
        tensor = self.plain(tensor)
        if (
            self._claim(tensor)
            and is_dense(tensor)
            and (apart_from is None or not overlap(tensor, apart_from))
        ):
            return tensor
        return self._stand_in(tensor)

    def update(self, tensor: Tensor, is_input: bool = True) -> Tensor:
        """Both `read` and `write`. Unless it `is_input`, some elements may hold anything."""
        dense = tensor = self.plain(tensor)
        if self.in_flight:
            self.awaited += self.in_flight.writers(tensor)
        if not (self._claim(tensor) and is_dense(tensor)):
            self._fill(dense := self._stand_in(tensor), tensor)
        if self.checks_nan and is_input:
            self._check_for_nan(dense)
        return dense

    def _claim(self, tensor: Tensor) -> bool:
        """Notes an output, and says whether the calls may write to it themselves."""
        self.writes.append(tensor)
        if not self.in_flight:
            return True
        users = [call for call in self.in_flight.users(tensor) if call not in self.awaited]
        users = [call for call in users if not call.precedes(self)]
        self.overwritten += users
        return not users

    def _fill(self, dense: Tensor, tensor: Tensor) -> None:
        if self.awaited:
            self.reads.append(tensor)
            self.tensors += (dense, tensor)
        self.prepare(lambda: dense.copy_(tensor))

    def _check_for_nan(self, dense: Tensor) -> None:
        def check() -> None:
            if dense.is_cuda:
                # As with NCCL, the host does not wait, and the GPU stops before the call.
                torch._assert_async(~dense.isnan().any())
            elif dense.isnan().any():
                raise InvalidError(
                    f"NaN found in an input of {describe(dense)} on rank {self.rank} of the group"
                )

        if dense.dtype in DTYPES and (dense.is_floating_point() or dense.is_complex()):
            self.prepare(check)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        dense = self.empty(tensor.numel(), tensor.dtype).view(tensor.shape)
        self._deliver(dense, tensor)
        return dense

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(count, dtype=dtype, device=self.device)

    def deliver(self, dense: Tensor, tensor: Tensor) -> None:
        """Copies `dense` to `tensor` after the calls, and after the steps that are added later."""
        self._claim(target := self.plain(tensor))
        self._deliver(dense, target)

    def _deliver(self, dense: Tensor, target: Tensor) -> None:
        if any(
            stride == 0 and length > 1 for length, stride in zip(target.shape, target.stride(), strict=True)
        ):
            if not target.numel():
                return
            raise InvalidError("an expanded tensor cannot take a result, since its elements share memory")
        self.is_direct = False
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
        self.is_direct = False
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

    def run_preparations(self) -> None:
        with torch.inference_mode():
            for step in self.preparations:
                step()
        self.preparations.clear()

    def finish(self) -> None:
        """Delivers the results, once the calls have ended or are queued on the current stream."""
        # Only this mode may write to all tensors, whichever mode and thread made them.
        with torch.inference_mode():
            while self.steps:
                self.steps.pop()()
