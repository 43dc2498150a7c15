"""ringops for PyTorch. Importing it makes `torch.distributed.init_process_group("ringops")` work."""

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
