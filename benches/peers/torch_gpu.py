#!/usr/bin/env python3
"""Times the sampler and the losses from Python, beside PyTorch's fastest forms, and prints a Markdown table.

A loss's step is its forward and backward pass. Steps are queued back to back on one GPU, and contestants
take turns. Memory is the peak beyond the inputs and their gradients.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ringops.torch import (
    class_center_sample,
    linear_cross_entropy,
    margin_cross_entropy,
    vocab_parallel_cross_entropy,
)

# Classes, samples and labels.
SAMPLER_SIZES = [(10**5, 10**4, 512), (10**6, 10**5, 4096), (10**7, 10**6, 8192), (10**8, 10**7, 32768)]
# Rows and classes.
LOGIT_SHAPES = [(4096, 131_072), (512, 32_000)]
# Tokens, width and classes.
LAYER_SHAPES = [(8192, 4096, 128_256), (16_384, 1024, 151_936)]
TURNS = 9
# The defaults of `margin_cross_entropy`.
ANGLE_MARGIN, SCALE = 0.5, 64.0

Step = Callable[[], object]


class Contest(NamedTuple):
    work: str
    ours: Step
    peers: dict[str, Step]
    steps_in_turn: int = 20
    gradient_bytes: int = 0

    def seconds(self, step: Step) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(self.steps_in_turn):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / self.steps_in_turn

    def mebibytes(self, step: Step) -> int:
        self.seconds(step)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return max(torch.cuda.max_memory_allocated() - before - self.gradient_bytes, 0) // 2**20

    def row(self) -> str:
        steps = self.peers | {"ringops": self.ours}
        memory = {name: self.mebibytes(step) for name, step in steps.items()}
        turns = [{name: self.seconds(step) for name, step in steps.items()} for _ in range(TURNS)]
        ms = {name: 1e3 * median(turn[name] for turn in turns) for name in steps}
        peer = min(self.peers, key=ms.__getitem__)
        times = f"{ms[peer]:.3f} | {ms['ringops']:.3f} | {ms[peer] / ms['ringops']:.2f}x"
        return f"| {self.work} | {peer} | {times} | {memory[peer]:,} | {memory['ringops']:,} |"


def sample_by_scores(labels: Tensor, classes: int, samples: int) -> tuple[Tensor, Tensor]:
    """Every class draws a score, the batch's own classes outscore all, and the best are kept. Nothing waits."""
    scores = torch.rand(classes, device=labels.device)
    scores.index_fill_(0, labels, torch.inf)
    kept, _ = torch.sort(torch.topk(scores, samples, sorted=False).indices)
    return torch.searchsorted(kept, labels), kept


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels)


def arcface(cosines: Tensor, labels: Tensor) -> Tensor:
    """The label's column becomes the margin's tangent, with no gather or scatter that the compiler cannot fuse."""
    columns, cosines = labels.unsqueeze(1), cosines.float()
    with torch.no_grad():
        own = cosines.gather(1, columns)
        bent = own.acos() + ANGLE_MARGIN
        slope = bent.sin() * (1 - own.square()).rsqrt()
        intercept = bent.cos() - slope * own
    is_other = torch.arange(cosines.size(1), device=cosines.device) != columns
    return cross_entropy(SCALE * cosines.where(is_other, slope * cosines + intercept), labels)


def output_layer(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(functional.linear(hidden, weight), labels)


def loss_contest(
    work: str, ours: Callable[..., Tensor], theirs: Callable[..., Tensor], leaves: list[Tensor], classes: int
) -> Contest:
    labels = torch.randint(classes, [len(leaves[0])], device="cuda")
    leaves = [leaf.bfloat16().requires_grad_() for leaf in leaves]

    def step(loss: Callable[..., Tensor]) -> object:
        return torch.autograd.grad(loss(*leaves, labels), leaves)

    peers = {"torch": theirs, "torch.compile": torch.compile(theirs, dynamic=False)}
    steps: dict[str, Step] = {name: partial(step, loss) for name, loss in peers.items()}
    return Contest(work, partial(step, ours), steps, gradient_bytes=sum(leaf.nbytes for leaf in leaves))


def samplers() -> Iterator[Contest]:
    for classes, samples, batch in SAMPLER_SIZES:
        arguments = torch.randint(classes, [batch], device="cuda"), classes, samples
        work = f"`class_center_sample`, {samples:,} of {classes:,} classes, {batch:,} labels"
        yield Contest(
            work, partial(class_center_sample, *arguments), {"torch": partial(sample_by_scores, *arguments)}
        )


def losses(ours: Callable[..., Tensor], theirs: Callable[..., Tensor]) -> Iterator[Contest]:
    for rows, classes in LOGIT_SHAPES:
        logits = torch.empty(rows, classes, device="cuda").uniform_(-0.9, 0.9)
        yield loss_contest(f"`{ours.__name__}`, {rows:,} x {classes:,}", ours, theirs, [logits], classes)


def layers() -> Iterator[Contest]:
    for tokens, width, classes in LAYER_SHAPES:
        leaves = [torch.randn(tokens, width, device="cuda"), torch.randn(classes, width, device="cuda")]
        leaves[1] *= 3 / width**0.5
        work = f"`linear_cross_entropy`, {tokens:,} x {width:,} x {classes:,}"
        yield loss_contest(work, linear_cross_entropy, output_layer, leaves, classes)._replace(
            steps_in_turn=2
        )


CONTESTS: dict[str, Callable[[], Iterator[Contest]]] = {
    "sampler": samplers,
    "softmax": partial(losses, vocab_parallel_cross_entropy, cross_entropy),
    "margin": partial(losses, margin_cross_entropy, arcface),
    "layer": layers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=CONTESTS, action="append", help="run these contests, not all")
    chosen = parser.parse_args().only or CONTESTS
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Work | Fastest peer | Peer, ms | ringops, ms | Speed-up | Peer, MiB | ringops, MiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in chosen:
        for contest in CONTESTS[name]():
            print(contest.row(), flush=True)


if __name__ == "__main__":
    main()
