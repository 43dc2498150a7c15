"""A ring on one device, and how plans run on it."""

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import InvalidError, UnavailableError
from ._job import Job
from ._plan import Plan
from ._work import CpuWork, Finisher, GpuWork, Work, current_stream, handle_of

_ENDED = Work()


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
        self._finisher = Finisher(linger=1.0)
        self._has_async_calls = False
        self._stream = None
        if gpu is not None:
            # Programs seldom take streams of this priority, and so seldom get the same one.
            self._stream = torch.cuda.Stream(gpu, priority=-1)  # type: ignore[no-untyped-call]
            job.gpus.add(gpu)
        job.channels.append(self)

    def plan(self) -> Plan:
        return Plan(self._position, self._size, self.device)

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

    def run(self, label: str, plan: Plan, outputs: Sequence[Tensor], is_async: bool) -> Work:
        if self._stream is not None:
            return self._queue(label, plan, outputs, self._stream if is_async else None)
        if is_async:
            self._has_async_calls = True
            native = self.ring.start(label, plan.calls, plan.tensors)
            return CpuWork(outputs, native, plan, self._finisher)
        self.ring.run(label, plan.calls)
        if plan.steps:
            plan.finish()
        return _ENDED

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
        # A receive that nobody has waited for may never be met.
        if not self.only_receives:
            self.ring.synchronize()

    def close(self) -> None:
        self.ring.close()
        self._finisher.close()
