"""Trains with DDP on 5 ranks, of which two are killed, and ends with the weights of an undisturbed run.

    python examples/ddp_recovery.py

It starts its own ranks, since torchrun would end them all at the first death.
"""

import multiprocessing
import os
import signal
import socket
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ringops.torch

RANKS, STEPS = 5, 30
# The step in which each of these ranks is killed.
DEATHS = {0: 7, 3: 19}
# Any number of ranks up to 5 divides it, so a step's gradient does not depend on how many are left.
BATCH = 60


def loss_of(model: nn.Module, step: int, rank: int = 0, size: int = 1) -> Tensor:
    batch = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))
    inputs = batch.chunk(size)[rank]
    return nn.functional.mse_loss(model(inputs), inputs[:, :4].sin())


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


class Trainer:
    def __init__(self) -> None:
        self.step = 0
        self.model, self.optimizer = build()

    def align(self, group: dist.ProcessGroup | None) -> None:
        """A death can let some ranks finish a step that fails on others, so all take the state of one."""
        state: list[Any] = [self.step, self.model.state_dict(), self.optimizer.state_dict()]
        dist.broadcast_object_list(state, group=group, group_src=0)
        # New parameters have none of the hooks that the last DDP left on the old ones.
        self.model, self.optimizer = build()
        self.step, weights, moments = state
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(moments)

    def train(self, group: dist.ProcessGroup | None) -> None:
        self.align(group)
        ddp = DistributedDataParallel(self.model, process_group=group)
        while self.step < STEPS:
            self.optimizer.zero_grad()
            loss = loss_of(ddp, self.step, dist.get_rank(group), dist.get_world_size(group))
            if DEATHS.get(dist.get_rank()) == self.step:
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()  # type: ignore[no-untyped-call]
            # On a GPU, `dist.barrier(group)` belongs here, so that a failed gradient is never applied.
            self.optimizer.step()
            self.step += 1


def run(rank: int, port: int) -> None:
    dist.init_process_group("ringops", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    trainer, group = Trainer(), None
    while True:
        try:
            trainer.train(group)
            break
        except ringops.PeerLostError as error:
            group = ringops.torch.shrink(group)
            if dist.get_rank(group) == 0:
                print(f"step {trainer.step}: {error}\n  going on with {dist.get_process_group_ranks(group)}")

    model, optimizer = build()
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, step).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
    for ours, expected in zip(trainer.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close((ours, ours.grad), (expected, expected.grad))
    print(f"rank {rank} has the weights and gradients of one process after {STEPS} steps")
    dist.destroy_process_group()


def main() -> None:
    torch.set_num_threads(1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank, port)) for rank in range(RANKS)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    sys.exit(any(process.exitcode for rank, process in enumerate(ranks) if rank not in DEATHS))


if __name__ == "__main__":
    main()
