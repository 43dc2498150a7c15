"""A rank's sends to itself. Each is buffered, and meets the earliest receive with its tag."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from .._errors import DeadlockError, PeerLostError
from ._channel import Channel
from ._order import InFlight
from ._regions import region_of
from ._work import Work


class _EarlyReceive(Work):
    """A receive that was posted before its send."""

    def __init__(self, tensor: Tensor, withdraw: "Callable[[_EarlyReceive], None]") -> None:
        super().__init__([tensor])
        self.tensor, self._withdraw = tensor, withdraw
        self._copy: Work | None = None
        self._futures: list[Any] = []

    def meet(self, copy: Work) -> None:
        self._copy = copy
        for future in self._futures:
            copy.wait()
            future.set_result(self.result())

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._copy is None:
            self._withdraw(self)
        return self._copy is not None and self._copy.wait(timeout)

    def is_completed(self) -> bool:
        return self._copy is not None and self._copy.is_completed()

    def get_future(self) -> Any:
        if self._copy is not None:
            return self._copy.get_future()
        self._futures.append(torch.futures.Future(devices=[self.tensor.device] * self.tensor.is_cuda))
        return self._futures[-1]


class Loopback:
    """`channel_on` gives a channel that has this rank alone."""

    def __init__(
        self, name: str, rank: int, channel_on: Callable[[torch.device], Channel], in_flight: InFlight
    ) -> None:
        self._name, self._rank, self._channel_on = name, rank, channel_on
        self._unmet = in_flight.unmet
        self._lock = threading.RLock()
        self._messages: defaultdict[int, deque[Tensor]] = defaultdict(deque)
        self._receives: defaultdict[int, deque[_EarlyReceive]] = defaultdict(deque)

    def send(self, tensor: Tensor, tag: int) -> Work:
        with self._lock:
            if receives := self._receives.get(tag):
                region = self._unmet.pop(receives[0])
                try:
                    work = self._copy("dist.send", tensor, receives[0].tensor)
                except BaseException:
                    self._unmet[receives[0]] = region
                    raise
                receives.popleft().meet(work)
                return work
            buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            work = self._copy("dist.send", tensor, buffer)
            self._messages[tag].append(buffer)
            return work

    def receive(self, tensor: Tensor, tag: int) -> Work:
        def withdraw(receive: _EarlyReceive) -> None:
            if receive in self._receives[tag]:
                self._receives[tag].remove(receive)
                del self._unmet[receive]
            raise DeadlockError(
                f"rank {self._rank} waits for itself on {self._name}, but sent nothing with tag {tag}"
            )

        with self._lock:
            if messages := self._messages.get(tag):
                work = self._copy("dist.recv", messages[0], tensor)
                messages.popleft()
                return work
            region = region_of(self._channel_on(tensor.device).plan().plain(tensor))
            self._receives[tag].append(receive := _EarlyReceive(tensor, withdraw))
            self._unmet[receive] = region
            return receive

    def _copy(self, label: str, source: Tensor, target: Tensor) -> Work:
        channel = self._channel_on(source.device)
        plan = channel.plan()
        plan.exchange([(source, 0)], [(target, 0)])
        return channel.run(label, plan, [target], True)

    def settle(self) -> None:
        for tag, messages in self._messages.items():
            if messages:
                raise PeerLostError(
                    f"no receive has taken tag {tag} from rank {self._rank} itself on {self._name}"
                )

    def close(self) -> None:
        self._messages.clear()
        for receives in self._receives.values():
            for receive in receives:
                del self._unmet[receive]
        self._receives.clear()
