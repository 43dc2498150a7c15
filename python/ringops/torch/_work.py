"""Handles of calls that may not have ended, and their futures."""

import itertools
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


def _nothing() -> None:
    pass


class _Holder(dist.ProcessGroup):
    """What a Python group returns to C++ is wrapped in a work that keeps it alive. Nothing else makes one."""

    def __init__(self, work: "Work") -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: Any) -> "Work":  # type: ignore[override]
        return self._work


class Work(dist.Work):
    """A call that has ended. Subclasses stand for those that may not have."""

    def __init__(self, outputs: Sequence[Tensor] = ()) -> None:
        super().__init__()
        self._outputs = outputs
        self._source = -1
        # Takes it off the calls in flight, once the program has waited for it.
        self.retire: Callable[[], object] = _nothing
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

    def boxed(self) -> Any:
        return dist.ProcessGroup.barrier(_Holder(self), dist.BarrierOptions()).boxed()

    block_current_stream = synchronize
    _source_rank = source_rank


def _result_future(has_succeeded: Any) -> Any:
    """By such a future, the flight recorder learns how a call has ended. It takes any Python value for success."""

    def result(ended: Any) -> int:
        if not ended.value():
            raise Error("the call has failed; a wait for it gives the cause")
        return 0  # c10d's WorkResult.SUCCESS

    return has_succeeded.then(result)


class DoneWork(Work):
    """A blocking call on the CPU."""

    def get_future_result(self) -> Any:
        (ended := torch.futures.Future[bool]()).set_result(True)
        return _result_future(ended)


class CallFuture(torch.futures.Future):  # type: ignore[type-arg]
    """Waiting for it from Python is a wait for its call, with that call's checks."""

    def __init__(self, work: "CpuWork") -> None:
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

    def settle(self, is_for_program: bool = True) -> None:
        """Waits for the call, and passes its outcome on unless another thread has."""
        try:
            self._work.wait() if is_for_program else self._work.complete()
        except Exception as error:
            if self._is_taken.acquire(blocking=False):
                # As `set_exception` does, but whoever reads the value has then waited for the call.
                self._set_unwrap_func(lambda _, work=self._work: work.wait())
                self.set_result(error)
            raise
        if self._is_taken.acquire(blocking=False):
            self.set_result(self._work.result())

    def settle_quietly(self) -> None:
        try:
            self.settle(is_for_program=False)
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
    """Its results are delivered once it has ended, and so have the calls that its plan lists as `overwritten`."""

    _numbers = itertools.count()

    def __init__(self, outputs: Sequence[Tensor], native: NativeWork, plan: Plan, finisher: Finisher) -> None:
        super().__init__(outputs)
        self.native, self._plan, self._number = native, plan, next(self._numbers)
        # While it waits for another ring's call, it must not hold up the later calls of its own.
        self._finisher = Finisher(linger=0) if plan.overwritten else finisher
        self._finishing = threading.Lock()
        self._failure: Exception | None = None
        self.ends_with_backward = False
        if plan.steps:
            self._finisher.undelivered.append(self)
            self._finisher.add(native, self._deliver)

    def predecessors(self) -> "list[CpuWork]":
        """The calls that must end before it delivers, directly or not, oldest first."""
        if not self._plan.overwritten:
            return []
        found: dict[int, CpuWork] = {}
        unvisited = [self]
        while unvisited:
            for call in unvisited.pop()._plan.overwritten:
                if call.work._number not in found:
                    found[call.work._number] = call.work
                    unvisited.append(call.work)
        return [found[number] for number in sorted(found)]

    def _deliver(self, _has_succeeded: bool) -> None:
        self._finish_all()
        self._finisher.undelivered.remove(self)

    def _finish_all(self) -> None:
        for work in (*self.predecessors(), self):
            if work.native.sleep():
                work._finish()

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout or self.default_timeout
        try:
            self.native.wait(limit)
            for work in self.predecessors():
                if work.native.wait_for_end(limit):
                    work._finish()
        except BaseException:
            if self.native.failure() is not None:
                self.retire()
            raise
        self._finish()
        self.retire()
        if self._failure:
            raise self._failure
        return True

    def complete(self) -> None:
        """As `wait`, but the program does not count as having seen a failure."""
        self._finish_all()
        if failure := self.native.failure() or self._failure:
            raise failure
        self.retire()

    def _finish(self) -> None:
        if self._plan.is_direct:
            return
        with self._finishing:
            try:
                if self._plan.steps:
                    self._plan.finish()
            except Exception as error:  # noqa: BLE001 - `wait` raises it.
                self._failure = error
                self._plan.steps.clear()
            self._plan.overwritten = []

    def result(self) -> list[Tensor]:
        if not self.has_delivered():
            self.wait()
        return super().result()

    def has_delivered(self) -> bool:
        """Whether it has succeeded, and its outputs hold the results. It starts no deadline."""
        with self._finishing:
            is_over = self.native.has_ended() and not self._plan.steps
        return is_over and self._failure is None and self.native.failure() is None

    def is_completed(self) -> bool:
        running = [work for work in (*self.predecessors(), self) if not work.native.has_ended()]
        for work in running:
            work.native.start_deadline()
        if not running:
            self._finish_all()
        return not running

    def get_future_result(self) -> Any:
        ended = torch.futures.Future[bool]()
        if self.native.has_ended():
            ended.set_result(self.native.failure() is None)
        else:
            self._finisher.add(self.native, ended.set_result)
        return _result_future(ended)

    def source_rank(self) -> int:
        sender = self.native.sender()
        return self._source if sender is None else sender

    _source_rank = source_rank

    def get_future(self) -> Any:
        has_ended = self.is_completed()
        if has_ended and self.has_delivered():
            self.retire()
            return super().get_future()
        future = CallFuture(self)
        if self.ends_with_backward and torch._C._current_graph_task_id() >= 0:
            # DDP would wait in C++, where neither Ctrl-C nor a cycle is seen, and a failed future's
            # error is taken for its tensors.
            torch.autograd.Variable._execution_engine.queue_callback(future.settle)
        if has_ended:
            # The finisher may have been closed.
            future.settle_quietly()
            return future
        # A callback that waits for this future would hold up the thread that has to complete it.
        is_in_callback = isinstance(threading.current_thread(), _FinisherThread)
        finisher = Finisher(linger=0) if is_in_callback else self._finisher
        finisher.add(self.native, lambda _: future.settle_quietly())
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
        self.retire()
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
