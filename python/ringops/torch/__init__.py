"""ringops for PyTorch. Importing it makes `torch.distributed.init_process_group("ringops")` work."""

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
