"""Checkpoints of a sharded weight and its optimiser state, in the format that `PartialFC.save_checkpoint` gives.

Every later release must read what this one writes.

A save has a name of its own. It first makes an empty draft of its index and locks it, then writes its
shards, and last renames the draft. So a save whose draft is gone is either in the index or never will be,
and whoever removes a draft may then remove the shards. No save waits for another.
"""

import fcntl
import hashlib
import json
import os
import re
import stat
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.serialization import get_crc32_options, set_crc32_options

from .._errors import Error, InvalidError, IoError
from ._heads import check_shape
from ._peers import Peers

FORMAT = "ringops.PartialFC"
VERSION = 1
INDEX = "partial_fc.json"
# Both take the name of one save, and the second also the first class.
DRAFT = "partial_fc-{}.json.new"
SHARD_FILE = "partial_fc-{}-{}.pt"
_NAME_IN_FILE = re.compile(r"partial_fc-([0-9a-f]{32})(?:-\d+\.pt|\.json\.new)")


class Shard(NamedTuple):
    weight: Tensor
    classes: range
    num_classes: int
    in_features: int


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


def _create(path: Path, replaced: Path | None) -> IO[bytes]:
    """A new file with the mode and the group of the one that it will replace, before it has any contents."""
    try:
        model = None if replaced is None else replaced.stat()
    except FileNotFoundError:
        model = None
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if model is None else 0o600)
    if model is not None:
        mode = stat.S_IMODE(model.st_mode)
        try:
            os.fchown(descriptor, -1, model.st_gid)
        except OSError:
            mode &= ~stat.S_IRWXG
        # Some file systems have no modes.
        with suppress(OSError):
            os.fchmod(descriptor, mode)
    return os.fdopen(descriptor, "wb")


def _sync(file: IO[bytes]) -> None:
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
    folder = path.parent
    replaced = next((folder / name for name in sorted(_indexed_files(folder) or ())), None)
    if replaced is None or not replaced.exists():
        replaced = folder / INDEX
    users_choice = get_crc32_options()
    set_crc32_options(True)
    try:
        with _create(path, replaced) as file:
            torch.save(contents, file)
            _sync(file)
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


def _check(shard: Shard) -> None:
    check_shape(shard.weight, shard.classes, shard.in_features)
    if shard.weight.is_meta:
        raise InvalidError("weight is on the meta device; give the head memory first, with to_empty()")


def save(folder: Path, shard: Shard, optimizer: Optimizer | None, peers: Peers) -> None:
    """The index changes last and at once, so an interrupted save leaves the checkpoint that was there."""
    call, action = "PartialFC.save_checkpoint", f"write a checkpoint to {folder}"
    shared = {"num_classes": shard.num_classes, "the presence of an optimizer": optimizer is not None}
    notes = peers.agree(call, shared, (uuid.uuid4().hex, shard.classes.start, shard.classes.stop))
    name = notes[0][0]
    shards = [
        {"file": SHARD_FILE.format(name, start), "start": start, "stop": stop} for _, start, stop in notes
    ]
    try:
        with ExitStack() as stack:
            with peers.together(call), _named(action):
                _check(shard)
                entry, state = (None, {}) if optimizer is None else _describe(optimizer, shard.weight)
                folder.mkdir(parents=True, exist_ok=True)
                draft = stack.enter_context(_draft(folder, name)) if peers.rank == 0 else None
            with peers.together(call), _named(action):
                contents = {"weight": shard.weight.detach(), "state": state}
                _write_shard(folder / shards[peers.rank]["file"], contents)
            with peers.together(call), _named(action):
                if draft is not None:
                    sizes = {"num_classes": shard.num_classes, "in_features": shard.in_features}
                    index = {
                        "format": FORMAT,
                        "version": VERSION,
                        **sizes,
                        "optimizer": entry,
                        "shards": shards,
                    }
                    _commit(folder, name, draft, index)
    except BaseException:
        _remove_unless_indexed(folder, name)
        raise


def _saves(folder: Path) -> set[str]:
    """The names of all saves that have a file here."""
    return {match[1] for file in os.listdir(folder) if (match := _NAME_IN_FILE.fullmatch(file))}


