"""This process's rank: joining a job, its rings, and the flags."""

import atexit
from collections.abc import Iterable, Mapping, Sequence

from . import _native
from ._errors import InvalidError
from ._native import Job, Ring

DEFAULT_TIMEOUT = 300.0

current: Job | None = None
"""The job that this process is in."""
joined = 0
"""How many jobs it has joined."""


def start(device: str, engine: str | None, timeout: float, variables: dict[str, str] | None = None) -> Job:
    """Joins the job that `variables` describe, or else the environment."""
    global current, joined
    if current is not None:
        raise InvalidError("this process has already joined a job; call ringops.shutdown() first")
    current = Job(device, engine, timeout, variables)
    joined += 1
    return current


def job() -> Job:
    """The current job, which is joined on the CPU if there is none."""
    return current or start("cpu", None, DEFAULT_TIMEOUT)


def init(device: str = "cpu", *, engine: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> None:
    """Joins the job that the launcher describes, or else a job of one. Returns once all ranks have.

    Without this call, the first one that needs a job joins with the defaults.

    Args:
        device: "cpu", "cuda:N", or "cuda" for the GPU that is meant for this rank.
        engine: "shm", "gloo", "nccl" or "peer". The default suits where the ranks are.
        timeout: How many seconds any wait may go without progress.
    """
    start(str(device), engine, timeout)


def shutdown(*, wait: bool = False) -> None:
    """Leaves the job, as the end of the process does. Its rings and executors stop working.

    With `wait`, first waits until every rank has called this, and raises if any has failed.
    """
    global current
    leaving, current = current, None
    if leaving is not None:
        try:
            if wait:
                leaving.finish()
        finally:
            leaving.close()


@atexit.register
def _leave_at_exit() -> None:
    if current is not None:
        current.abandon_other_threads()
    shutdown()


def get_rank() -> int:
    """This rank's number in the job."""
    return job().identity()[0]


def get_world_size() -> int:
    """The number of ranks in the job."""
    return job().identity()[1]


def get_device() -> str:
    """Where this rank's work runs: "cpu" or "cuda:N"."""
    return job().identity()[2]


def world() -> Ring:
    """Ring 0. Unless it exists, it is made of all ranks, so all must call this."""
    return job().world()


def get_ring(ring_id: int) -> Ring:
    """The ring with this id, in the store that FLAGS_dynamic_static_unified_comm selects."""
    return job().ring(ring_id)


def create_ring(ring_id: int, members: Sequence[int]) -> Ring:
    """Makes a ring of these ranks, in this order. They all call this; disjoint rings may share an id."""
    return job().create_ring(ring_id, list(members))


def destroy_ring(ring_id: int) -> None:
    """Removes a ring from this rank, if it has it."""
    job().destroy_ring(ring_id)


def get_flags(flags: str | Iterable[str]) -> dict[str, bool]:
    """The values of one flag or several, by names such as "FLAGS_dynamic_static_unified_comm"."""
    return {name: _native.get_flag(name) for name in ([flags] if isinstance(flags, str) else flags)}


def set_flags(flags: Mapping[str, bool]) -> None:
    """Changes flags for this process: all of them, or none. Rings stay where they were made."""
    get_flags(flags)
    for name, value in flags.items():
        if value not in (True, False):
            raise InvalidError(f"{name} takes True or False, not {value!r}")
    for name, value in flags.items():
        _native.set_flag(name, bool(value), current)
