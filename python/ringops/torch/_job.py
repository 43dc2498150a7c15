"""A process's rank in a job, which all of its groups share."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Protocol

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore
from torch.distributed.constants import default_pg_timeout

from .._errors import Error, InvalidError
from .._native import Runtime
from .._notices import print_notice
from ._order import Call, in_flight_of
from ._work import CpuWork

_ENGINE_VARIABLE = "RINGOPS_GPU_ENGINE"
_ENGINES = ("nccl", "nccl-loopback")
_NAN_CHECK_VARIABLES = ("TORCH_NCCL_NAN_CHECK", "TORCH_DIST_NAN_CHECK")
# The values that c10d takes for true.
_TRUE = ("1", "y", "yes", "t", "true")


class Closable(Protocol):
    def settle(self) -> None:
        """Waits for the calls that peers may depend on, and raises a failure that no work on the CPU holds."""

    def close(self) -> None:
        """Ends it, and any call that is left."""


def _host_of(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


_open_jobs: "list[Job]" = []


@atexit.register
def _close_jobs() -> None:
    """Registered on import, so that it runs after the program's own handlers, which may still make calls."""
    with ExitStack() as stack:
        for job in _open_jobs:
            stack.callback(job.close, is_exit=True)


def _is_in_exit_handler() -> bool:
    return threading.current_thread() is threading.main_thread() and not threading.main_thread().is_alive()


class Job:
    def __init__(self, store: Store, rank: int, size: int, timeout: timedelta) -> None:
        engine = os.environ.get(_ENGINE_VARIABLE)
        if engine and engine not in _ENGINES:
            raise InvalidError(f"{_ENGINE_VARIABLE} is {engine!r}, not {' or '.join(_ENGINES)}")
        if engine == "nccl-loopback":
            os.environ.update(Runtime.shared_gpu_environment(uuid.uuid4().hex, rank))
        # As in torch's stores, a timeout of 0 does not limit the meeting.
        self.runtime = Runtime(store, _host_of(store), rank, size, timeout or default_pg_timeout)
        self.in_flight = in_flight_of(os.getpid())
        self.checks_nan = any(os.environ.get(name, "").lower() in _TRUE for name in _NAN_CHECK_VARIABLES)
        self.gpu_engine = "nccl" if engine else None
        self.rank = rank
        self.channels: list[Closable] = []
        self.gpus: set[int] = set()
        self.shrinks = 0
        self._pid = os.getpid()
        self._keys: Counter[str] = Counter()
        self._earlier_exception = getattr(sys, "last_value", None)
        _open_jobs.append(self)
        self._cancel_forked_exit: Callable[[], None] = lambda: None
        if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
            self._cancel_forked_exit = multiprocessing.util.Finalize(
                None, self._exit_forked, exitpriority=0
            ).cancel

    def key(self, name: str, members: Sequence[int]) -> str:
        """A key that the group's members agree on, even if its name is used again."""
        key = f"{name}/{hash(tuple(members)):x}"
        self._keys[key] += 1
        return f"{key}/{self._keys[key]}"

    def release(self, channels: Iterable[Closable], settle: bool = True, is_exit: bool = False) -> None:
        """Closes channels. The first failure of their calls that the program has not seen is raised.

        At exit it sets the status instead, since Python ignores an exit handler's exception.
        """
        if os.getpid() != self._pid:
            return
        if not (is_exit or _is_in_exit_handler()):
            self._release(channels, settle)
            return
        uncaught = getattr(sys, "last_value", None)
        has_failed = uncaught is not self._earlier_exception
        if has_failed and self in _open_jobs:
            self.runtime.abort(f"rank {self.rank} ended with {type(uncaught).__name__}: {uncaught}")
        try:
            self._release(channels, settle and not has_failed)
        except Error as error:
            self._report(error)
            Runtime.fail_at_exit()

    def _release(self, channels: Iterable[Closable], settle: bool) -> None:
        closing = [channel for channel in channels if channel in self.channels]
        calls = self.in_flight.take(lambda call: call.owner in closing)
        with ExitStack() as stack:
            for channel in closing:
                self.channels.remove(channel)
                stack.callback(channel.close)
            if settle:
                _settle(calls, closing)

    def close(self, settle: bool = True, is_exit: bool = False) -> None:
        self._cancel_forked_exit()
        try:
            self.release(self.channels, settle, is_exit)
        finally:
            with suppress(ValueError):
                _open_jobs.remove(self)
            if os.getpid() == self._pid:
                self.runtime.close()

    def _exit_forked(self) -> None:
        """For a process that multiprocessing has forked. It skips `atexit`, and other threads may still call."""
        try:
            if sys.exc_info()[0] is None:
                calls = self.in_flight.take(lambda call: call.owner in self.channels and not call.is_receive)
                _settle(calls, list(self.channels))
        except Error as error:
            self._report(error)
            sys.stdout.flush()
            os._exit(1)

    def _report(self, error: Error) -> None:
        print_notice(f"rank {self.rank} never waited for a call that failed: {type(error).__name__}: {error}")


def _settle(calls: Sequence[Call], channels: Sequence[Closable]) -> None:
    """Waits for all that peers may depend on, and raises the first failure that the program has not seen."""
    on_cpu = sorted((call for call in calls if type(call.work) is CpuWork), key=lambda call: call.is_receive)
    failures = []

    def attempt(settle: Callable[[], None]) -> None:
        try:
            settle()
        except Error as error:
            failures.append(error)

    for call in on_cpu:
        attempt(functools.partial(call.work.native.settle, call.is_receive))
        if not call.is_receive:
            call.work.is_completed()
    for channel in channels:
        attempt(channel.settle)
    if failures:
        raise failures[0]
