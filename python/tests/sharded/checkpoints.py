"""Checkpoints that move between numbers of ranks."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from ringops import InvalidError, IoError, MismatchError, PeerLostError
from ringops.torch import SparseSGD

from .head import CLASSES, WIDTH, draw_centres, loss_of
from .rig import close

# Each with a sampling rate that it supports.
OPTIMIZERS = {
    "sgd": (partial(SparseSGD, momentum=0.9, weight_decay=0.01), 0.5),
    "sparse_adam": (torch.optim.SparseAdam, 0.5),
    "adamw": (torch.optim.AdamW, 1.0),
}


def step(rig, head, optimizer, batch):
    loss = loss_of(rig, head, *batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def check_centres_of_the_wrong_shape_replace_no_checkpoint(rig):
    folder, centres = rig.folder / "shape", draw_centres().detach()
    wrong, loaded = rig.head(centres), rig.head(-centres)
    wrong.save_checkpoint(folder)
    wrong.weight.data = centres.repeat(2, 1).to(rig.device)
    for call in (
        partial(loss_of, rig, wrong, *rig.batch(CLASSES, WIDTH)),
        partial(wrong.save_checkpoint, folder),
    ):
        with pytest.raises(InvalidError, match=rf"weight has the shape \[{2 * CLASSES}, {WIDTH}\]"):
            call()
    loaded.load_checkpoint(folder)
    assert torch.equal(rig.whole(loaded, loaded.weight), centres)


def move(writers, readers):
    """Saves on `writers` and loads on `readers`, which is None on the writers that are not among them."""
    for name, (make, rate) in OPTIMIZERS.items():
        torch.manual_seed(3)
        head = writers.head(draw_centres().detach(), sample_rate=rate)
        optimizer = make(head.parameters(), lr=0.05)
        for _ in range(2):
            step(writers, head, optimizer, writers.batch(CLASSES, WIDTH))
            head.save_checkpoint(writers.folder / name, optimizer)
        assert len(list((writers.folder / name).iterdir())) == writers.size + 1

        # Only the positives are sampled, so that the step does not depend on the number of ranks.
        batch = torch.randn(CLASSES // 2, WIDTH, dtype=torch.float64), torch.arange(CLASSES // 2) * 2
        next_rate = 1.0 if rate == 1 else 0.01

        def resume(rig, head, optimizer, batch=batch, next_rate=next_rate):
            rig = replace(rig)
            rig.batches = [len(part) for part in batch[1].tensor_split(rig.size)]
            head.sample_rate = next_rate
            full_loss = loss_of(rig, head.eval(), *batch)
            return full_loss, step(rig, head.train(), optimizer, batch), rig.whole(head, head.weight)

        wanted = resume(writers, head, optimizer)
        if readers is not None:
            head = readers.head(draw_centres().detach())
            optimizer = make(head.parameters(), lr=1.0)
            head.load_checkpoint(writers.folder / name, optimizer)
            for found, expected in zip(resume(readers, head, optimizer), wanted, strict=True):
                close(found, expected)


def across_ranks_a_failure_on_one_rank_fails_all_and_changes_nothing(rig):
    folder, centres = rig.folder / "failures", draw_centres().detach()
    rig.head(centres).save_checkpoint(folder)
    head, last = rig.head(2 * centres), rig.rank == rig.size - 1
    failure = partial(pytest.raises, IoError) if last else partial(pytest.raises, PeerLostError)
    with failure(match="No such file" if last else f"failed on rank {rig.size - 1}"):
        head.load_checkpoint(folder / "absent" if last else folder)
    assert torch.equal(rig.whole(head, head.weight), 2 * centres)
    with failure(match="cannot write" if last else f"failed on rank {rig.size - 1}"):
        head.save_checkpoint(folder / "partial_fc.json" if last else folder)
    with pytest.raises(IoError if rig.rank == 0 else PeerLostError, match="one folder|failed on rank 0"):
        head.save_checkpoint(folder / "elsewhere" if last else folder)
    head.load_checkpoint(folder)
    assert torch.equal(rig.whole(head, head.weight), centres)
    assert len(list(folder.glob("partial_fc*"))) == rig.size + 1
    assert not list((folder / "elsewhere").iterdir())


def across_ranks_shards_of_two_saves_are_not_mixed(rig):
    head = rig.head(draw_centres().detach())
    for name in "ab":
        head.save_checkpoint(rig.folder / name)
    with pytest.raises(MismatchError, match="checksum of the index"):
        head.load_checkpoint(rig.folder / "ab"[rig.rank == 1])


def across_ranks_another_rank_s_state_dict_is_refused(rig):
    head = rig.head(draw_centres().detach()[:120])
    head.load_state_dict(head.state_dict())
    before = head.weight.detach().clone()
    shifted = {"weight": -before, "_extra_state": head.get_extra_state() + torch.tensor([1, 1, 0])}
    with pytest.raises(InvalidError, match="use save_checkpoint and load_checkpoint"):
        head.load_state_dict(shifted)
    assert torch.equal(head.weight, before)
