"""The exceptions. Each has a message that names the cause, and the ranks if it involves others."""

import builtins


class Error(RuntimeError):
    """The base of all exceptions of this package."""


class InvalidError(Error, ValueError):
    """A bad argument, program, file or flag, or one past a limit. Rings stay usable."""


class UnavailableError(Error):
    """A library, device or operator is needed and absent."""


class IoError(Error, OSError):
    """The operating system refused something."""


class OutOfMemoryError(Error):
    """There is too little host or device memory."""


class DeviceError(Error):
    """A device or one of its libraries reported a failure."""


class MismatchError(Error):
    """Ranks disagree on a call or a setting."""


class DeadlockError(Error):
    """Ranks wait for each other in a cycle."""


class PeerLostError(Error):
    """A rank that is needed died, failed, left or was interrupted."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait reached its deadline."""
