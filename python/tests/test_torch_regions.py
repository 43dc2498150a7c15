"""Whether two views share memory, against marking their bytes."""

import random

import torch

from ringops.torch._regions import RegionIndex, region_of


def random_view(chance, memory):
    typed = memory.view(chance.choice([torch.uint8, torch.int16, torch.int32]))
    axes = range(chance.randrange(4))
    shape, strides = [chance.randrange(4) for _ in axes], [chance.choice([0, 1, 2, 3, 6, 12]) for _ in axes]
    return typed.as_strided(shape, strides, chance.randrange(12))


def test_overlap_is_exact():
    chance, memory, shared = random.Random(0), torch.zeros(512, dtype=torch.uint8), 0
    for _ in range(5000):
        first, second = random_view(chance, memory), random_view(chance, memory)
        memory.zero_()
        first.fill_(-1 if first.dtype.is_signed else 255)
        index = RegionIndex()
        index.add(region_of(first), 7)
        shared += (expected := bool(second.any()))
        assert list(index.overlapping(region_of(second))) == [7] * expected, (first.stride(), second.stride())
    assert 300 < shared < 4500
