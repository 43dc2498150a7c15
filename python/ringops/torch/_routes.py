"""Where a group's calls go: a channel for its collectives on each kind of device, a mailbox for its
sends and receives on the CPU, and on a GPU a channel for each direction between two ranks.
"""

import threading
from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._errors import InvalidError
from ._channel import Channel, check_cpu_engine
from ._job import Closable, Job
from ._loopback import Loopback
from ._order import gate_of
from ._plan import Plan, span
from ._work import CpuWork, Finisher, Work

if TYPE_CHECKING:
    from .._native import Mailbox

CPU = torch.device("cpu")


class Routes:
    def __init__(self, job: Job, name: str, key: str, members: Sequence[int], timeout: timedelta) -> None:
        self.job, self.key, self.members, self.timeout = job, key, members, timeout
        self.name = self._bare_name = f"group {name}"
        self.rank = members.index(job.rank)
        self._channels: dict[str, Channel] = {}
        self._collectives: dict[torch.device, Channel] = {}
        self._mailbox: Mailbox | None = None
        self._loopback: Loopback | None = None
        self._opening = threading.Lock()
        self._is_closed = False
        self.is_shrunk = False

    def describe(self, description: str) -> None:
        """Adds a `group_desc` to the name in messages, unless it is one that torch gives by default."""
        is_default = description in ("", "undefined", "default_pg")
        self.name = self._bare_name if is_default else f'{self._bare_name} "{description}"'

    def _check_is_open(self) -> None:
        if self._is_closed:
            advice = " by a shrink; pass the group that it returned" if self.is_shrunk else ""
            raise InvalidError(f"{self.name} has been destroyed{advice}")

    def collectives(self, device: torch.device) -> Channel:
        channel = self._collectives.get(device)
        if channel is None:
            name = self.name if device.type == "cpu" else f"{self.name} ({device.type})"
            channel = self._collectives[device] = self._channel(name, "all", self.members, device)
        return channel

    def _channel(self, name: str, key: str, members: Sequence[int], device: torch.device) -> Channel:
        self._check_is_open()
        key = f"{self.key}/{device.type}/{key}"
        channel = self._channels.get(key)
        if channel is None:
            channel = self._channels.setdefault(
                key, Channel(self.job, name, key, members, device, self.timeout)
            )
        if channel.device != device:
            raise InvalidError(f"this rank uses {name} on {channel.device}, so not on {device}")
        return channel

    def _direction(self, sender: int, receiver: int, device: torch.device) -> Channel:
        """A send ends when it is received, so with one channel two ranks could not both send first."""
        ends = [self.members[sender], self.members[receiver]]
        name = f"{self.name} from rank {ends[0]} to rank {ends[1]}"
        channel = self._channel(name, f"{sender}>{receiver}", ends, device)
        channel.only_receives = receiver == self.rank
        return channel

    def transfer(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        """Starts a send or a receive. A receive with no peer is from any rank."""
        self._check_is_open()
        if peer is not None and not 0 <= peer < len(self.members):
            raise InvalidError(f"the peer is {peer}, which is no rank of {self.name}")
        if peer == self.rank:
            return self._transfer_to_self(tensor, tag, sends)
        if tensor.device == CPU:
            return self._transfer_on_cpu(tensor, peer, tag, sends)
        if peer is None:
            raise InvalidError("a receive on CUDA must name its source, as with NCCL")
        device, own = tensor.device, self.rank
        self._connect_gpus(peer, device)
        channel = self._direction(*((own, peer) if sends else (peer, own)), device)
        plan, transfers = channel.plan(), [(tensor, int(sends))]
        plan.exchange(*((transfers, []) if sends else ([], transfers)))
        work = channel.run("dist.send" if sends else "dist.recv", plan, [tensor], True)
        work._source = own if sends else peer
        return work

    def _transfer_on_cpu(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        check_cpu_engine(self.job, self.name, self.members if peer is None else [self.members[peer]])
        job = self.job
        with self._opening:
            if self._mailbox is None:
                self._mailbox = job.runtime.mailbox(
                    self.name, f"{self.key}/mailbox", self.members, self.timeout
                )
                job.channels.append(self._mailbox)
        mailbox = self._mailbox
        lane = None if peer is None else (mailbox, peer, tag, sends)
        plan = Plan(self.rank, len(self.members), CPU, job.in_flight, lane, job.checks_nan)
        data = plan.read(tensor) if sends else plan.write(tensor)
        if sends and peer is not None:
            native = mailbox.send(span(data), data, peer, tag, gate_of(plan))
        else:
            native = mailbox.recv(span(data), data, peer, tag)
        # Transfers end in any order, so none may queue behind another's callbacks.
        work = CpuWork([tensor], native, plan, Finisher(linger=0))
        work._source = self.rank
        job.in_flight.add(work, plan, mailbox, is_receive=not sends)
        return work

    def _transfer_to_self(self, tensor: Tensor, tag: int, sends: bool) -> Work:
        def channel_on(device: torch.device) -> Channel:
            return self._channel(self.name, f"{self.rank}>{self.rank}", [self.job.rank], device)

        with self._opening:
            if self._loopback is None:
                self._loopback = Loopback(self.name, self.job.rank, channel_on, self.job.in_flight)
                self.job.channels.append(self._loopback)
        work = (self._loopback.send if sends else self._loopback.receive)(tensor, tag)
        work._source = self.rank
        return work

    def _connect_gpus(self, peer: int, device: torch.device) -> None:
        """Makes and uses both directions at once, since on a GPU a first call blocks the host."""
        low, high = sorted((self.rank, peer))
        if f"{self.key}/cuda/{low}>{high}" in self._channels:
            return
        if torch.cuda.is_current_stream_capturing():
            raise InvalidError(
                f"a CUDA graph cannot hold the first send or receive between ranks {self.members[low]} and "
                f"{self.members[high]} of {self.name}; make one before the capture"
            )
        for sender, receiver in (low, high), (high, low):
            channel = self._direction(sender, receiver, device)
            plan, sends = channel.plan(), sender == self.rank
            probe = [(plan.empty(1, torch.uint8), int(sends))]
            plan.exchange(*((probe, []) if sends else ([], probe)))
            channel.run("dist.send or dist.recv", plan, [], True)
            channel.ring.synchronize()

    def settle_gpus(self) -> None:
        """Blocks until the group's collectives on a GPU, and the current streams' work, are done."""
        for device, channel in list(self._collectives.items()):
            if device != CPU:
                channel.ring.synchronize()
        for gpu in list(self.job.gpus):
            with torch.cuda.device(gpu):
                self.job.runtime.synchronize((gpu, torch.cuda.current_stream().cuda_stream))

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        if self._mailbox:
            self._mailbox.set_timeout(timeout)
        for channel in list(self._channels.values()):
            channel.ring.set_timeout(timeout)

    def close(self, settle: bool) -> None:
        self._is_closed = True
        self._collectives.clear()
        parts: list[Closable | None] = [*self._channels.values(), self._mailbox, self._loopback]
        self.job.release(filter(None, parts), settle)
