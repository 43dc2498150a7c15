"""A classifier head whose classes are sharded across ranks, and sampled in each step."""

import copy
import operator
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from .._errors import InvalidError
from . import _checkpoint, _heads, _optimizers, _wrappers
from ._arguments import checked_labels, checked_margin, is_dtensor, margin_loss
from ._cosines import cosines
from ._gradient import watch_gradient
from ._kernels import untraced
from ._logit_loss import agreed_cross_entropy
from ._peers import Peers
from ._sharded import autocast_dtype, draw_seed, sample

INITIAL_DEVIATION = 0.01
# A GPU's fastest matrix products need sizes that are multiples of this. Small samples are left as they are.
ALIGNMENT = 8
LEAST_ALIGNED = 1024


class PartialFC(nn.Module):
    """A cosine classifier and its margin loss, for more classes than one device can train.

    Each rank of `group` holds the centres of the classes in `classes`, as `weight`. A training step
    uses the batch's own classes and random others, `sample_rate` of them in all. The gradient of
    `weight` is then sparse, so train it with `SparseSGD` or `torch.optim.SparseAdam`. The margins and
    `scale` are those of `margin_cross_entropy`. They and `sample_rate` are attributes that may change
    between steps. `weight` is float32 or float64.

    Each rank samples `sample_rate` of the smallest share. From 1,024 on, that count is rounded down to a
    multiple of 8, which the fastest matrix products need. If all ranks' batches have more of its classes
    than that, it takes them all, and in `eval()` mode it uses every class. `torch.manual_seed` repeats a
    run, and ranks draw differently even if all have one seed.

    Under `torch.autocast` the cosines have 16 bits, while the normalisation, the softmax's sums and the
    loss keep at least 32. With `GradScaler`, an overflow in one rank's centres also makes every rank's
    feature gradient NaN, so all skip the backbone's step and keep one scale.

    Make it after `init_process_group`, and keep it out of FSDP. All ranks of the group call its
    methods together.
    """

    weight: nn.Parameter
    classes: range

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        sample_rate: float = 1.0,
        margin1: float = 1.0,
        margin2: float = 0.5,
        margin3: float = 0.0,
        scale: float = 64.0,
        group: ProcessGroup | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.num_classes = operator.index(in_features), operator.index(num_classes)
        self.sample_rate, self.group = sample_rate, group
        self.margin1, self.margin2, self.margin3, self.scale = checked_margin(
            margin1, margin2, margin3, scale
        )
        peers = Peers(group, torch.device("cpu"))
        if in_features < 1:
            raise InvalidError(f"in_features is {in_features}, and must be at least 1")
        if num_classes < peers.size:
            raise InvalidError(f"num_classes is {num_classes}, and each of {peers.size} ranks needs a class")
        self._rank, self._ranks = peers.rank, peers.size
        self._num_samples()
        self.classes = _heads.share(self.num_classes, peers.rank, peers.size)
        self.weight = nn.Parameter(torch.empty(len(self.classes), in_features, device=device, dtype=dtype))
        self.reset_parameters()
        self._enlist()

    def _enlist(self) -> None:
        self._has_trained = False
        _heads.heads.add(self)
        _optimizers.watch_all_optimizers()
        _wrappers.watch_all_wrappers()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._enlist()

    def __deepcopy__(self, memo: dict[int, Any]) -> "PartialFC":
        # The copy shares the group.
        memo[id(self.group)] = self.group
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__dict__ | {"_compiled_call_impl": None}, memo))
        return twin

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and is_dtensor(value) and self._ranks > 1:
            _wrappers.refuse_fsdp()
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Draws the centres anew. They differ between ranks even if all have torch's same seed."""
        if not self.weight.is_meta:
            generator = torch.Generator(self.weight.device).manual_seed(draw_seed() + self._rank)
            nn.init.normal_(self.weight, std=INITIAL_DEVIATION, generator=generator)

    @untraced
    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """The mean loss over all ranks' examples, the same on each rank. A rank may have any number, or none.

        The gradient of `weight` is that of this loss. The gradient of `features` is that times the
        number of ranks, so that DDP's average gives the backbone the gradient of this loss too.
        Accumulation and `retain_graph` work as usual.
        """
        peers = self._peers()
        loss = margin_loss(self.margin1, self.margin2, self.margin3, self.scale, "mean")
        num_samples = self._num_samples() if self.training else None
        settings: dict[str, object] = {
            "training": self.training,
            "the number of samples": num_samples,
            "[margin1, margin2, margin3, scale]": loss.kind,
            "torch.is_grad_enabled()": torch.is_grad_enabled(),
        }
        labels = checked_labels(labels, features.shape[:1], self.weight.device).view(-1)
        features, dtype, batches = self._meet("PartialFC.forward", settings, features, peers)
        watch_gradient(self, is_sparse=num_samples is not None)
        labels, rows = peers.join(labels.long(), batches), None
        if num_samples is not None:
            labels, rows = sample(labels, len(self.classes), num_samples, None, peers)
        logits = cosines(features, self.weight, rows, dtype, batches, peers)
        mean: Tensor = agreed_cross_entropy(logits, labels, loss, peers)
        return mean

    @untraced
    @torch.no_grad()
    def predict(self, features: Tensor) -> Tensor:
        """For each of this rank's examples, the class whose centre is nearest, among all ranks' classes."""
        peers = self._peers()
        features, dtype, batches = self._meet("PartialFC.predict", {}, features, peers)
        nearness, nearest = cosines(features, self.weight, None, dtype, batches, peers).max(1)
        winners = peers.gather(nearness).argmax(0, keepdim=True)
        classes = peers.gather(nearest + self.classes.start).gather(0, winners)[0]
        return peers.own_rows(classes, batches)

    def save_checkpoint(self, folder: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Writes all ranks' centres, and what `optimizer` holds for them, to a folder that all ranks see.

        The format, version 1, is a file for each rank and the index `partial_fc.json`, with these keys:

            format, version: "ringops.PartialFC" and 1.
            num_classes, in_features: The shape of all centres together.
            optimizer: null, or `type` (the class's name) and `settings` (the parameter group).
            shards: In order of class: `file`, and the classes from `start` up to `stop` that it holds.
            checksum: Optional. The SHA-256 of the other keys, as JSON with sorted keys and no spaces.

        `torch.load(file, weights_only=True)` gives `{"weight": centres, "state": {name: value}}`. A value of
        the state is a tensor with the shape of the centres, or else a scalar that holds for all classes.
        """
        _checkpoint.save(Path(folder), self._shard(), optimizer, self._peers())

    def load_checkpoint(self, folder: str | os.PathLike[str], optimizer: Optimizer | None = None) -> None:
        """Reads this rank's classes from a checkpoint that any number of ranks wrote."""
        _checkpoint.load(Path(folder), self._shard(), optimizer, self._peers())

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.classes.start, self.classes.stop, self.num_classes], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        start, stop, num_classes = state.tolist()
        if (range(start, stop), num_classes) != (self.classes, self.num_classes):
            raise InvalidError(
                f"the state dict has {range(start, stop)} of {num_classes} classes, and this rank needs "
                f"{self.classes} of {self.num_classes}; use save_checkpoint and load_checkpoint"
            )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (key := f"{prefix}weight") in destination:
            destination[key] = _heads.for_state_dict(self, destination[key])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        weight, state = state_dict.get(f"{prefix}weight"), state_dict.get(f"{prefix}_extra_state")
        is_this_head = state is None or int(state[2]) == self.num_classes
        own = None
        if is_this_head and isinstance(weight, Tensor) and not is_dtensor(self.weight):
            own = _heads.from_state_dict(self, weight)
        if own is not None:
            # With all classes there, it does not matter which rank's range was stored beside them.
            state_dict[f"{prefix}weight"], state_dict[f"{prefix}_extra_state"] = own, self.get_extra_state()
        elif state is not None:
            # Torch would check only after it has overwritten the centres.
            self.set_extra_state(state)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        names = "in_features num_classes classes sample_rate margin1 margin2 margin3 scale"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names.split())

    def _shard(self) -> _checkpoint.Shard:
        return _checkpoint.Shard(self.weight, self.classes, self.num_classes, self.in_features)

    def _peers(self) -> Peers:
        peers = Peers(self.group, self.weight.device)
        if (peers.rank, peers.size) != (self._rank, self._ranks):
            raise InvalidError(
                f"this PartialFC was made as rank {self._rank} of {self._ranks}, and is called as rank "
                f"{peers.rank} of {peers.size}; make it after init_process_group"
            )
        return peers

    def _num_samples(self) -> int | None:
        """How many classes each rank samples, unless it uses all."""
        if not 0 < self.sample_rate <= 1:
            raise InvalidError(f"sample_rate is {self.sample_rate}, and must be above 0 and at most 1")
        if self.sample_rate == 1:
            return None
        count = max(round(self.sample_rate * (self.num_classes // self._ranks)), 1)
        return count if count < LEAST_ALIGNED else count - count % ALIGNMENT

    def _meet(
        self, call: str, settings: dict[str, object], features: Tensor, peers: Peers
    ) -> tuple[Tensor, torch.dtype, list[int]]:
        """Checks the call with the other ranks. Returns the features to use, the cosines' dtype and all batch sizes."""
        self._check(features)
        dtype = self.weight.dtype
        if dtype == torch.float32:
            dtype = autocast_dtype(peers.device) or dtype
        shape = {"in_features": self.in_features, "num_classes": self.num_classes}
        dtypes = {"the dtype of weight": str(self.weight.dtype), "the dtype of the cosines": str(dtype)}
        notes = peers.agree(call, shape | dtypes | settings, (len(features), features.requires_grad))
        if not features.requires_grad and any(needs_grad for _, needs_grad in notes):
            # Their gradient is a sum over all ranks, so this one must take part.
            features = features.detach().requires_grad_()
        return features, dtype, [batch for batch, _ in notes]

    def _check(self, features: Tensor) -> None:
        _wrappers.check_call(self, is_first=self.training and not self._has_trained)
        self._has_trained |= self.training
        weight = self.weight
        if weight.dtype not in (torch.float32, torch.float64):
            raise InvalidError(
                f"weight is {weight.dtype}; keep it in float32 or float64, and use torch.autocast"
            )
        _heads.check_shape(weight, self.classes, self.in_features)
        if is_dtensor(features):
            raise InvalidError("features are a DTensor; pass this rank's examples, with to_local()")
        if features.shape[1:] != (self.in_features,) or not features.is_floating_point():
            raise InvalidError(
                f"features are {features.dtype} {list(features.shape)}, and must be floats [batch, {self.in_features}]"
            )
        if features.device != weight.device:
            raise InvalidError(f"features are on {features.device}, and weight is on {weight.device}")
