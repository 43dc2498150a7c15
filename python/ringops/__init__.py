"""Collective operators with PaddlePaddle's names and meanings, on the tensors of any DLPack library.

Under any launcher, this sums an array over all ranks:

    gradients = numpy.ones(1024, "float32")
    ringops.world().all_reduce(gradients)

`ringops.torch` has a backend for torch.distributed, and PartialFC.
"""

from ._errors import (
    DeadlockError,
    DeviceError,
    Error,
    InvalidError,
    IoError,
    MismatchError,
    OutOfMemoryError,
    PeerLostError,
    TimeoutError,
    UnavailableError,
)
from ._job import (
    create_ring,
    destroy_ring,
    get_device,
    get_flags,
    get_rank,
    get_ring,
    get_world_size,
    init,
    set_flags,
    shutdown,
    world,
)
from ._native import Program, Ring, Tensor, __version__
from ._paddle import CommContextManager, ParallelContext, ParallelStrategy, TCPStore
from ._paddle_job import save_paddle_job
from ._programs import Executor, Op, Report, TensorLike, check

__all__ = [
    "CommContextManager",
    "DeadlockError",
    "DeviceError",
    "Error",
    "Executor",
    "InvalidError",
    "IoError",
    "MismatchError",
    "Op",
    "OutOfMemoryError",
    "ParallelContext",
    "ParallelStrategy",
    "PeerLostError",
    "Program",
    "Report",
    "Ring",
    "TCPStore",
    "Tensor",
    "TensorLike",
    "TimeoutError",
    "UnavailableError",
    "__version__",
    "check",
    "create_ring",
    "destroy_ring",
    "get_device",
    "get_flags",
    "get_rank",
    "get_ring",
    "get_world_size",
    "init",
    "save_paddle_job",
    "set_flags",
    "shutdown",
    "world",
]
