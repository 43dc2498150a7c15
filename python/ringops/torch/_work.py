"""Handles of calls that may not have ended, and their futures."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error
from .._native import Work as NativeWork
from .._threads import ServiceThread
from ._plan import Plan

CudaStream = tuple[int, int]

_DDP_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"


def handle_of(stream: torch.cuda.Stream) -> CudaStream:
    return stream.device_index, stream.cuda_stream


def current_stream(gpu: int) -> CudaStream:
    # `torch.cuda.current_stream` would cost a fifth of a whole launch.
    return gpu, torch._C._cuda_getCurrentRawStream(gpu)


class Work(dist.Work):
    """A call that has ended. Subclasses stand for those that may not have."""

    def __init__(self, outputs: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._outputs = outputs
        self._source = -1
        # Replaces the group's timeout in a wait that names none.
        self.default_timeout: timedelta | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self.result())
        return future

    def result(self) -> list[Tensor]:
        return list(self._outputs)

    def exception(self) -> Any:
        try:
            if self.is_completed():
                self.wait()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        return self._source

    block_current_stream = synchronize
    _source_rank = source_rank


class _Future(torch.futures.Future):  # type: ignore[type-arg]
    """Waiting for it from Python is a wait for its call, with that call's checks."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work
        self._is_taken = threading.Lock()

    def wait(self) -> Any:
        self.settle()
        return super().wait()

    def then(self, callback: Callable[[Any], Any]) -> Any:
        # A DDP hook's callback may make calls, as PowerSGD's do. On another thread they would race with
        # the next bucket's, and ranks would sum different buckets. torch's default hooks make none.
        module = getattr(callback, "__module__", None) or ""
        is_hook = torch._C._current_graph_task_id() >= 0 or module.startswith(_DDP_HOOKS)
        if is_hook and module != f"{_DDP_HOOKS}.default_hooks":
            self.wait()
        return super().then(callback)

    def settle(self) -> None:
        """Waits for the call, and passes its outcome on unless another thread has."""
        try:
            self._work.wait()
        except Exception as error:
            if self._is_taken.acquire(blocking=False):
                self.set_exception(error)
            raise
        if self._is_taken.acquire(blocking=False):
            self.set_result(self._work.result())

    def settle_quietly(self) -> None:
        try:
            self.settle()
        except Exception:  # noqa: BLE001 - The future has it.
            return


class Finisher:
    """Runs what follows calls on the CPU, in order, when nobody waits for them.

    It has a thread of its own, so that the ring's next call need not wait for the GIL. That thread ends
    when it has had nothing to do for `linger` seconds.
    """

    def __init__(self, linger: float) -> None:
        self._linger = linger
        self._changed = threading.Condition()
        self._entries: deque[tuple[NativeWork, Callable[[bool], None]]] = deque()
        self._thread: _FinisherThread | None = None
        # Works whose results may still have to be copied to their outputs, oldest first.
        self.undelivered: deque[CpuWork] = deque()

    def add(self, work: NativeWork, then: Callable[[bool], None]) -> None:
        """`then` is told whether the calls have succeeded."""
        with self._changed:
            self._entries.append((work, then))
            self._changed.notify()
            if self._thread is None:
                self._thread = _FinisherThread(self)
                self._thread.start()

    def is_idle(self) -> bool:
        entries = self._entries.copy()
        return not entries or not entries[0][0].has_ended()

    def serve(self) -> None:
        while self._has_entry():
            self._entries[0][1](self._entries[0][0].sleep())
            self._entries.popleft()

    def _has_entry(self) -> bool:
        with self._changed:
            if not self._entries and self._linger:
                self._changed.wait(self._linger)
            if not self._entries:
                self._thread = None
            return bool(self._entries)

    def close(self) -> None:
        with self._changed:
            self._linger, thread = 0, self._thread
            self._changed.notify()
        if thread is not None and thread is not threading.current_thread():
            thread.join()


class _FinisherThread(ServiceThread):
    def __init__(self, finisher: Finisher) -> None:
        super().__init__(target=finisher.serve, name="ringops-finisher", daemon=True)
        self._finisher = finisher

    def is_idle(self) -> bool:
        return self._finisher.is_idle()


class CpuWork(Work):
    def __init__(self, outputs: Sequence[Tensor], native: NativeWork, plan: Plan, finisher: Finisher) -> None:
        super().__init__(outputs)
        self._native, self._plan, self._finisher = native, plan, finisher
        self._finishing = threading.Lock()
        self._failure: Exception | None = None
        self.ends_with_backward = False
        if plan.steps:
            finisher.undelivered.append(self)
            finisher.add(native, self._deliver)

    def _deliver(self, has_succeeded: bool) -> None:
        if has_succeeded:
            self._finish()
        self._finisher.undelivered.remove(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._native.wait(timeout or self.default_timeout)
        self._finish()
        if self._failure:
            raise self._failure
        return True

    def _finish(self) -> None:
        with self._finishing:
            try:
                if self._plan.steps:
                    self._plan.finish()
            except Exception as error:  # noqa: BLE001 - `wait` raises it.
                self._failure = error
                self._plan.steps.clear()

    def is_completed(self) -> bool:
        if not self._native.has_ended():
            self._native.start_deadline()
            return False
        if self._native.sleep():
            self._finish()
        return True

    def source_rank(self) -> int:
        sender = self._native.sender()
        return self._source if sender is None else sender

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self.is_completed() and self.is_success():
            return super().get_future()
        future = _Future(self)
        if self._native.has_ended():
            # The finisher may have been closed.
            future.settle_quietly()
            return future
        # A callback that waits for this future would hold up the thread that has to complete it.
        is_in_callback = isinstance(threading.current_thread(), _FinisherThread)
        finisher = Finisher(linger=0) if is_in_callback else self._finisher
        finisher.add(self._native, lambda _: future.settle_quietly())
        if self.ends_with_backward and torch._C._current_graph_task_id() >= 0:
            # DDP would wait in C++, where neither Ctrl-C nor a cycle is seen, and errors lose their type.
            torch.autograd.Variable._execution_engine.queue_callback(future.settle)
        return future


class GpuWork(Work):
    """As with NCCL, waiting holds up the current stream, and the host only if there is a timeout."""

    def __init__(self, outputs: Sequence[Tensor], native: NativeWork, stream: torch.cuda.Stream) -> None:
        super().__init__(outputs)
        self._native, self._stream = native, stream

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout := timeout or self.default_timeout:
            self._native.wait(timeout)
        self._native.precede(current_stream(self._stream.device_index))
        return True

    def is_completed(self) -> bool:
        """It raises if the call has failed, since the caller would otherwise go on to read the output."""
        if not self._native.has_ended():
            return False
        self._native.wait(None)
        return True

    def get_future(self) -> Any:
        # torch orders streams after the future by itself, so the call counts as waited for from here on.
        self._native.precede(handle_of(self._stream))
        future: Any = torch.futures.Future(devices=[self._stream.device])
        with torch.cuda.stream(self._stream):
            future.set_result(self.result())
        return future


class JointWork(Work):
    """Calls that were coalesced."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[Work] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(part.wait(timeout) for part in self.parts)

    def is_completed(self) -> bool:
        return all(part.is_completed() for part in self.parts)

    def result(self) -> list[Tensor]:
        return [tensor for part in self.parts for tensor in part.result()]

    def get_future(self) -> Any:
        futures = [part.get_future() for part in self.parts]
        return torch.futures.collect_all(futures).then(lambda _: self.wait() and self.result())
