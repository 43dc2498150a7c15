"""PartialFC and its optimiser, against the unsharded model in plain torch."""

import copy
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from ringops import InvalidError, MismatchError
from ringops.torch import PartialFC, SparseSGD

from .rig import COMBINED, close, head_loss

# A prime, so that shards differ in size.
CLASSES, WIDTH = 211, 12


def draw_centres(dtype=torch.float64, width=WIDTH):
    return torch.randn(CLASSES, width, dtype=dtype).requires_grad_()


def loss_of(rig, head, features, labels):
    return head(rig.own(features), rig.own(labels))


def check_loss_and_gradients(rig):
    """At the least rate, the positives outnumber the samples."""
    for rate, width in product([1.0, 0.6, 0.01], [WIDTH, 131]):
        centres, (features, labels) = draw_centres(width=width), rig.batch(CLASSES, width)
        head = rig.head(centres.detach(), sample_rate=rate, **COMBINED)
        own = rig.own(features).T.contiguous().T.requires_grad_()
        loss = head(own, rig.own(labels).to(torch.int32 if rig.rank == 0 else torch.int64))
        loss.backward()
        rows = None if rate == 1 else rig.sampled(head)
        if rate == 0.6:
            assert len(rows) == rig.size * round(rate * (CLASSES // rig.size))
        wanted = head_loss(features.requires_grad_(), centres, labels, rows, COMBINED)
        wanted.backward()
        close(loss, wanted)
        close(rig.whole(head, head.weight.grad.to_dense()), centres.grad)
        close(own.grad, rig.size * rig.own(features.grad))


def check_autocast(rig):
    for dtype, tolerance in [(torch.bfloat16, 5e-2), (torch.float16, 5e-3)]:
        centres, (features, labels) = draw_centres(torch.float32), rig.batch(CLASSES, WIDTH, dtype)
        head, own = rig.head(centres.detach(), sample_rate=0.5), rig.own(features).requires_grad_()
        with torch.autocast(rig.device.type, dtype):
            loss = head(own, rig.own(labels))
        loss.backward()
        features = features.float().requires_grad_()
        wanted = head_loss(features, centres, labels, rig.sampled(head))
        wanted.backward()
        assert loss.dtype == head.weight.grad.dtype == torch.float32
        close(loss, wanted, tolerance / 10)
        close(rig.whole(head, head.weight.grad.to_dense()), centres.grad, tolerance)
        close(own.grad, rig.size * rig.own(features.grad), tolerance)


def check_training_with_a_backbone(rig):
    """With DDP, a schedule, and gradients accumulated over two batches whose samples overlap."""
    for rate, momentum, nesterov in [(1.0, 0.9, False), (0.4, 0.9, False), (0.4, 0.5, True), (0.4, 0, False)]:
        plain, centres = nn.Linear(7, WIDTH, dtype=torch.float64), draw_centres()
        backbone, head = copy.deepcopy(plain).to(rig.device), rig.head(centres.detach(), sample_rate=rate)
        backbone = DistributedDataParallel(backbone, process_group=rig.group) if rig.size > 1 else backbone
        options = {"lr": 0.1, "momentum": momentum, "weight_decay": 0.01, "nesterov": nesterov}
        ours = SparseSGD([*backbone.parameters(), head.weight], **options)
        theirs = torch.optim.SGD([*plain.parameters(), centres], **options)
        schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.7) for each in (ours, theirs)]
        velocity = theirs.state[centres]["momentum_buffer"] = torch.zeros_like(centres)
        for step in range(3):
            idle = torch.full([CLASSES], rate < 1)
            for _ in range(2):
                inputs, labels = rig.batch(CLASSES, 7)
                # The sample shows only in the gradient of one batch.
                earlier, head.weight.grad = head.weight.grad, None
                head(backbone(rig.own(inputs)), rig.own(labels)).backward()
                rows = None if rate == 1 else rig.sampled(head)
                if earlier is not None:
                    head.weight.grad += earlier
                head_loss(plain(inputs), centres, labels, rows).backward()
                idle[rows] = False
            kept = centres.detach()[idle], velocity[idle]
            for optimizer, schedule in zip((ours, theirs), schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad(set_to_none=step == 0 or rate < 1)
                schedule.step()
            centres.detach()[idle], velocity[idle] = kept
            assert torch.equal(rig.whole(head, head.weight)[idle], kept[0]) or step > 0
        close(rig.whole(head, head.weight), centres)
        close(next(backbone.parameters()), plain.weight)
        if momentum:
            close(rig.whole(head, ours.state[head.weight]["momentum_buffer"]), velocity)


def check_a_retained_graph_accumulates_until_a_step(rig):
    head = rig.head(draw_centres().detach(), sample_rate=0.5)
    loss = loss_of(rig, head, *rig.batch(CLASSES, WIDTH))
    loss.backward(retain_graph=True)
    once, before = head.weight.grad.to_dense(), head.weight.detach().clone()
    loss.backward(retain_graph=True)
    optimizer = SparseSGD(head.parameters(), 0.25)
    optimizer.step()
    close(head.weight, before - 0.5 * once)
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    close(head.weight, before - 0.5 * once)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def check_grad_scalers_skip_the_same_steps(rig):
    """Only rank 0's centre overflows: every example pulls it the same way, and none does so by much."""
    head = rig.head(torch.eye(WIDTH)[:6], sample_rate=0.99, margin2=0, scale=1)
    features = nn.Parameter(torch.eye(WIDTH, device=rig.device)[[9] * 32])
    optimizer = SparseSGD([features, head.weight], 0.1, momentum=0.9)
    scaler, scales = torch.amp.GradScaler(rig.device.type, init_scale=2.0**18), []
    for _ in range(3):
        assert features[0, 0] == 0
        with torch.autocast(rig.device.type, torch.float16):
            loss = head(features, features.new_zeros(32, dtype=torch.int64))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [2.0**17, 2.0**16, 2.0**16]
    close(rig.whole(head, head.weight)[0, 9], torch.tensor(0.1 * 5 / 6), 1e-2)


def check_eval_and_predict_use_every_class(rig):
    centres, (features, labels) = draw_centres().detach(), rig.batch(CLASSES, WIDTH)
    head = rig.head(centres, sample_rate=0.1).eval()
    with torch.inference_mode():
        close(loss_of(rig, head, features, labels), head_loss(features, centres, labels))
    nearest = (features @ functional.normalize(centres).T).argmax(1)
    assert torch.equal(head.train().predict(rig.own(features)), rig.own(nearest))


def check_frozen_parts(rig):
    """The head is frozen, and only rank 0's features need a gradient."""
    centres, (features, labels) = draw_centres().detach(), rig.batch(CLASSES, WIDTH)
    own = rig.own(features).requires_grad_(rig.rank == 0)
    rig.head(centres).requires_grad_(False)(own, rig.own(labels)).backward()
    head_loss(features.requires_grad_(), centres, labels).backward()
    if rig.rank == 0:
        close(own.grad, rig.size * rig.own(features.grad))


def check_no_rank_has_examples(rig):
    for rate in (1.0, 0.5):
        head, features = (
            rig.head(draw_centres().detach(), sample_rate=rate),
            torch.empty(0, WIDTH, device=rig.device),
        )
        head(features.requires_grad_(), features.new_empty(0, dtype=torch.int64)).backward()
        assert not head.weight.grad.to_dense().any()
        assert head.predict(features).shape == (0,)


def check_one_seed_on_all_ranks_gives_distinct_centres_and_a_repeatable_run(rig):
    def run():
        torch.manual_seed(5)
        head = PartialFC(WIDTH, CLASSES, sample_rate=0.5, group=rig.group, device=rig.device)
        return rig.whole(head, head.weight), loss_of(rig, head, *rig.batch(CLASSES, WIDTH)).item()

    (centres, loss), (again, loss_again) = run(), run()
    assert len(centres.unique(dim=0)) == CLASSES
    assert torch.equal(centres, again) and loss == loss_again


def check_one_bad_label_fails_all_ranks_and_leaves_the_head_usable(rig):
    for rate, bad in product([1.0, 0.9, 0.01], [-1, CLASSES]):
        head = rig.head(draw_centres().detach(), sample_rate=rate)
        features, labels = rig.batch(CLASSES, WIDTH)
        with rig.reports(InvalidError, match=f"label {bad} .*out of range: there are {CLASSES} classes"):
            loss_of(rig, head, features, labels.index_fill(0, torch.tensor(7), bad))
        assert loss_of(rig, head, features, labels).isfinite()


def across_ranks_mistakes_are_named(rig):
    odd, centres, batch = rig.rank == 1, draw_centres(torch.float32).detach(), rig.batch(CLASSES, WIDTH)
    with pytest.raises(MismatchError, match="training is True on rank 0 of the group and False on rank 1"):
        loss_of(rig, rig.head(centres).train(not odd), *batch)
    with pytest.raises(MismatchError, match=f"num_classes is {CLASSES} on rank 0"):
        loss_of(rig, rig.head(centres[odd:]), *batch)
    with (
        pytest.raises(MismatchError, match="dtype of the cosines"),
        torch.autocast(rig.device.type, enabled=odd),
    ):
        loss_of(rig, rig.head(centres), *batch)
    head = rig.head(centres[:120])
    with pytest.raises(InvalidError, match="wrap only the backbone"):
        DistributedDataParallel(head, process_group=rig.group)
    if dist.get_world_size() != rig.size:
        head.group = None
        with pytest.raises(InvalidError, match="make it after init_process_group"):
            loss_of(rig, head, *batch)
