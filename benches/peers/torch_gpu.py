#!/usr/bin/env python3
"""Times the class sampler and the fused losses beside PyTorch on one GPU, and prints a Markdown table.

Both sides are timed by the wall clock around calls that wait for the GPU, on random data.
"""

import argparse
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean, median

import torch
from torch import Tensor

# Classes, samples and labels.
SAMPLER_SIZES = [(10**5, 10**4, 512), (10**6, 10**5, 4096), (10**7, 10**6, 8192), (10**8, 10**7, 32768)]
# Rows, classes and dtype.
LOSS_SHAPES = [(4096, 131_072, "bfloat16"), (512, 1_000_003, "float16"), (8192, 32_000, "float32")]
WARM_UP_CALLS = 5
TIMED_CALLS = 31
# The defaults of `margin_cross_entropy`.
ANGLE_MARGIN = 0.5
SCALE = 64.0


@dataclass(frozen=True)
class Comparison:
    work: str
    torch_us: float
    # A line of `ringops bench --json`.
    ours: dict[str, float]

    @property
    def speedup(self) -> float:
        return self.torch_us / self.ours["time_us"]

    def __str__(self) -> str:
        share = f"{self.ours['share_of_copy']:.0%}" if "share_of_copy" in self.ours else ""
        times = f"{self.torch_us:,.0f} | {self.ours['time_us']:,.1f}"
        return f"| {self.work} | {times} | {self.speedup:.2f}x | {share} |"


def time_torch(work: Callable[[], object]) -> float:
    def once() -> int:
        start = time.perf_counter_ns()
        work()
        torch.cuda.synchronize()
        return time.perf_counter_ns() - start

    return median([once() for _ in range(WARM_UP_CALLS + TIMED_CALLS)][WARM_UP_CALLS:]) / 1e3


def time_ringops(binary: str, subject: str, **options: object) -> dict[str, float]:
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    output = subprocess.check_output([binary, "bench", subject, "--device=cuda", "--json", *arguments])
    row: dict[str, float] = json.loads(output)
    return row


def partial_fc(labels: Tensor, classes: int, samples: int) -> tuple[Tensor, Tensor]:
    """Every class draws a score, the batch's own classes outscore all, and the best are kept."""
    scores = torch.rand(classes, device=labels.device)
    scores[torch.unique(labels)] = torch.inf
    kept, _ = torch.sort(torch.topk(scores, samples).indices)
    return kept, torch.searchsorted(kept, labels)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.float(), labels)


def arcface(cosines: Tensor, labels: Tensor) -> Tensor:
    columns = labels.unsqueeze(1)
    angles = torch.gather(cosines, 1, columns).float().acos() + ANGLE_MARGIN
    bent = torch.scatter(cosines, 1, columns, angles.cos().to(cosines.dtype))
    return cross_entropy(SCALE * bent.float(), labels)


def gradient(loss: Callable[[Tensor, Tensor], Tensor], logits: Tensor, labels: Tensor) -> Tensor:
    return torch.autograd.grad(loss(logits, labels), logits)[0]


def compare_samplers(binary: str) -> Iterator[Comparison]:
    for classes, samples, batch in SAMPLER_SIZES:
        labels = torch.randint(classes, [batch], device="cuda")
        yield Comparison(
            f"`class_center_sample`, {samples:,} of {classes:,} classes, {batch:,} labels",
            time_torch(partial(partial_fc, labels, classes, samples)),
            time_ringops(
                binary, "class_center_sample", num_classes=classes, num_samples=samples, batch=batch
            ),
        )


def compare_losses(binary: str) -> Iterator[Comparison]:
    for name, loss in {
        "margin_cross_entropy": arcface,
        "c_softmax_with_cross_entropy": cross_entropy,
    }.items():
        compiled = torch.compile(loss, dynamic=False)
        for rows, classes, dtype in LOSS_SHAPES:
            logits = torch.empty(rows, classes, dtype=getattr(torch, dtype), device="cuda").uniform_(
                -0.9, 0.9
            )
            labels = torch.randint(classes, [rows], device="cuda")
            yield Comparison(
                f"`{name}`, {rows:,} x {classes:,} {dtype}",
                time_torch(partial(gradient, compiled, logits.requires_grad_(), labels)),
                time_ringops(binary, name, rows=rows, num_classes=classes, dtype=dtype),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ringops", default="target/release/ringops", help="a release build of the command")
    binary = parser.parse_args().ringops

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Work | torch, µs | ringops, µs | Speed-up | Of a copy's bandwidth |\n|---|--:|--:|--:|--:|")
    samplers = list(compare_samplers(binary))
    print(*samplers, sep="\n", flush=True)
    for comparison in compare_losses(binary):
        print(comparison, flush=True)
    print(f"\nThe sampler's geometric mean: {geometric_mean(each.speedup for each in samplers):.1f}x")


if __name__ == "__main__":
    main()
