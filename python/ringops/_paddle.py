"""The communication layer, under the names that PaddlePaddle gives it."""

import os
import time
import weakref
from dataclasses import dataclass, field
from typing import ClassVar

from . import _job, _native
from ._errors import InvalidError, TimeoutError
from ._native import Job, Ring

_PASSED_ON = ("RINGOPS_JOB", "RINGOPS_TOKEN", "RINGOPS_HOST")
# Between looks at a store, other threads and signal handlers get their turn.
_LOOK_SECONDS = 0.02


def _own_rank(is_master: bool, world_size: int) -> int:
    if is_master or world_size == 2:
        return 0 if is_master else 1
    rank, size = _native.launched_as()
    if size != world_size:
        raise InvalidError(f"no launcher has put this process in a job of size {world_size}; pass `rank`")
    return rank


class TCPStore:
    """A table of bytes that all ranks of a job share. Making it returns once all of them have.

    The port is open only until then. Each host keeps a copy, so the table outlives any one rank.

    Args:
        hostname, port: Where rank 0 listens.
        is_master: Whether this is rank 0.
        world_size: The number of ranks.
        timeout: How many seconds a wait may last.
        rank: This rank's number. It is needed only with three or more ranks and no launcher.
    """

    def __init__(
        self,
        hostname: str,
        port: int,
        is_master: bool,
        world_size: int,
        timeout: float = 900,
        *,
        rank: int | None = None,
    ) -> None:
        rank = _own_rank(is_master, world_size) if rank is None else rank
        if (rank == 0) != bool(is_master):
            raise InvalidError(f"rank {rank} has is_master={is_master}, but the master is rank 0")
        master = f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"
        self._variables = {name: os.environ.get(name, "") for name in _PASSED_ON}
        self._variables |= {"RANK": str(rank), "WORLD_SIZE": str(world_size), "RINGOPS_MASTER": master}
        self._timeout = timeout
        self._keeper = Job("cpu", None, timeout, self._variables)
        # Otherwise, a rank that ends with the store still referenced would count as dead.
        weakref.finalize(self, self._keeper.close)

    def set(self, key: str, value: bytes | str) -> None:
        """Sets a key, replacing any value that it had. Text is stored as UTF-8."""
        self._keeper.store_set(f"user/{key}", value.encode() if isinstance(value, str) else value)

    def get(self, key: str) -> bytes:
        """Waits until a key is set, and returns its value.

        The wait ends in a `PeerLostError` if any rank dies, or all others leave.
        """
        deadline, what = time.monotonic() + self._timeout, f"for the key {key!r}"
        while (value := self._keeper.store_get(f"user/{key}", what, _LOOK_SECONDS)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {self._timeout}s: no rank has set the key {key!r}")
        return value

    def wait(self, key: str) -> None:
        """Waits until a key is set."""
        self.get(key)


class CommContextManager:
    """The rings of the unified path, by key. A ring's key is its id in decimal.

    If this process has joined no job, the first context joins that of its store's ranks, so all of
    them must make one. It joins on that context's kind of device, so make a GPU context before any other,
    or call `ringops.init("cuda")`. On a GPU, call `set_device_id` and then `create_nccl_comm_context`.
    """

    _device: ClassVar[str] = "cuda"

    @staticmethod
    def set_device_id(device_id: int) -> None:
        """Chooses the GPU of the contexts that are made from now on."""
        if _job.current is not None:
            _job.current.set_device_id(device_id)
        CommContextManager._device = f"cuda:{device_id}"

    @staticmethod
    def create_nccl_comm_context(store: TCPStore, key: str, rank: int, size: int) -> None:
        """Joins a ring on the GPU as member `rank` of `size`, unless the key is taken.

        Ranks that share one GPU use the peer engine, and others NCCL.
        """
        if _job.current is not None:
            _expect_device(_job.current, "cuda")
        _create_context(CommContextManager._device, store, key, rank, size)

    @staticmethod
    def create_gloo_comm_context(store: TCPStore, key: str, rank: int, size: int) -> None:
        """Joins a ring for tensors on the CPU as member `rank` of `size`, unless the key is taken.

        It uses shared memory within a host and Gloo between hosts. On a rank that is on a GPU, it
        uses that, by way of copies.
        """
        _create_context("cpu", store, key, rank, size)

    @staticmethod
    def has(key: str) -> bool:
        """Whether a context has this key."""
        return _job.current is not None and _job.current.has_context(key)

    @staticmethod
    def get(key: str) -> Ring:
        """The ring of the context with this key, whatever the flag says."""
        if _job.current is None:
            raise InvalidError(f"the context manager has no context `{key}`")
        return _job.current.context(key)

    @staticmethod
    def release(key: str) -> bool:
        """Removes a context, and says whether there was one."""
        return _job.current is not None and _job.current.release_context(key)


def _expect_device(job: Job, wanted: str) -> None:
    device = job.identity()[2]
    if wanted not in (device, device.partition(":")[0]):
        raise InvalidError(
            f"this process has joined its job on {device}, not {wanted}; call ringops.init({wanted!r}) first"
        )


def _create_context(device: str, store: TCPStore, key: str, rank: int, size: int) -> None:
    if not isinstance(store, TCPStore):
        raise TypeError(f"the store must be a ringops.TCPStore, not {type(store)}")
    job = _job.current or _job.start(device, None, store._timeout, store._variables)
    # A store can outlive a job, whose rings' ids mean nothing to the next.
    job.create_context(store._keeper, f"job {_job.joined}", key, rank, size)


@dataclass
class ParallelStrategy:
    """Who takes part in a `ParallelContext`.

    Attributes:
        nranks: The number of ranks.
        local_rank: This rank's position among them.
        trainer_endpoints: A label for each, or none. They tell disjoint contexts apart.
        current_endpoint: This rank's label. Nothing listens on any of them.
        nrings: How many rings `ParallelContext.init` makes.
    """

    nranks: int = 1
    local_rank: int = 0
    trainer_endpoints: list[str] = field(default_factory=list)
    current_endpoint: str = ""
    nrings: int = 1


class ParallelContext:
    """Makes rings over one set of ranks, in the store that the flag selects.

    `place` is a device as for `ringops.init`. If this process has joined no job, making a ring joins
    the launcher's on that device.
    """

    def __init__(self, strategy: ParallelStrategy, place: str = "cpu") -> None:
        self._strategy, self._place = strategy, str(place)

    def init(self) -> None:
        """Makes rings 0 to `nrings - 1`. All of the strategy's ranks call this."""
        self._joined().init_parallel(self._strategy, None)

    def init_with_ring_id(self, ring_id: int) -> None:
        """Makes one ring. All of the strategy's ranks call this."""
        self._joined().init_parallel(self._strategy, ring_id)

    def _joined(self) -> Job:
        job = _job.current or _job.start(self._place, None, _job.DEFAULT_TIMEOUT)
        _expect_device(job, self._place)
        return job
