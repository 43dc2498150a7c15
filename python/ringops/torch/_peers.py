"""The exchanges between the ranks that share the classes, on a process group of any backend."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error, InvalidError, MismatchError, PeerLostError
from . import _kernels, _notes


class Peers:
    """The ranks of `group`, or else of the default group. Without either, or unless `sharded`, this one alone."""

    # None if this rank is alone.
    group: dist.ProcessGroup | None

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device, sharded: bool = True) -> None:
        self.device, self.group, self.rank, self.size = device, None, 0, 1
        if not sharded or (group is None and not dist.is_initialized()):
            return
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidError(f"rank {dist.get_rank()} is not a member of the group that it passed")
        if self.size > 1:
            self.group = dist.group.WORLD if group is None else group

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        return tensor[None] if self.group is None else _notes.all_gather(tensor, self.group)

    def class_counts(self, classes: int) -> Tensor | None:
        """Every rank's `classes`, for the kernels. A lone rank needs none."""
        if self.group is None:
            return None
        return self.gather(torch.full((), classes, dtype=torch.int64, device=self.device))

    def add_up(self, tensor: Tensor) -> None:
        if self.group is not None and tensor.numel():
            dist.all_reduce(tensor, group=self.group)

    def join(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        """Every rank's rows, in rank order; `lengths` says how many each has."""
        if self.size == 1:
            return tensor
        if min(lengths) == max(lengths):
            return self.gather(tensor).flatten(0, 1)
        padded = tensor.new_empty((max(lengths), *tensor.shape[1:]))
        padded[: len(tensor)] = tensor
        return torch.cat([part[:length] for part, length in zip(self.gather(padded), lengths, strict=True)])

    def sum_and_split(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        """This rank's rows of the sum of all ranks' tensors, which it overwrites: the gradient of `join`."""
        self.add_up(tensor)
        return self.own_rows(tensor, lengths)

    def own_rows(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        return tensor.narrow(0, sum(lengths[: self.rank]), lengths[self.rank])

    def agree(self, call: str, shared: Mapping[str, object], own: object = None) -> list[Any]:
        """Checks that all ranks have the same `shared` values, and returns every rank's `own`.

        It does not wait for the GPU. If any rank's GPU has found a fault by now, all ranks raise it here.
        """
        if self.group is None:
            self.raise_earlier_fault()
            return [own]
        has_fault = _kernels.fault_check(self.device)()
        notes = _notes.exchange([call, list(shared.values()), own, has_fault], self.group, self.device)
        if any(faults := [note[3] for note in notes]):
            self._raise_fault(faults.index(True))
        for rank, (their_call, values, *_) in enumerate(notes):
            if their_call != notes[0][0]:
                raise MismatchError(f"rank 0 of the group calls {notes[0][0]}, and rank {rank} {their_call}")
            for name, first, value in zip(shared, notes[0][1], values, strict=False):
                if value != first and their_call == call:
                    raise MismatchError(
                        f"{call}: {name} is {first} on rank 0 of the group and {value} on rank {rank}"
                    )
        return [note[2] for note in notes]

    def raise_earlier_fault(self) -> None:
        """All that `agree` does on a lone rank."""
        if _kernels.fault_check(self.device)():
            self._raise_fault(self.rank)

    def _raise_fault(self, finder: int) -> None:
        try:
            _kernels.raise_fault(self.device)
        except Error as error:
            raise type(error)(f"in an earlier call on the GPU, whose loss was NaN: {error}") from None
        raise PeerLostError(f"an earlier call on the GPU failed on rank {finder} of the group; see its error")

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """Waits for all ranks to finish the block, and raises on all if it did on any."""
        try:
            yield
        except Exception:
            self.agree(call, {}, False)
            raise
        outcomes = self.agree(call, {}, True)
        if not all(outcomes):
            raise PeerLostError(f"{call} failed on rank {outcomes.index(False)} of the group; see its error")
