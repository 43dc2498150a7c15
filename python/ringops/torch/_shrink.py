"""Going on with the ranks that are left. The core agrees on who those are, and this updates torch's groups."""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from .._errors import Error, InvalidError
from ._group import Group

_c10d: Any = dist.distributed_c10d
# torch names new groups by counting them, and a death may have stopped the ranks at different counts.
# So a shrink of the whole job moves all of them on to the next multiple of this.
_GROUPS_PER_SHRINK = 10_000


def shrink(group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """Ends `group`, or else the default group, and returns a group of its ranks that are not lost.

    They all call this, and all get the same ranks, in their old order, also if more are lost meanwhile.
    Global ranks stay as they are. Calls on `group` that have not ended fail.

    Shrinking the default group, or a group that was shrunk from it, ends the job's other groups too.
    """
    if group is None:
        group = _c10d._get_default_group()
    if not isinstance(group, Group):
        raise InvalidError(
            f"only a member can shrink a group, and only one of the ringops backend, not {group}"
        )
    return _shrink(group, [], settle=False, replaces_default=False)


class Request(NamedTuple):
    """What `dist.shrink_group` gets in place of a new backend."""

    excluded: Sequence[int]
    flags: int


@functools.cache
def serve_shrink_group() -> None:
    """Takes over its last step, which would connect to rank 0's store, and serve only one kind of device."""
    finalize = _c10d._finalize_shrunk_group

    def finalize_or_shrink(target: dict[str, Any], excluded: object, backend: object, *rest: object) -> Any:
        if not isinstance(backend, Request):
            return finalize(target, excluded, backend, *rest)
        settle = not backend.flags & _c10d.SHRINK_ABORT
        group = _shrink(target["process_group"], backend.excluded, settle, target["is_default_group"])
        if (options := target["pg_options_override"]) is not None:
            group.set_timeout(options._timeout)
        return group

    _c10d._finalize_shrunk_group = finalize_or_shrink


def _shrink(old: Group, excluded: Sequence[int], settle: bool, replaces_default: bool) -> Group:
    routes, world = old._routes, _c10d._world
    job, is_whole_job = routes.job, old is world.default_pg or old._is_whole_job
    if old._is_torchs and old not in world.pg_map:
        raise InvalidError(f"{routes.name} has been destroyed")
    # A rank that waits for this one in any of them would never come to the agreement.
    ending = [old]
    if is_whole_job:
        ending = [group for group in world.pg_map if isinstance(group, Group) and group._routes.job is job]
    for group in ending:
        with contextlib.suppress(Error):
            group._routes.close(settle)
    for other in [group for group in world.pg_map if replaces_default and group not in ending]:
        _c10d._abort_process_group(other)
    closed = [f"{group._routes.key}/{kind}" for group in ending for kind in ("cpu", "cuda", "mailbox")]
    members = job.runtime.agree_on_survivors(
        routes.name, routes.key, routes.members, excluded, routes.timeout, closed
    )

    routes.is_shrunk = True
    job.shrinks += is_whole_job
    new = _successor(old, members)
    new._is_whole_job = is_whole_job
    if replaces_default or old is not world.default_pg:
        new._owns_job, old._owns_job = old._owns_job, False
    if old._is_torchs:
        _replace(old, new, ending, replaces_default)
    if is_whole_job:
        world.group_count = _GROUPS_PER_SHRINK * job.shrinks
    return new


def _successor(old: Group, members: list[int]) -> Group:
    routes = old._routes
    stem, _, count = old.group_name.partition(":shrunk")
    # A name of its own keeps what has stored the old one, such as a device mesh, from reaching it.
    name = f"{stem}:shrunk{max(int(count or 0) + 1, routes.job.shrinks)}"
    key = hashlib.sha256(routes.key.encode()).hexdigest()[:32]
    new = Group(routes.job, members, name, PrefixStore(name, old._store), routes.timeout, key=key)
    ranks = old.options.global_ranks_in_group
    new.options.global_ranks_in_group = [ranks[routes.members.index(member)] for member in members]
    new._set_group_desc(old.group_desc)
    new.bound_device_id, new._is_torchs = old.bound_device_id, old._is_torchs
    return new


def _replace(old: Group, new: Group, ending: Sequence[Group], replaces_default: bool) -> None:
    """Updates torch's tables. The default group stays in them unless it is replaced, since it defines the ranks."""
    world, name = _c10d._world, new.group_name
    backend, config = world.pg_map[old][0], world.pg_backend_config[old]
    for group in ending:
        if group is not world.default_pg:
            dist.destroy_process_group(group)
    if replaces_default:
        dist.destroy_process_group()
        _c10d._update_default_pg(new)
    world.pg_map[new], world.pg_backend_config[new] = (backend, new._store), config
    world.pg_names[new], world.pg_to_tag[new] = name, f"ptd:{name}"
    world.pg_group_ranks[new] = {rank: index for index, rank in enumerate(new.options.global_ranks_in_group)}
    for tag in "", f"ptd:{name}":
        world.tags_to_pg.setdefault(tag, []).append(new)
    _c10d._register_process_group(name, new)
    if replaces_default:
        new.options.global_ranks_in_group = list(range(new.size()))
