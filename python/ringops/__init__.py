"""Collective operators with PaddlePaddle's names and meanings, on the tensors of any DLPack library.

Under any launcher, this sums an array over all ranks:

    gradients = numpy.ones(1024, "float32")
    ringops.world().all_reduce(gradients)

`ringops.torch` has a backend for torch.distributed, and PartialFC.

These tensors work:

- Contiguous row-major tensors, including a range of rows, a scalar or an empty one. Read-only ones work
  only as inputs.
- An output that is the input, where the call can work in place, and an input of `all_gather` that is the
  rank's own block of the output.
- CPU tensors for a rank on a GPU, in rings and executors, through copies.
- In a `Ring`'s calls, numpy arrays in Fortran order, through a row-major copy, so ranks may differ in
  their order.
- In a `Ring`'s calls that only move data, numpy's records, strings and dates. Ranks compare their shapes
  and item sizes, but not their fields.

These get an `InvalidError` before anything is sent:

- Tensors that are sliced with gaps, otherwise transposed, reversed, expanded or misaligned, or overlap an
  output in any other way.
- Any other dtype that ringops lacks.
- Sparse or `meta` tensors, lazily negated or conjugated views, wrappers such as a `DTensor`, and tensors on
  another GPU than the rank's.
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
