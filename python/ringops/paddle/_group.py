"""A process group. The shim's `ProcessGroup` calls these methods.

Each gets what holds its tensors' memory, and Paddle's `sync_op`. Ranks are positions in the group, and
Paddle numbers the reductions as the native half does.
"""

from collections.abc import Sequence
from datetime import timedelta

from .._errors import InvalidError
from .._native import Runtime
from ._order import Pending, in_flight, wait_for_memory
from ._spans import EMPTY, Span, blocks, copy, describe, dims_of, like, overlap, part, region_of

# The native half numbers the kinds of call in this order.
ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, BROADCAST, ALL_TO_ALL, BARRIER, GATHER, SCATTER = range(9)


class Group:
    def __init__(
        self, runtime: Runtime, name: str, members: Sequence[int], rank: int, timeout: timedelta
    ) -> None:
        # Groups with no member in common may have one name.
        key = f"{name}/{hash(tuple(members)):x}"
        self.ring = runtime.ring(name, key, members, timeout, None, None)
        self.mailbox = runtime.mailbox(name, key, members, timeout)
        self._rank, self._size = rank, len(members)
        self._open_batches = 0
        self._batch: list[Pending] = []

    def all_reduce(self, owner: object, sync: bool, out: Span, x: Span, reduction: int) -> Pending | None:
        held = [owner]
        call = ALL_REDUCE, None if x == out else _apart(x, [out], held), out, reduction, 0
        return self._issue("dist.all_reduce", call, [x], [out], held, sync)

    def reduce(
        self, owner: object, sync: bool, out: Span, x: Span, reduction: int, root: int
    ) -> Pending | None:
        held = [owner]
        self._check_rank("root", root)
        # The other ranks keep their tensors.
        out = out if self._rank == root else like(x, held)
        call = REDUCE, None if x == out else _apart(x, [out], held), out, reduction, root
        return self._issue("dist.reduce", call, [x], [out], held, sync)

    def reduce_scatter(self, owner: object, sync: bool, out: Span, x: Span, reduction: int) -> Pending | None:
        held = [owner]
        blocks(x, out, self._size)
        call = REDUCE_SCATTER, _apart(x, [out], held), out, reduction, 0
        return self._issue("dist.reduce_scatter", call, [x], [out], held, sync)

    def broadcast(self, owner: object, sync: bool, out: Span, x: Span, root: int) -> Pending | None:
        held = [owner]
        self._check_rank("root", root)
        call = BROADCAST, None if x == out else _apart(x, [out], held), out, 0, root
        return self._issue(
            "dist.broadcast", call, [x], [] if x == out and self._rank == root else [out], held, sync
        )

    def all_gather(
        self, owner: object, sync: bool, out: Span, x: Span, offset: int, count: int
    ) -> Pending | None:
        held, x = [owner], part(x, offset, count)
        own = blocks(out, x, self._size)[self._rank]
        call = ALL_GATHER, None if x == own else _apart(x, [out], held), out, 0, 0
        return self._issue("dist.all_gather", call, [x], [out], held, sync)

    def gather(self, owner: object, sync: bool, out: Span, x: Span, root: int) -> Pending | None:
        held = [owner]
        self._check_rank("root", root)
        outs = blocks(out, x, self._size) if self._rank == root else []
        call = [(_apart(x, outs, held), root)], _by_peer(outs), GATHER, root
        return self._issue("dist.gather", call, [x], outs, held, sync)

    def scatter(self, owner: object, sync: bool, out: Span, x: Span, root: int) -> Pending | None:
        held = [owner]
        self._check_rank("root", root)
        xs = blocks(_apart(x, [out], held), out, self._size) if self._rank == root else []
        return self._issue(
            "dist.scatter", (_by_peer(xs), [(out, root)], SCATTER, root), xs, [out], held, sync
        )

    def all_to_all(self, owner: object, sync: bool, outs: list[Span], xs: list[Span]) -> Pending | None:
        if len(outs) != self._size or len(xs) != self._size:
            raise InvalidError(
                f"alltoall on {self._size} ranks has {len(xs)} inputs and {len(outs)} outputs in its lists"
            )
        regions = list(map(region_of, outs))
        if any(overlap(one, other) for index, one in enumerate(regions) for other in regions[:index]):
            raise InvalidError("two outputs of alltoall share memory")
        held = [owner]
        call = _by_peer([_apart(x, outs, held) for x in xs]), _by_peer(outs), ALL_TO_ALL, None
        return self._issue("dist.alltoall", call, xs, outs, held, sync)

    def all_to_all_single(
        self, owner: object, sync: bool, out: Span, x: Span, out_rows: list[int], rows: list[int]
    ) -> Pending | None:
        held = [owner]
        call = _apart(x, [out], held), self._rows(x, rows), out, self._rows(out, out_rows)
        return self._issue("dist.alltoall", call, [x], [out], held, sync)

    def barrier(self, owner: object, sync: bool) -> None:
        self.ring.run("dist.barrier", [(BARRIER, None, EMPTY, 0, 0)])

    def send(self, owner: object, sync: bool, x: Span, peer: int, offset: int, count: int) -> Pending | None:
        self._check_rank("peer", peer)
        x, lane = part(x, offset, count), (self, "to", peer)
        wait_for_memory([x], [], lane)
        return self._transfer(Pending(self.mailbox.send(x, owner, peer, 0, None), lane, [x], []), sync)

    def recv(
        self, owner: object, sync: bool, out: Span, peer: int, offset: int, count: int
    ) -> Pending | None:
        self._check_rank("peer", peer)
        out, lane = part(out, offset, count), (self, "from", peer)
        wait_for_memory([], [out], lane)
        return self._transfer(Pending(self.mailbox.recv(out, owner, peer, 0), lane, [], [out], True), sync)

    def start_batch(self) -> None:
        """Until `end_batch`, no send or receive blocks."""
        self._open_batches += 1

    def end_batch(self) -> None:
        self._open_batches -= 1
        while self._batch and not self._open_batches:
            self._batch.pop(0).wait()

    def synchronize(self) -> None:
        """Waits for its collectives."""
        for call in [call for call in in_flight if call.lane is self]:
            call.wait()

    def _issue(
        self, label: str, call: object, reads: list[Span], writes: list[Span], held: list[object], sync: bool
    ) -> Pending | None:
        if in_flight:
            wait_for_memory(reads, writes, self)
        if sync:
            self.ring.run(label, [call])
            return None
        return Pending(self.ring.start(label, [call], held, None), self, reads, writes)

    def _transfer(self, call: Pending, sync: bool) -> Pending | None:
        if not sync:
            return call
        if self._open_batches:
            self._batch.append(call)
        else:
            call.wait()
        return None

    def _check_rank(self, role: str, rank: int) -> None:
        if not 0 <= rank < self._size:
            raise InvalidError(f"the {role} is {rank}, but the group has {self._size} ranks")

    def _rows(self, span: Span, rows: list[int]) -> list[int]:
        """With none given, all ranks get as many."""
        total = dims_of(span)[:1]
        rows = rows or [sum(total) // self._size] * self._size
        if len(rows) != self._size or min(rows) < 0 or [sum(rows)] != total:
            raise InvalidError(f"the row counts {rows} do not cut {describe(span)} for {self._size} ranks")
        return rows


def _by_peer(spans: list[Span]) -> list[tuple[Span, int]]:
    return [(span, peer) for peer, span in enumerate(spans)]


def _apart(x: Span, outs: list[Span], held: list[object]) -> Span:
    """The input, or a copy of it if it shares memory with an output."""
    if not any(overlap(region_of(x), region_of(out)) for out in outs):
        return x
    wait_for_memory([x], [])
    return copy(x, like(x, held))
