"""ringops for PyTorch. Importing it makes `torch.distributed.init_process_group("ringops")` work.

The manual's page on the backend has what most programs need. These are its finer points.

Order of calls that share memory:

- Issuing such a call does not wait. It starts once the calls that write its inputs have ended, and their
  deadlines start with it. If one of them fails, so does the call, and its group.
- A call that only overwrites what an earlier one uses goes ahead into a buffer of its own, and ends after
  that one. So `isend(x)` followed by `irecv(x)` shifts `x` round a ring. The reverse order is a deadlock,
  on the CPU also in a batch.
- Views that interleave, such as a matrix's columns, share no memory.

Shapes:

- `all_gather` of equally large blocks compares each input with its own place in the list, and with the other
  inputs unless the list's shapes differ.
- A tensor's axes from the ninth on count as one.

Waits:

- As on Gloo, a timeout of 0 expires at once, but means none in `work.wait`.
- The `timeout` in a call's own options, such as `AllreduceOptions`, counts only for a barrier. Give it to
  `work.wait`.
- An `all_reduce` of a sparse tensor waits for the other ranks, even with `async_op`.
- An `atexit` handler can make calls only if it was registered after this module was imported.

Sends and receives:

- A cycle through a rank with a pending receive from any rank is left to the deadline.
- A send to oneself is buffered, and a receive from any rank does not take it. Until a receive from oneself
  has its send, a wait for it raises, and so does a call on its tensor.
- A message with a tag other than 0 is buffered if its receiver is waiting for another tag, or for any rank.
  Its send then ends before it is received, and only the receiver learns of a mismatch.

Futures:

- On the CPU, `then` waits for the call in a backward pass, so that a hook such as PowerSGD makes its calls
  in one order on all ranks. Only torch's `default_hooks` overlap with the pass. Elsewhere a callback may
  run on another thread, so give its calls a group of their own.
- A future that `then` returns is torch's own. A wait for it ignores Ctrl-C, and raises a plain `RuntimeError`.

CUDA:

- Groups and pairs of ranks take their streams from torch's pool of 32. Beyond that they share streams, and
  calls that would overlap wait for each other.
- The first call on a group, or between two ranks, blocks the host until the others come, even with
  `async_op`. Two ranks make their first `send` and `recv` before a graph's capture.
- As with NCCL, tags are ignored, and all of a group's ranks take part in its first `batch_isend_irecv`.
- Once a group has a call in a graph, any member's death fails it, whether or not a replay is running.
  A graph may outlive its group, so destroying such a group does not free its NCCL communicator.

torch's tools:

- The profiler, `make_fx`, fake and meta tensors, dispatch modes such as `CommDebugMode`, tensor subclasses,
  and, in a torch that has them, `register_pre_hook` and `register_post_hook` always see the calls.
- The flight recorder does if `TORCH_FR_BUFFER_SIZE` is set when the group is made. Read it with
  `_dump_fr_trace(backend="ringops")`. It needs a torch that records other backends than its own, as 2.16 does.
- If `TORCH_NCCL_NAN_CHECK` or `TORCH_DIST_NAN_CHECK` is 1, a NaN in an input is an `InvalidError` on the CPU,
  and a device-side assertion on CUDA. `TORCH_DISTRIBUTED_DEBUG=DETAIL` adds no checks.
- Before 2.14, torch takes no backend written in Python, so ringops registers kernels for c10d's operators.
  Other backends' calls in the process pass through them too: the single-tensor all-gather and
  reduce-scatter always, and the rest once one of these tools has seen a call of ours.
"""

# The backend: `_dispatch` and `_calls` turn a call into dense buffers and copies, and `_order` places it after
# the calls that share its memory. The losses: `_logit_loss` and `_linear_loss`, over `_peers`. PartialFC:
# `_heads` lets `_wrappers`, `_optimizers` and `_gradient` find the shards in torch's tools.

from ._aliases import get_backend, serve_as
from ._aliases import serve_as_the_environment_says as _serve_as_the_environment_says
from ._group import create_group
from ._group import register as _register
from ._partial_fc import PartialFC
from ._sharded import (
    class_center_sample,
    linear_cross_entropy,
    margin_cross_entropy,
    vocab_parallel_cross_entropy,
)
from ._shrink import shrink
from ._sparse_sgd import SparseSGD

__all__ = [
    "PartialFC",
    "SparseSGD",
    "class_center_sample",
    "create_group",
    "get_backend",
    "linear_cross_entropy",
    "margin_cross_entropy",
    "serve_as",
    "shrink",
    "vocab_parallel_cross_entropy",
]

_register()
_serve_as_the_environment_says()
