"""A group's channels: one for its collectives on each kind of device, and those between two ranks.

A channel's calls run in order, and a send ends when it is received. So each direction between two
ranks has a channel of its own, and sends and receives progress whichever comes first.
"""

import threading
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor

from .._errors import InvalidError, MismatchError
from ._channel import Channel
from ._job import Job
from ._work import ThreadWork, Work

CPU = torch.device("cpu")
# Tags other than 0 share this many channels in each direction.
_TAG_CHANNELS = 16


class Routes:
    def __init__(self, job: Job, name: str, members: Sequence[int], timeout: timedelta) -> None:
        self.job, self.members = job, members
        self._name, self._key, self._timeout = f"group {name}", job.key(name, members), timeout
        self._rank = members.index(job.rank)
        self._channels: dict[str, Channel] = {}
        self._collectives: dict[torch.device, Channel] = {}
        self._choosing: defaultdict[int, threading.Lock] = defaultdict(threading.Lock)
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
                key, Channel(self.job, name, key, members, device, self._timeout)
            )
        if channel.device != device:
            raise InvalidError(f"this rank uses {name} on {channel.device}, so not on {device}")
        return channel

    def _direction(self, sender: int, receiver: int, device: torch.device, tag: int = 0) -> Channel:
        ends = [self.members[sender], self.members[receiver]]
        lane = tag and 1 + (tag - 1) % _TAG_CHANNELS
        name = f"{self._name} from rank {ends[0]} to rank {ends[1]}" + f" (tag channel {lane})" * bool(lane)
        channel = self._channel(name, f"{sender}>{receiver}/{lane}", ends, device)
        channel.only_receives = receiver == self._rank
        return channel

    def transfer(self, tensor: Tensor, peer: int, tag: int, sends: bool) -> Work:
        """Starts a send or a receive."""
        if not 0 <= peer < len(self.members) or peer == self._rank:
            raise InvalidError(f"the peer is {peer}, which is no other rank of {self._name}")
        device, own = tensor.device, self._rank
        if device.type == "cuda":
            tag = 0
            self._connect_gpus(peer, device)
        channel = self._direction(*((own, peer) if sends else (peer, own)), device, tag)
        plan, tensors = channel.plan(), [tensor]
        if tag:
            # Tags that share a channel could be taken for each other, so the tag travels too.
            sent = torch.tensor([tag], device=CPU)
            tensors.insert(0, sent)
            if not sends:
                plan.steps.append(lambda: self._check_tag(int(sent), tag, peer))
        transfers = [(each, int(sends)) for each in tensors]
        plan.exchange(*((transfers, []) if sends else ([], transfers)))
        work = channel.run("dist.send" if sends else "dist.recv", plan, [tensor], True)
        work._source = own if sends else peer
        return work

    def _check_tag(self, sent: int, expected: int, peer: int) -> None:
        if sent != expected:
            raise MismatchError(
                f"ranks disagree on the tag on {self._name}: rank {self.members[peer]} sends {sent}, but rank "
                f"{self.job.rank} receives {expected}; tags that differ by a multiple of {_TAG_CHANNELS} "
                "must be received in the order sent"
            )

    def _connect_gpus(self, peer: int, device: torch.device) -> None:
        """Makes and uses both directions at once, since on a GPU a first call blocks the host."""
        low, high = sorted((self._rank, peer))
        if f"{self._key}/cuda/{low}>{high}/0" in self._channels:
            return
        for sender, receiver in (low, high), (high, low):
            channel = self._direction(sender, receiver, device)
            plan, sends = channel.plan(), sender == self._rank
            probe = [(plan.empty(1, torch.uint8), int(sends))]
            plan.exchange(*((probe, []) if sends else ([], probe)))
            channel.run("dist.send or dist.recv", plan, [], True)
            channel.link.settle()

    def receive_from_any(self, tensor: Tensor, tag: int) -> Work:
        if tensor.device != CPU:
            raise InvalidError("a receive on CUDA must name its source, as with NCCL")
        peers = [peer for peer in range(len(self.members)) if peer != self._rank]
        links = [self._direction(peer, self._rank, CPU, tag).link for peer in peers]
        what, choosing = f"in dist.recv from any rank on {self._name}", self._choosing[tag]

        def receive() -> int:
            self.job.enlist()
            # A second such receive must not go for the same message.
            with choosing:
                peer = peers[self.job.hub.await_offer(links, what, self._timeout)]
                work = self.transfer(tensor, peer, tag, sends=False)
            work.wait()
            return peer

        return ThreadWork([tensor], receive, what)

    def settle_gpus(self) -> None:
        """Blocks until the group's collectives on a GPU, and the current streams' work, are done."""
        for device, channel in list(self._collectives.items()):
            if device != CPU:
                channel.settle()
        for gpu in list(self.job.gpus):
            with torch.cuda.device(gpu):
                self.job.hub.synchronize((gpu, torch.cuda.current_stream().cuda_stream))

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        for channel in list(self._channels.values()):
            channel.link.set_timeout(timeout)

    def close(self, settle: bool) -> None:
        self._is_closed = True
        self._collectives.clear()
        self.job.release(self._channels.values(), settle)
