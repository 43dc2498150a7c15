"""Handles of calls that may not have ended, and their futures."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._errors import Error, TimeoutError
from .._native import Ticket
from ._job import Job
from ._plan import Plan

CudaStream = tuple[int, int]

_DDP_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"


def handle_of(stream: torch.cuda.Stream) -> CudaStream:
    return stream.device_index, stream.cuda_stream


class Work(dist.Work):
    """A call that has ended. Subclasses stand for those that may not have."""

    def __init__(self, outputs: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._outputs = outputs
        self._source = -1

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
    """A thread that runs what follows a link's calls on the CPU, when nobody waits for them.

    It is not the link's own thread, so that the next call need not wait for the GIL.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Ticket, Callable[[bool], None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="ringops-finisher", daemon=True)
        self._is_started = threading.Lock()
        # Works whose results may still have to be copied to their outputs, oldest first.
        self.undelivered: deque[CpuWork] = deque()

    def add(self, ticket: Ticket, then: Callable[[bool], None]) -> None:
        """`then` is told whether the calls have succeeded."""
        if self._is_started.acquire(blocking=False):
            self._thread.start()
        self._queue.put((ticket, then))

    def _serve(self) -> None:
        while entry := self._queue.get():
            entry[1](entry[0].sleep())
            del entry

    def close(self) -> None:
        self._queue.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()


class CpuWork(Work):
    def __init__(
        self, outputs: Sequence[Tensor], ticket: Ticket, plan: Plan, job: Job, finisher: Finisher
    ) -> None:
        super().__init__(outputs)
        self._ticket, self._plan, self._job, self._finisher = ticket, plan, job, finisher
        self._finishing = threading.Lock()
        self._failure: Exception | None = None
        self.ends_with_backward = False
        if plan.steps:
            finisher.undelivered.append(self)
            finisher.add(ticket, self._deliver)

    def _deliver(self, has_succeeded: bool) -> None:
        if has_succeeded:
            self._finish()
        self._finisher.undelivered.remove(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._ticket.has_ended():
            self._job.enlist()
        self._ticket.wait(timeout or None)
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
        if not self._ticket.has_ended():
            return False
        if self._ticket.sleep():
            self._finish()
        return True

    def get_future(self) -> Any:
        if self.is_completed() and self.is_success():
            return super().get_future()
        future = _Future(self)
        if self._ticket.has_ended():
            # The finisher may have been closed.
            future.settle_quietly()
            return future
        self._finisher.add(self._ticket, lambda _: future.settle_quietly())
        if self.ends_with_backward and torch._C._current_graph_task_id() >= 0:
            # DDP would wait in C++, where neither Ctrl-C nor a cycle is seen, and errors lose their type.
            torch.autograd.Variable._execution_engine.queue_callback(future.settle)
        return future


class GpuWork(Work):
    """As with NCCL, waiting holds up the current stream, and the host only if there is a timeout."""

    def __init__(self, outputs: Sequence[Tensor], ticket: Ticket, stream: torch.cuda.Stream) -> None:
        super().__init__(outputs)
        self._ticket, self._stream = ticket, stream

    def wait(self, timeout: timedelta | None = None) -> bool:
        with torch.cuda.device(self._stream.device_index):
            if timeout:
                self._ticket.wait(timeout)
            self._ticket.precede(handle_of(torch.cuda.current_stream()))
        return True

    def is_completed(self) -> bool:
        with torch.cuda.device(self._stream.device_index):
            return self._ticket.has_ended()

    def get_future(self) -> Any:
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


class ThreadWork(Work):
    """A receive that a thread of its own makes, since it must first find the sender."""

    def __init__(self, outputs: Sequence[Tensor], receive: Callable[[], int], what: str) -> None:
        super().__init__(outputs)
        self._what = what
        self._future: Any = torch.futures.Future()
        self._has_ended = threading.Event()
        threading.Thread(target=self._run, args=(receive,), name="ringops-receiver", daemon=True).start()

    def _run(self, receive: Callable[[], int]) -> None:
        try:
            self._source = receive()
            self._future.set_result(self.result())
        except Exception as error:  # noqa: BLE001 - The future gets it.
            self._future.set_exception(error)
        self._has_ended.set()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        if not self._has_ended.wait(seconds):
            raise TimeoutError(f"timed out after {seconds:g}s {self._what}")
        self._future.wait()
        return True

    def is_completed(self) -> bool:
        return self._has_ended.is_set()

    def get_future(self) -> Any:
        return self._future
