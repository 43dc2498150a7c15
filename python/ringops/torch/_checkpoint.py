"""Checkpoints of a sharded weight and its optimiser state, in the format that docs/partial-fc.md describes.

Every later release must read what this one writes.
"""

import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.serialization import get_crc32_options, set_crc32_options

from .._errors import Error, InvalidError, IoError
from ._peers import Peers

FORMAT = "ringops.PartialFC"
VERSION = 1
INDEX = "partial_fc.json"
# Takes the name of one save, and the first class.
SHARD_FILE = "partial_fc-{}-{}.pt"


class Shard(NamedTuple):
    weight: Tensor
    classes: range
    num_classes: int


@contextmanager
def _named(action: str) -> Iterator[None]:
    """Turns what the file system or a damaged file raises into one of our errors."""
    try:
        yield
    except Error:
        raise
    except OSError as cause:
        raise IoError(f"cannot {action}: {cause}") from cause
    except MemoryError:
        raise
    except Exception as cause:
        raise InvalidError(f"cannot {action}: {cause!r}") from cause


@contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot.
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write_shard(path: Path, contents: dict[str, Any]) -> None:
    users_choice = get_crc32_options()
    set_crc32_options(True)
    try:
        with _durable(path) as file:
            torch.save(contents, file)
    finally:
        set_crc32_options(users_choice)


def _read_shard(path: Path) -> Any:
    with _named(f"read {path}"):
        # Torch writes the checksums, and does not read them.
        with zipfile.ZipFile(path) as archive:
            if (member := archive.testzip()) is not None:
                raise InvalidError(f"{path} is damaged: the checksum of {member} is wrong")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _locate(optimizer: Optimizer, weight: Tensor) -> tuple[int, int]:
    """The weight's parameter group, and its position there."""
    for number, group in enumerate(optimizer.param_groups):
        for position, parameter in enumerate(group["params"]):
            if parameter is weight:
                return number, position
    raise InvalidError("the optimizer does not train this PartialFC's weight")


