"""The sampler and the two losses, against plain torch on the whole problem."""

from functools import partial
from itertools import product
from unittest import mock

import pytest
import torch
from torch.nn import functional

from ringops import InvalidError, MismatchError, PeerLostError
from ringops.torch import (
    SparseSGD,
    _kernels,
    class_center_sample,
    margin_cross_entropy,
    vocab_parallel_cross_entropy,
)

from .rig import COMBINED, close, margin_loss

TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def widths(rig):
    return [37, 9, 150, 20][: rig.size]


def compare(rig, ours, theirs, dtype, shares=None):
    shares = shares or widths(rig)
    whole = torch.empty(2, 6, sum(shares)).uniform_(-0.9, 0.9).to(dtype).double().requires_grad_()
    labels = torch.randint(sum(shares), [2, 6])
    labels[0, :2] = 3
    # Transposed, so that it is not contiguous.
    stored = rig.own(whole, shares, 2).to(dtype).transpose(0, 2).contiguous().requires_grad_()
    for reduction, label_dtype in [("mean", torch.int64), ("sum", torch.int32), ("none", torch.int64)]:
        given = labels.to(rig.device, label_dtype)
        given = given[..., None] if reduction == "sum" else given
        found = ours(stored.transpose(0, 2), given, group=rig.group, reduction=reduction)
        wanted = theirs(whole.flatten(0, 1), labels.flatten(), reduction=reduction)
        wanted = wanted.view(labels.shape) if reduction == "none" else wanted
        assert found.dtype == torch.promote_types(dtype, torch.float32)
        close(found, wanted, TOLERANCES[found.dtype])
        weights = torch.rand_like(wanted) + 1
        (wanted_grad,) = torch.autograd.grad(wanted, whole, weights)
        for _ in range(2):
            (grad,) = torch.autograd.grad(found, stored, weights.to(found), retain_graph=True)
            close(grad.transpose(0, 2), rig.own(wanted_grad, shares, 2), TOLERANCES[dtype])


def check_margin_cross_entropy(rig):
    for dtype in TOLERANCES:
        compare(rig, partial(margin_cross_entropy, **COMBINED), partial(margin_loss, **COMBINED), dtype)


def check_vocab_parallel_cross_entropy(rig):
    for dtype, ignored in product(TOLERANCES, [-100, 3]):
        losses = (vocab_parallel_cross_entropy, functional.cross_entropy)
        compare(rig, *(partial(loss, ignore_index=ignored) for loss in losses), dtype)
    some_have_none = [5, 0, 2, 0][: rig.size]
    compare(rig, vocab_parallel_cross_entropy, functional.cross_entropy, torch.float64, some_have_none)


def check_lazily_negated_tensors(rig):
    def lazily(tensor):
        return tensor.neg()._neg_view()

    def loss(logits, labels, **options):
        losses = vocab_parallel_cross_entropy(lazily(logits.contiguous()), lazily(labels), **options)
        losses.register_hook(lazily)
        return losses

    compare(rig, loss, functional.cross_entropy, torch.float64)
    table = torch.ones(3, 2, device=rig.device)._neg_view()
    table.grad = torch.ones_like(table).to_sparse(1)
    with pytest.raises(InvalidError, match="negated view"):
        SparseSGD([table], lr=0.1).step()


def check_batches_with_nothing_to_learn(rig):
    for rows in (0, 3):
        logits = torch.randn(rows, 5, device=rig.device, requires_grad=True)
        labels = torch.full([rows], -100, device=rig.device)
        assert vocab_parallel_cross_entropy(logits, labels, group=rig.group, reduction="sum") == 0
        mean = vocab_parallel_cross_entropy(logits, labels, group=rig.group)
        mean.backward()
        assert mean.isnan() and not logits.grad.any()


