"""Collective operators with PaddlePaddle's names and meanings."""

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
from ._native import __version__

__all__ = [
    "DeadlockError",
    "DeviceError",
    "Error",
    "InvalidError",
    "IoError",
    "MismatchError",
    "OutOfMemoryError",
    "PeerLostError",
    "TimeoutError",
    "UnavailableError",
    "__version__",
]