def _is_running(folder: Path, name: str) -> bool:
    """Where locks do not work, the answer is no. The other save then fails, and nothing is lost."""
    try:
        with (folder / DRAFT.format(name)).open("rb") as draft:
            fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _indexed_files(folder: Path) -> set[str] | None:
    """None if there is an index that cannot be trusted."""
    try:
        return {Path(entry["file"]).name for entry in _parsed_index(folder / INDEX)["shards"]}
    except FileNotFoundError:
        return set()
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _remove_unless_indexed(folder: Path, name: str) -> None:
    """Makes sure that a save never enters the index, and removes its files unless it already has."""
    with suppress(OSError):
        try:
            (folder / DRAFT.format(name)).unlink()
            indexed: set[str] | None = set()
        except FileNotFoundError:
            indexed = _indexed_files(folder)
        for path in folder.glob(SHARD_FILE.format(name, "*")):
            if indexed is not None and path.name not in indexed:
                path.unlink(missing_ok=True)


def _draft(folder: Path, name: str) -> IO[bytes]:
    """It first clears away saves that were killed, whose shards may have filled the disk."""
    for other in _saves(folder):
        if (folder / DRAFT.format(other)).exists() and not _is_running(folder, other):
            _remove_unless_indexed(folder, other)
    draft = _create(folder / DRAFT.format(name), folder / INDEX)
    with suppress(OSError):
        fcntl.flock(draft, fcntl.LOCK_EX)
    return draft


def _checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _commit(folder: Path, name: str, draft: IO[bytes], index: dict[str, Any]) -> None:
    path = folder / DRAFT.format(name)
    for rank, entry in enumerate(index["shards"]):
        if not (file := folder / entry["file"]).exists() and path.exists():
            raise IoError(f"rank {rank}'s {file} is not there for rank 0; all ranks must see one folder")
    index = json.loads(json.dumps(index, default=float))
    # A buffer of its own, or closing the draft would try a failed write again.
    with open(draft.fileno(), "wb", closefd=False) as file_of_index:
        file_of_index.write(json.dumps(index | {"checksum": _checksum(index)}, indent=2).encode())
        _sync(file_of_index)
    try:
        path.replace(folder / INDEX)
    except FileNotFoundError:
        raise IoError(f"another save to {folder} has taken the place of this one") from None
    # After a crash, the earlier index must not come back without its files.
    _sync_names(folder)
    for other in _saves(folder) - {name}:
        if not _is_running(folder, other):
            _remove_unless_indexed(folder, other)


def load(folder: Path, shard: Shard, optimizer: Optimizer | None, peers: Peers) -> None:
    """Changes nothing unless every rank can read its classes."""
    with peers.together("PartialFC.load_checkpoint"), _named(f"read the checkpoint in {folder}"):
        _check(shard)
        if not isinstance(shard.weight, torch.nn.Parameter):
            raise InvalidError(
                "weight is computed from other tensors, so what is loaded into it would be lost"
            )
        index = _read_index(folder, shard)
        parts = list(_read_parts(folder, index, shard))
        restored = (
            None if optimizer is None else _restored(optimizer, index["optimizer"], parts, shard.weight)
        )
    peers.agree("PartialFC.load_checkpoint", {"the checksum of the index": _checksum(index)})
    with torch.no_grad():
        for rows, weight, _ in parts:
            shard.weight[rows] = weight
    if optimizer is not None and restored is not None:
        optimizer.load_state_dict(restored)


def _parsed_index(path: Path) -> dict[str, Any]:
    index: dict[str, Any] = json.loads(path.read_bytes())
    if (index["format"], index["version"]) != (FORMAT, VERSION):
        raise InvalidError(
            f"{path} is version {index['version']} of {index['format']}, and this release reads version "
            f"{VERSION} of {FORMAT}"
        )
    # The first release wrote none.
    if "checksum" in index and index.pop("checksum") != _checksum(index):
        raise InvalidError(
            f"{path} is damaged: its checksum is wrong. If you have edited it, remove that key."
        )
    return index


def _read_index(folder: Path, shard: Shard) -> dict[str, Any]:
    path = folder / INDEX
    index = _parsed_index(path)
    for name, ours in {"num_classes": shard.num_classes, "in_features": shard.in_features}.items():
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