def _has_rows(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0


def _describe(optimizer: Optimizer, weight: Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    """The optimiser's entry in the index, and its state of this shard."""
    group = optimizer.param_groups[_locate(optimizer, weight)[0]]
    state = dict(optimizer.state.get(weight, {}))
    for name, value in state.items():
        if _has_rows(value) and (value.is_sparse or value.shape != weight.shape):
            raise InvalidError(
                f"the optimizer's {name} is neither one number nor dense with the weight's shape"
            )
    settings = {name: value for name, value in group.items() if name not in ("params", "param_names")}
    return {"type": type(optimizer).__name__, "settings": settings}, state


def save(folder: Path, shard: Shard, optimizer: Optimizer | None, peers: Peers) -> None:
    """The index changes last and at once, so an interrupted save leaves the checkpoint that was there."""
    call, action = "PartialFC.save_checkpoint", f"write a checkpoint to {folder}"
    shared = {"num_classes": shard.num_classes, "the presence of an optimizer": optimizer is not None}
    notes = peers.agree(call, shared, (uuid.uuid4().hex, shard.classes.start, shard.classes.stop))
    name = notes[0][0]
    shards = [
        {"file": SHARD_FILE.format(name, start), "start": start, "stop": stop} for _, start, stop in notes
    ]
    with peers.together(call), _named(action):
        entry, state = (None, {}) if optimizer is None else _describe(optimizer, shard.weight)
        folder.mkdir(parents=True, exist_ok=True)
        _write_shard(folder / shards[peers.rank]["file"], {"weight": shard.weight.detach(), "state": state})
    with peers.together(call), _named(action):
        if peers.rank == 0:
            sizes = {"num_classes": shard.num_classes, "in_features": shard.weight.shape[1]}
            _commit(
                folder, {"format": FORMAT, "version": VERSION, **sizes, "optimizer": entry, "shards": shards}
            )


def _commit(folder: Path, index: dict[str, Any]) -> None:
    files = [folder / entry["file"] for entry in index["shards"]]
    for rank, path in enumerate(files):
        if not path.exists():
            raise IoError(f"rank {rank}'s {path} is not there for rank 0; all ranks must see one folder")
    draft = folder / f"{INDEX}.new"
    with _durable(draft) as file:
        file.write(json.dumps(index, indent=2, default=float).encode())
    draft.replace(folder / INDEX)
    # After a crash, the earlier index must not come back without its files.
    _sync_names(folder)
    for earlier in set(folder.glob(SHARD_FILE.format("?" * 32, "*"))).difference(files):
        earlier.unlink()


def load(folder: Path, shard: Shard, optimizer: Optimizer | None, peers: Peers) -> None:
    """Changes nothing unless every rank can read its classes."""
    with peers.together("PartialFC.load_checkpoint"), _named(f"read the checkpoint in {folder}"):
        index = _read_index(folder, shard)
        parts = list(_read_parts(folder, index, shard))
        restored = (
            None if optimizer is None else _restored(optimizer, index["optimizer"], parts, shard.weight)
        )
    with torch.no_grad():
        for rows, weight, _ in parts:
            shard.weight[rows] = weight
    if optimizer is not None and restored is not None:
        optimizer.load_state_dict(restored)


def _read_index(folder: Path, shard: Shard) -> dict[str, Any]:
    path = folder / INDEX
    index: dict[str, Any] = json.loads(path.read_bytes())
    if (index["format"], index["version"]) != (FORMAT, VERSION):
        raise InvalidError(
            f"{path} is version {index['version']} of {index['format']}, and this release reads version "
            f"{VERSION} of {FORMAT}"
        )
    for name, ours in {"num_classes": shard.num_classes, "in_features": shard.weight.shape[1]}.items():
        if index[name] != ours:
            raise InvalidError(f"{name} is {index[name]} in {path}, and {ours} in this PartialFC")
    starts, stops = ([entry[end] for entry in index["shards"]] for end in ("start", "stop"))
    if [*starts, shard.num_classes] != [0, *stops] or stops != sorted(stops):
        raise InvalidError(f"the shards in {path} do not hold each class once and in order")
    return index


class _Part(NamedTuple):
    """What one file holds of this rank's classes."""

    rows: slice
    weight: Tensor
    state: dict[str, Any]


def _read_parts(folder: Path, index: dict[str, Any], shard: Shard) -> Iterator[_Part]:
    own = shard.classes
    for entry in index["shards"]:
        theirs, path = range(entry["start"], entry["stop"]), folder / Path(entry["file"]).name
        start, stop = max(own.start, theirs.start), min(own.stop, theirs.stop)
        if start >= stop:
            continue
        saved = _read_shard(path)
        shape, wanted = (len(theirs), index["in_features"]), slice(start - theirs.start, stop - theirs.start)
        if any(
            each.shape != shape for each in (saved["weight"], *filter(_has_rows, saved["state"].values()))
        ):
            raise InvalidError(f"{path} holds a tensor whose shape is not {list(shape)}")
        state = {name: value[wanted] if _has_rows(value) else value for name, value in saved["state"].items()}
        yield _Part(slice(start - own.start, stop - own.start), saved["weight"][wanted], state)


def _restored(
    optimizer: Optimizer, entry: dict[str, Any] | None, parts: list[_Part], weight: Tensor
) -> dict[str, Any]:
    """The optimiser's state dict, with the checkpoint's state and settings for the weight."""
    if entry is None or entry["type"] != type(optimizer).__name__:
        saved = "no optimizer" if entry is None else entry["type"]
        raise InvalidError(f"the checkpoint has the state of {saved}, not of {type(optimizer).__name__}")
    state: dict[str, Any] = {}
    for part in parts:
        for name, value in part.state.items():
            if not _has_rows(value):
                # Nothing may stay mapped to the file.
                state[name] = value.clone() if isinstance(value, Tensor) else value
                continue
            if name not in state:
                # A rank whose first steps a GradScaler has skipped has no state yet.
                state[name] = value.new_zeros(weight.shape)
            state[name][part.rows] = value
    (number, position), restored = _locate(optimizer, weight), optimizer.state_dict()
    group = restored["param_groups"][number]
    group |= {
        name: tuple(value) if isinstance(value, list) else value for name, value in entry["settings"].items()
    }
    restored["state"][group["params"][position]] = state
    return restored
