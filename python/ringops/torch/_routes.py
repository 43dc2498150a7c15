"""Where a group's calls go: a channel for its collectives on each kind of device, a mailbox for its
sends and receives on the CPU, and on a GPU a channel for each direction between two ranks.
"""

from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import InvalidError
from ._channel import Channel, check_cpu_engine
from ._job import Job
from ._plan import Plan, span
from ._work import CpuWork, Finisher, Work

CPU = torch.device("cpu")


class _Mailbox:
    """The native mailbox, as something that the job closes."""

    def __init__(self, job: Job, name: str, key: str, members: Sequence[int], timeout: timedelta) -> None:
        self.native = job.runtime.mailbox(name, key, members, timeout)
        job.channels.append(self)

    def settle(self) -> None:
        self.native.synchronize()

    def close(self) -> None:
        self.native.close()


class Routes:
    def __init__(self, job: Job, name: str, members: Sequence[int], timeout: timedelta) -> None:
        self.job, self.members = job, members
        self._name, self._key, self.timeout = f"group {name}", job.key(name, members), timeout
        self._rank = members.index(job.rank)
        self._channels: dict[str, Channel] = {}
        self._collectives: dict[torch.device, Channel] = {}
        self._mailbox = _Mailbox(job, self._name, f"{self._key}/mailbox", members, timeout)
        self._is_closed = False

    def collectives(self, device: torch.device) -> Channel:
        channel = self._collectives.get(device)
        if channel is None:
            name = self._name if device.type == "cpu" else f"{self._name} ({device.type})"
            channel = self._collectives[device] = self._channel(name, "all", self.members, device)
        return channel

    def _channel(self, name: str, key: str, members: Sequence[int], device: torch.device) -> Channel:
        if self._is_closed:
            raise InvalidError(f"{self._name} has been destroyed")
        key = f"{self._key}/{device.type}/{key}"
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
        name = f"{self._name} from rank {ends[0]} to rank {ends[1]}"
        channel = self._channel(name, f"{sender}>{receiver}", ends, device)
        channel.only_receives = receiver == self._rank
        return channel

    def transfer(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        """Starts a send or a receive. A receive with no peer is from any rank."""
        if peer is not None and (not 0 <= peer < len(self.members) or peer == self._rank):
            raise InvalidError(f"the peer is {peer}, which is no other rank of {self._name}")
        if tensor.device == CPU:
            return self._transfer_on_cpu(tensor, peer, tag, sends)
        if peer is None:
            raise InvalidError("a receive on CUDA must name its source, as with NCCL")
        device, own = tensor.device, self._rank
        self._connect_gpus(peer, device)
        channel = self._direction(*((own, peer) if sends else (peer, own)), device)
        plan, transfers = channel.plan(), [(tensor, int(sends))]
        plan.exchange(*((transfers, []) if sends else ([], transfers)))
        work = channel.run("dist.send" if sends else "dist.recv", plan, [tensor], True)
        work._source = own if sends else peer
        return work

    def _transfer_on_cpu(self, tensor: Tensor, peer: int | None, tag: int, sends: bool) -> Work:
        check_cpu_engine(self.job, self._name, self.members if peer is None else [self.members[peer]])
        plan, mailbox = Plan(self._rank, len(self.members), CPU), self._mailbox.native
        data = plan.read(tensor) if sends else plan.write(tensor)
        if sends and peer is not None:
            native = mailbox.send(span(data), data, peer, tag)
        else:
            native = mailbox.recv(span(data), data, peer, tag)
        # Transfers end in any order, so none may queue behind another's callbacks.
        work = CpuWork([tensor], native, plan, Finisher(linger=0))
        work._source = self._rank
        return work

    def _connect_gpus(self, peer: int, device: torch.device) -> None:
        """Makes and uses both directions at once, since on a GPU a first call blocks the host."""
        low, high = sorted((self._rank, peer))
        if f"{self._key}/cuda/{low}>{high}" in self._channels:
            return
        if torch.cuda.is_current_stream_capturing():
            raise InvalidError(
                f"a CUDA graph cannot hold the first send or receive between ranks {self.members[low]} and "
                f"{self.members[high]} of {self._name}; make one before the capture"
            )
        for sender, receiver in (low, high), (high, low):
            channel = self._direction(sender, receiver, device)
            plan, sends = channel.plan(), sender == self._rank
            probe = [(plan.empty(1, torch.uint8), int(sends))]
            plan.exchange(*((probe, []) if sends else ([], probe)))
            channel.run("dist.send or dist.recv", plan, [], True)
            channel.ring.synchronize()

    def settle_gpus(self) -> None:
        """Blocks until the group's collectives on a GPU, and the current streams' work, are done."""
        for device, channel in list(self._collectives.items()):
            if device != CPU:
                channel.settle()
        for gpu in list(self.job.gpus):
            with torch.cuda.device(gpu):
                self.job.runtime.synchronize((gpu, torch.cuda.current_stream().cuda_stream))

    def set_timeout(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self._mailbox.native.set_timeout(timeout)
        for channel in list(self._channels.values()):
            channel.ring.set_timeout(timeout)

    def close(self, settle: bool) -> None:
        self._is_closed = True
        self._collectives.clear()
        self.job.release([*self._channels.values(), self._mailbox], settle)
