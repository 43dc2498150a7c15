"""Trains a PartialFC head on scikit-learn's digits, and compares it with an unsharded full softmax.

    torchrun --nproc-per-node 2 examples/partial_fc_digits.py

Each rank has a part of every batch and of the classes, and a step trains only some of its classes.
"""

import argparse
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

from ringops.torch import PartialFC, SparseSGD

CLASSES, FEATURES = 10, 32
# With only ten classes, a larger batch would hold them all and leave nothing to sample.
BATCH, EPOCHS, SAMPLE_RATE = 8, 6, 0.6
LR, MOMENTUM = 0.02, 0.9
COSINE_MARGIN, SCALE = 0.2, 8.0


def load() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Images and labels to train on, and every third to test on."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    held_out = torch.arange(len(labels)) % 3 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def make_backbone() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, FEATURES))


def batches(examples: int) -> Iterator[Tensor]:
    order = torch.Generator().manual_seed(1)
    for _ in range(EPOCHS):
        yield from torch.split(torch.randperm(examples, generator=order), BATCH)


def train(loss_of: Callable[[Tensor], Tensor], optimizers: list[Optimizer], examples: int) -> None:
    steps = list(batches(examples))
    schedulers = [CosineAnnealingLR(optimizer, len(steps)) for optimizer in optimizers]
    for batch in steps:
        torch.autograd.backward(loss_of(batch))
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()


def own_part(tensor: Tensor) -> Tensor:
    return tensor.tensor_split(dist.get_world_size())[dist.get_rank()]


def sharded_accuracy() -> float:
    (images, labels), (test_images, test_labels) = load()
    backbone = DistributedDataParallel(make_backbone())
    head = PartialFC(
        FEATURES, CLASSES, sample_rate=SAMPLE_RATE, margin2=0, margin3=COSINE_MARGIN, scale=SCALE
    )
    train(
        lambda batch: head(backbone(images[own_part(batch)]), labels[own_part(batch)]),
        [SGD(backbone.parameters(), LR, MOMENTUM), SparseSGD(head.parameters(), LR, momentum=MOMENTUM)],
        len(labels),
    )
    right = (head.predict(backbone.module(own_part(test_images))) == own_part(test_labels)).sum()
    dist.all_reduce(right)
    return int(right) / len(test_labels)


def unsharded_accuracy() -> float:
    """The same model in plain torch, with every class in every step."""
    (images, labels), (test_images, test_labels) = load()
    backbone, centres = make_backbone(), nn.Parameter(0.01 * torch.randn(CLASSES, FEATURES))

    def cosines(images: Tensor) -> Tensor:
        return functional.normalize(backbone(images)) @ functional.normalize(centres).T

    def loss_of(batch: Tensor) -> Tensor:
        margins = COSINE_MARGIN * functional.one_hot(labels[batch], CLASSES)
        return functional.cross_entropy(SCALE * (cosines(images[batch]) - margins), labels[batch])

    train(loss_of, [SGD([*backbone.parameters(), centres], LR, MOMENTUM)], len(labels))
    return float((cosines(test_images).argmax(1) == test_labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="ringops", help="of torch.distributed, such as gloo")
    dist.init_process_group(parser.parse_args().backend)
    accuracy = sharded_accuracy()
    if dist.get_rank() == 0:
        print(f"PartialFC on {dist.get_world_size()} ranks: {accuracy:.1%}")
        print(f"Full softmax on one: {unsharded_accuracy():.1%}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