def check_class_center_sample(rig):
    shares = widths(rig)
    starts = [sum(shares[:rank]) for rank in range(rig.size)]
    for batch, dtype in product([0, 4, 200], [torch.int32, torch.int64]):
        labels = torch.randint(sum(shares), [batch], dtype=dtype)
        remapped, sampled = class_center_sample(labels.to(rig.device), shares[rig.rank], 6, group=rig.group)
        assert remapped.dtype == sampled.dtype == dtype
        positives = [
            sorted({label - start for label in labels.tolist() if 0 <= label - start < share})
            for start, share in zip(starts, shares, strict=True)
        ]
        own, sampled = positives[rig.rank], sampled.tolist()
        assert sampled[: len(own)] == own
        assert len(sampled) == len(set(sampled) & set(range(shares[rig.rank]))) == max(len(own), 6)
        joined = []
        for start, found in zip(starts, positives, strict=True):
            joined += [start + each for each in found] + [None] * (6 - len(found))
        assert [joined[index] for index in remapped.tolist()] == labels.tolist()


def check_seeds(rig):
    def draw(torch_seed, seed=None):
        torch.manual_seed(torch_seed)
        labels = torch.tensor([1], device=rig.device)
        return class_center_sample(labels, 1000, 20, group=rig.group, seed=seed)[1].tolist()

    assert draw(1) == draw(1) != draw(2)
    assert draw(1, seed=-7) == draw(2, seed=-7) != draw(1, seed=8)


def check_labels_out_of_range_leave_the_functions_usable(rig):
    logits, total = torch.zeros(2, 5, device=rig.device), 5 * rig.size
    calls = [partial(loss, logits) for loss in (margin_cross_entropy, vocab_parallel_cross_entropy)]
    for call, bad in product(
        [*calls, partial(class_center_sample, num_classes=5, num_samples=1)], [-1, total]
    ):
        with rig.reports(InvalidError, match=f"label {bad} .*out of range: there are {total} classes"):
            call(torch.tensor([0, bad], device=rig.device), group=rig.group)
        call(torch.tensor([0, total - 1], device=rig.device), group=rig.group)


def check_all_ranks_refuse_more_samples_than_one_has_classes(rig):
    labels, least = torch.tensor([0], device=rig.device), min(widths(rig))
    with pytest.raises(InvalidError, match=rf"from 1 to num_classes \({least}\)"):
        class_center_sample(labels, widths(rig)[rig.rank], least + 1, group=rig.group)


def across_ranks_a_fault_that_one_rank_finds_while_it_samples_fails_all(rig):
    """As a GPU's would, from an earlier call that this rank made alone."""
    odd, labels = rig.rank == 1, torch.tensor([0, 1], device=rig.device)
    with (
        mock.patch.object(_kernels, "raise_fault", side_effect=InvalidError("label 9") if odd else None),
        pytest.raises(InvalidError if odd else PeerLostError, match="label 9" if odd else "on rank 1"),
    ):
        class_center_sample(labels, 4, 1, group=rig.group)
    assert class_center_sample(labels, 4, 1, group=rig.group)[0].tolist() == [0, 1]


def across_ranks_disagreements_are_named(rig):
    odd = int(rig.rank == 1)

    def loss(labels, call=vocab_parallel_cross_entropy, **options):
        logits, labels = (
            torch.zeros(len(labels), 4, device=rig.device),
            torch.tensor(labels, device=rig.device),
        )
        call(logits, labels, group=rig.group, **options)

    def sample(labels, samples):
        class_center_sample(torch.tensor(labels, device=rig.device), 4, samples, group=rig.group)

    for message, call in {
        "number of labels is 1 on rank 0 of the group and 2 on rank 1": lambda: loss([0] * (1 + odd)),
        "labels of ranks 0 and 1 .* differ in row 1": lambda: loss([0, odd]),
        "ignore_index is 0 on rank 0": lambda: loss([2], ignore_index=odd),
        r"0.0, 1.0\] on rank 0": lambda: loss([2], margin_cross_entropy, scale=1 + odd),
        "calls class_center_sample, and rank 1 vocab": lambda: loss([0]) if odd else sample([0], 1),
        "num_samples is 1 on rank 0": lambda: sample([0], 1 + odd),
        "ranks 0 and 1 .* have different labels": lambda: sample([odd], 1),
        "there are 1 labels on rank 0 of the group": lambda: sample([0] * (1 + odd), 1),
    }.items():
        with rig.reports(MismatchError, match=message):
            call()
