#!/usr/bin/env python3
"""Times a whole PartialFC step beside plain PyTorch on one GPU, and prints the rows of a Markdown table.

A step is the forward pass under bfloat16 autocast, the backward pass, and SGD with momentum and weight
decay. Every contestant starts from the same centres. The losses of both methods must agree at rate 1.
"""

import argparse
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor
from torch.nn import functional

from ringops.torch import PartialFC, SparseSGD

ANGLE_MARGIN, SCALE = 0.5, 64.0
LR, MOMENTUM, WEIGHT_DECAY = 0.1, 0.9, 5e-4
WARM_UP_STEPS, ROUNDS, STEPS_PER_ROUND = 5, 51, 10

# Takes features and labels, and returns the loss.
Step = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Problem:
    classes: int
    rate: float
    features: int
    batch: int
    device: torch.device

    def draw_centres(self, centres: Tensor) -> Tensor:
        return centres.normal_(std=0.01, generator=torch.Generator(self.device).manual_seed(0))

    def batches(self, count: int) -> list[tuple[Tensor, Tensor]]:
        torch.manual_seed(1)
        with self.device:
            return [
                (torch.randn(self.batch, self.features), torch.randint(self.classes, [self.batch]))
                for _ in range(count)
            ]


def ringops_step(problem: Problem) -> Step:
    head = PartialFC(problem.features, problem.classes, sample_rate=problem.rate, device=problem.device)
    problem.draw_centres(head.weight.detach())
    optimizer = SparseSGD(head.parameters(), LR, momentum=MOMENTUM, weight_decay=WEIGHT_DECAY)

    def step(features: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(problem.device.type, torch.bfloat16):
            loss: Tensor = head(features, labels)
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def arcface(features: Tensor, centres: Tensor, labels: Tensor) -> Tensor:
    """Only the labels' cosines are bent, in place, and the logits are widened only inside the softmax."""
    with torch.autocast(features.device.type, torch.bfloat16):
        units, centres = functional.normalize(features), functional.normalize(centres)
        logits = functional.linear(SCALE * units, centres)
        places = torch.arange(len(labels), device=labels.device), labels
        angles = (logits[places].float() / SCALE).clamp(-0.9999, 0.9999).acos()
        logits[places] = (SCALE * (angles + ANGLE_MARGIN).cos()).to(logits.dtype)
        return functional.cross_entropy(logits, labels)


def update(weight: Tensor, velocity: Tensor, rows: Tensor, centres: Tensor, grad: Tensor) -> None:
    speed = grad.add_(centres, alpha=WEIGHT_DECAY).add_(velocity.index_select(0, rows), alpha=MOMENTUM)
    velocity.index_copy_(0, rows, speed)
    weight.index_copy_(0, rows, centres.sub_(speed, alpha=LR))


def torch_step(problem: Problem, compiled: bool) -> Step:
    """The same method. It touches only the sampled rows too, and never makes the host wait for the GPU."""
    weight = problem.draw_centres(torch.empty(problem.classes, problem.features, device=problem.device))
    velocity, samples = torch.zeros_like(weight), round(problem.rate * problem.classes)
    loss_of = torch.compile(arcface, dynamic=False) if compiled else arcface
    apply = torch.compile(update, dynamic=False) if compiled else update

    def step(features: Tensor, labels: Tensor) -> Tensor:
        scores = torch.rand(problem.classes, device=problem.device).index_fill_(0, labels, 2.0)
        rows = scores.topk(samples, sorted=False).indices.sort().values
        centres = weight.index_select(0, rows).requires_grad_()
        loss = loss_of(features, centres, torch.searchsorted(rows, labels))
        torch.autograd.backward(loss)
        assert centres.grad is not None
        apply(weight, velocity, rows, centres.detach(), centres.grad)
        return loss

    return step


def run(step: Step, batches: list[tuple[Tensor, Tensor]]) -> list[float]:
    losses = [step(features.detach().requires_grad_(), labels).detach() for features, labels in batches]
    return list(torch.stack(losses).tolist())


def check(makers: list[Callable[[Problem], Step]], device: torch.device) -> None:
    """The losses of repeated steps on one batch depend on every part of the step."""
    problem = Problem(classes=512, rate=1.0, features=64, batch=256, device=device)
    first, *others = (run(make(problem), problem.batches(1) * 4) for make in makers)
    for losses in others:
        torch.testing.assert_close(losses, first, rtol=0.02, atol=0)


def taken_outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return int(total - free - torch.cuda.memory_reserved())


def measure(make: Callable[[Problem], Step], problem: Problem) -> tuple[float, int]:
    """The seconds of a step, and the most bytes that torch's allocator has given out."""
    gc.collect()
    torch.cuda.empty_cache()
    step, batches, seconds = make(problem), problem.batches(STEPS_PER_ROUND), []
    run(step, batches[:WARM_UP_STEPS])
    torch.cuda.reset_peak_memory_stats()
    for _ in range(ROUNDS):
        start = time.perf_counter()
        run(step, batches)
        seconds.append((time.perf_counter() - start) / len(batches))
    return median(seconds), torch.cuda.max_memory_allocated()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, default=2_000_000)
    parser.add_argument("--rate", type=float, default=0.1)
    parser.add_argument("--features", type=int, default=512)
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out, to start sooner")
    options = parser.parse_args()
    device = torch.device("cuda", 0)
    problem = Problem(options.classes, options.rate, options.features, options.batch, device)

    eager = partial(torch_step, compiled=False)
    results = {"torch": measure(eager, problem)}
    # Whatever the driver takes from here on counts against ringops, even for torch's own kernels.
    outside = taken_outside_torch()
    seconds, peak = measure(ringops_step, problem)
    ours = seconds, peak + taken_outside_torch() - outside
    check([eager, ringops_step], device)
    if not options.no_compile:
        results["torch.compile"] = measure(partial(torch_step, compiled=True), problem)
    results["ringops"] = ours

    state = 2 * problem.classes * problem.features * torch.float32.itemsize
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {problem}\n")
    print("| | Step, ms | Times ringops's | Peak memory, MiB | Beyond centres and momentum |")
    print("|---|--:|--:|--:|--:|")
    for name, (seconds, peak) in results.items():
        memory = f"{peak / 2**20:,.0f} | {(peak - state) / 2**20:,.0f}"
        print(f"| {name} | {seconds * 1e3:.2f} | {seconds / ours[0]:.2f}x | {memory} |")


if __name__ == "__main__":
    main()
