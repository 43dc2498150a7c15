"""A process's rank in a job, which all of its groups share."""

import atexit
import os
import sys
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Protocol

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._errors import Error, InvalidError
from .._native import Runtime

_ENGINE_VARIABLE = "RINGOPS_GPU_ENGINE"
_ENGINES = ("nccl", "nccl-loopback")


class Closable(Protocol):
    def settle(self) -> None:
        """Waits for the calls that peers may depend on."""

    def close(self) -> None:
        """Ends it, and any call that is left."""


def _host_of(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


class Job:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        engine = os.environ.get(_ENGINE_VARIABLE)
        if engine and engine not in _ENGINES:
            raise InvalidError(f"{_ENGINE_VARIABLE} is {engine!r}, not {' or '.join(_ENGINES)}")
        if engine == "nccl-loopback":
            os.environ.update(Runtime.shared_gpu_environment(uuid.uuid4().hex, rank))
        self.runtime = Runtime(store, _host_of(store), rank, size, timeout)
        self.gpu_engine = "nccl" if engine else None
        self.rank = rank
        self.channels: list[Closable] = []
        self.gpus: set[int] = set()
        self._pid = os.getpid()
        self._keys: Counter[str] = Counter()
        self._earlier_exception = getattr(sys, "last_value", None)
        atexit.register(self._exit)

    def key(self, name: str, members: Sequence[int]) -> str:
        """A key that the group's members agree on, even if its name is used again."""
        key = f"{name}/{hash(tuple(members)):x}"
        self._keys[key] += 1
        return f"{key}/{self._keys[key]}"

    def release(self, channels: Iterable[Closable], settle: bool = True) -> None:
        """Closes channels. A failure of their calls is raised, unless the program has seen one."""
        if os.getpid() != self._pid:
            return
        closing = [channel for channel in channels if channel in self.channels]
        is_news = not self.runtime.has_raised
        with ExitStack() as stack:
            for channel in closing:
                self.channels.remove(channel)
                stack.callback(channel.close)
            for channel in closing if settle else ():
                try:
                    channel.settle()
                except Error:
                    if is_news:
                        raise

    def close(self, settle: bool = True) -> None:
        atexit.unregister(self._exit)
        try:
            self.release(self.channels, settle)
        finally:
            if os.getpid() == self._pid:
                self.runtime.close()

    def _exit(self) -> None:
        uncaught = getattr(sys, "last_value", None)
        has_failed = uncaught is not self._earlier_exception and os.getpid() == self._pid
        if has_failed:
            self.runtime.abort(f"rank {self.rank} ended with {type(uncaught).__name__}: {uncaught}")
        self.close(settle=not has_failed)
