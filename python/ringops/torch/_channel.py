"""A ring on one device, and how plans run on it."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import InvalidError, UnavailableError
from ._job import Job
from ._order import gate_of, order_on_gpu
from ._plan import Plan
from ._work import CpuWork, DoneWork, Finisher, GpuWork, Work, current_stream, handle_of

_ENDED, _DONE = Work(), DoneWork()


def check_cpu_engine(job: Job, name: str, members: Sequence[int]) -> None:
    if not job.runtime.serves_on_cpu(members):
        raise UnavailableError(
            f"{name} spans hosts, so tensors on the CPU need the gloo engine, which this build lacks; "
            "install Gloo (libgloo-dev on Debian), and ringops with MATURIN_PEP517_ARGS='--features gloo'"
        )


class Channel:
    """Its calls run in the order issued. Its first call waits for all its members."""

    def __init__(
        self, job: Job, name: str, key: str, members: Sequence[int], device: torch.device, timeout: timedelta
    ) -> None:
        if device.type not in ("cpu", "cuda"):
            raise InvalidError(f"the ringops backend takes tensors on the CPU and on CUDA, not on {device}")
        if device.type == "cpu":
            check_cpu_engine(job, name, members)
        gpu = device.index if device.type == "cuda" else None
        self.ring = job.runtime.ring(
            name, key, members, timeout, gpu, None if gpu is None else job.gpu_engine
        )
        self.device = device
        self.only_receives = False
        self._position, self._size = members.index(job.rank), len(members)
        self._in_flight, self._checks_nan = job.in_flight, job.checks_nan
        self._finisher = Finisher(linger=1.0)
        self._has_async_calls = False
        self._stream = None
        if gpu is not None:
            # Programs seldom take streams of this priority, and so seldom get the same one.
            self._stream = torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
            job.gpus.add(gpu)
        job.channels.append(self)

    def plan(self, is_async: bool = True) -> Plan:
        # On a GPU, a blocking call goes on the current stream.
        lane = self if is_async or self._stream is None else None
        return Plan(self._position, self._size, self.device, self._in_flight, lane, self._checks_nan)

    def catch_up(self) -> None:
        """On the CPU, waits until earlier calls have written their outputs, which a new plan may copy."""
        if self._has_async_calls:
            self.ring.synchronize()
            self._has_async_calls = False
            for deliver in self.deliveries():
                deliver()

    def deliveries(self) -> list[Callable[[], object]]:
        """Steps that complete earlier calls on the CPU, if those have ended on the ring."""
        return [work.is_completed for work in self._finisher.undelivered.copy()]

    def run_plain(self, label: str, call: object) -> Work | None:
        """Makes a blocking call without the cost of a plan. It is None if the call needs one after all."""
        if self._in_flight.calls or self._in_flight.unmet or self._checks_nan:
            return None
        if self._stream is None:
            self.ring.run(label, [call])
            return _DONE
        self.ring.queue(label, [call], current_stream(self.device.index))
        return _ENDED

    def run(self, label: str, plan: Plan, outputs: Sequence[Tensor], is_async: bool) -> Work:
        if self._stream is not None and (is_async or plan.awaited or plan.overwritten):
            order_on_gpu(plan, self._stream if is_async else torch.cuda.current_stream(self.device))
            work = self._queue(label, plan, outputs, self._stream if is_async else None)
            if type(work) is GpuWork:
                self._in_flight.add(work, plan, self, self.only_receives)
            return work
        if self._stream is not None:
            return self._queue(label, plan, outputs, None)
        if is_async or plan.awaited or plan.overwritten:
            self._has_async_calls = True
            native = self.ring.start(label, plan.calls, plan.tensors, gate_of(plan))
            self._in_flight.add(work := CpuWork(outputs, native, plan, self._finisher), plan, self)
            if not is_async:
                work.wait()
            return work
        self.ring.run(label, plan.calls)
        if plan.steps:
            plan.finish()
        return _DONE

    def _queue(
        self, label: str, plan: Plan, outputs: Sequence[Tensor], stream: torch.cuda.Stream | None
    ) -> Work:
        """Without a stream, the calls go on the current one."""
        current = current_stream(self.device.index)
        if stream is None:
            self.ring.queue(label, plan.calls, current)
            if plan.steps:
                plan.finish()
            return _ENDED
        for tensor in plan.tensors:
            tensor.record_stream(stream)
        self.ring.queue(label, plan.calls, handle_of(stream), current)
        if plan.steps:
            with torch.cuda.stream(stream):
                plan.finish()
        return GpuWork(outputs, self.ring.mark(handle_of(stream)), stream)

    def settle(self) -> None:
        if self._stream is None:
            self.ring.drain()
        else:
            self.ring.settle(self.only_receives)

    def close(self) -> None:
        self.ring.close()
        self._finisher.close()
