"""The exchanges between the ranks that share the classes, on a process group of any backend."""

import json
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import InvalidError, MismatchError, PeerLostError

# All ranks send this much, whatever they have to say, so that the exchange itself cannot mismatch.
NOTE_BYTES = 512


class Peers:
    """The ranks of `group`, or else of the default group, or else this process alone."""

    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self.group, self.device = group, device
        is_alone = group is None and not dist.is_initialized()
        self.rank, self.size = (0, 1) if is_alone else (dist.get_rank(group), dist.get_world_size(group))
        if self.rank < 0:
            raise InvalidError(f"rank {dist.get_rank()} is not a member of the group that it passed")

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first axis."""
        if self.size == 1:
            return tensor[None]
        gathered = tensor.new_empty((self.size, *tensor.shape))
        if tensor.numel():
            # Newer versions of torch deprecate the older name.
            all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
            all_gather(gathered.view(-1), tensor.reshape(-1), self.group)
        return gathered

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
        if tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return self.own_rows(tensor, lengths)

    def own_rows(self, tensor: Tensor, lengths: Sequence[int]) -> Tensor:
        return tensor.narrow(0, sum(lengths[: self.rank]), lengths[self.rank])

    def _exchange(self, note: object) -> list[Any]:
        """Every rank's note, which is a little JSON. On a GPU it waits for the stream."""
        words = array("q", json.dumps(note).encode().ljust(NOTE_BYTES))
        notes = self.gather(torch.tensor(words, device=self.device)).tolist()
        return [json.loads(array("q", words).tobytes()) for words in notes]

    def agree(self, call: str, shared: Mapping[str, object], own: object = None) -> list[Any]:
        """Checks that all ranks have the same `shared` values, and returns every rank's `own`."""
        if self.size == 1:
            return [own]
        notes = self._exchange([call, list(shared.values()), own])
        for rank, (their_call, values, _) in enumerate(notes):
            if their_call != notes[0][0]:
                raise MismatchError(f"rank 0 of the group calls {notes[0][0]}, and rank {rank} {their_call}")
            for name, first, value in zip(shared, notes[0][1], values, strict=False):
                if value != first and their_call == call:
                    raise MismatchError(
                        f"{call}: {name} is {first} on rank 0 of the group and {value} on rank {rank}"
                    )
        return [note[2] for note in notes]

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
