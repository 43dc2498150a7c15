"""Short notes between the hosts of a group's ranks, in ways that do not wait for a GPU."""

import json
import secrets
from array import array
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

# All ranks send this much, whatever they have to say, so that the exchange itself cannot mismatch.
NOTE_BYTES = 512
_CPU = torch.device("cpu")


def all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Every rank's tensor, along a new first axis."""
    gathered = tensor.new_empty((group.size(), *tensor.shape))
    if tensor.numel():
        # Newer versions of torch deprecate the older name.
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        gather(gathered.view(-1), tensor.reshape(-1), group)
    return gathered


def _through_tensors(note: object, group: dist.ProcessGroup, device: torch.device) -> list[Any]:
    words = array("q", json.dumps(note).encode().ljust(NOTE_BYTES))
    notes = all_gather(torch.tensor(words, device=device), group).tolist()
    return [json.loads(array("q", words).tobytes()) for words in notes]


class StoreExchange:
    """Rounds of notes in a store. Each rank makes the same few requests, however many there are."""

    def __init__(self, store: Store, name: str, rank: int, size: int) -> None:
        self._store: Any = PrefixStore(f"ringops/notes/{name}", store)
        self._rank, self._size, self._round = rank, size, 0

    def __call__(self, note: object) -> list[Any]:
        store, now = self._store, self._round
        self._round += 1
        store.append(f"{now}/notes", json.dumps([self._rank, note]) + "\n")
        if store.add(f"{now}/count", 1) == self._size:
            store.set(f"{now}/all", store.get(f"{now}/notes").decode())
            # Every rank has read the round before, since it has written to this one.
            for key in ("notes", "count", "all"):
                store.delete_key(f"{now - 1}/{key}")
        notes = dict(map(json.loads, store.get(f"{now}/all").splitlines()))
        return [notes[rank] for rank in range(self._size)]


_exchanges: WeakKeyDictionary[dist.ProcessGroup, StoreExchange] = WeakKeyDictionary()


def exchange(note: object, group: dist.ProcessGroup, device: torch.device) -> list[Any]:
    """Every rank's note, which is a little JSON. `device` is one that the group serves."""
    if group in _exchanges:
        return _exchanges[group](note)
    if _CPU in group._device_types:
        return _through_tensors(note, group, _CPU)
    store: Any = dist.distributed_c10d._get_process_group_store(group)
    # The other stores poll, which takes longer than waiting for the GPU.
    if not isinstance(getattr(store, "_underlying_non_prefix_store", store), TCPStore):
        return _through_tensors(note, group, device)
    # A restarted job may find its earlier keys in the store, so the first round agrees on a fresh name.
    notes = _through_tensors([secrets.token_hex(8), note], group, device)
    _exchanges[group] = StoreExchange(store, notes[0][0], group.rank(), group.size())
    return [note for _, note in notes]
