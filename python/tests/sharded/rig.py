"""One rank's view of a check. All ranks draw the same whole problem, and each takes its share of it."""

from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from ringops import MismatchError
from ringops.torch import PartialFC, vocab_parallel_cross_entropy
from ringops.torch._peers import Peers

ARCFACE = {"margin1": 1.0, "margin2": 0.5, "margin3": 0.0, "scale": 16.0}
COMBINED = {"margin1": 1.2, "margin2": 0.2, "margin3": 0.1, "scale": 9.0}


@dataclass
class Rig:
    device: torch.device
    folder: Path
    group: dist.ProcessGroup | None = None

    def __post_init__(self):
        alone = not dist.is_initialized()
        self.rank = 0 if alone else dist.get_rank(self.group)
        self.size = 1 if alone else dist.get_world_size(self.group)
        self.batches = [32, 3, 0, 5][: self.size]

    def own(self, tensor, lengths=None, dim=0):
        """This rank's part, on its device: by default, of a batch."""
        return tensor.detach().split(lengths or self.batches, dim)[self.rank].to(self.device, copy=True)

    def batch(self, classes, width, dtype=torch.float64):
        return torch.randn(sum(self.batches), width, dtype=dtype), torch.randint(classes, [sum(self.batches)])

    def head(self, centres, **options):
        options = ARCFACE | options | {"group": self.group, "device": self.device, "dtype": centres.dtype}
        head = PartialFC(centres.shape[1], len(centres), **options)
        head.weight.detach().copy_(centres[head.classes])
        return head

    def whole(self, head, shard):
        """All ranks' rows of a tensor that is sharded as the head's weight is, on the CPU."""
        whole = shard.new_zeros(head.num_classes, *shard.shape[1:])
        whole[head.classes] = shard.detach()
        if self.size > 1:
            dist.all_reduce(whole, group=self.group)
        return whole.cpu()

    @contextmanager
    def reports(self, error, match):
        """A fault in the data. A GPU's is raised at the latest by the first call after a wait."""
        with pytest.raises(error, match=match):
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize()
                logits = torch.zeros(1, 1, device=self.device)
                vocab_parallel_cross_entropy(logits, logits[0].long(), group=self.group)

    def end(self, check):
        """Waits until all ranks have left the check, so that a failure on one cannot spill into the next.

        A rank that is still in it gets a `MismatchError` from each of its calls.
        """
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        for _ in range(100):
            with suppress(MismatchError):
                return Peers(self.group, self.device).agree(f"the end of {check}", {})
        pytest.fail(f"the other ranks do not leave {check}")

    def sampled(self, head):
        """The classes that have a gradient on any rank."""
        rows = head.weight.grad._indices()[0]
        return self.whole(head, torch.bincount(rows, minlength=len(head.classes))).nonzero()[:, 0]


def close(found, wanted, tolerance=1e-9):
    """Compares within a share of the largest wanted value."""
    found, wanted = found.detach().cpu().double(), wanted.detach().cpu().double()
    largest = float(wanted.nan_to_num().abs().max()) if wanted.numel() else 0
    torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance * largest, equal_nan=True)


def margin_loss(cosines, labels, margin1, margin2, margin3, scale, reduction="mean"):
    bent = (margin1 * cosines.gather(1, labels[:, None]).acos() + margin2).cos() - margin3
    logits = scale * cosines.scatter(1, labels[:, None], bent)
    return functional.cross_entropy(logits, labels, reduction=reduction)


def head_loss(features, centres, labels, rows=None, margin=ARCFACE):
    """The unsharded loss in plain torch, over the classes in `rows`, which ascend."""
    if rows is not None:
        centres, labels = centres[rows], torch.searchsorted(rows, labels)
    return margin_loss(functional.normalize(features) @ functional.normalize(centres).T, labels, **margin)
