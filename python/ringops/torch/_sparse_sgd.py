"""SGD that touches only the rows that a sparse gradient has."""

from collections.abc import Callable
from typing import Any, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT
from torch.optim.sgd import sgd

from .._errors import InvalidError
from . import _kernels


class SparseSGD(Optimizer):
    """SGD with momentum for `PartialFC`, or for any matrix whose gradient is sparse in its rows.

    Rows without a gradient stay as they are: their momentum neither moves them nor fades, and they do
    not decay. The other rows, and parameters with dense gradients, step as in `torch.optim.SGD`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, value in numbers.items():
            if not value >= 0:
                raise InvalidError(f"{name} is {value}, and must be at least 0")
        if nesterov and momentum == 0:
            raise InvalidError("nesterov needs a momentum")
        super().__init__(params, {**numbers, "nesterov": nesterov})

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Takes one step, after calling `closure` for the loss, which it returns."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                self._step_group(group)
        return loss

    def _step_group(self, group: dict[str, Any]) -> None:
        lr, momentum, decay = (float(group[name]) for name in ("lr", "momentum", "weight_decay"))
        nesterov, dense = bool(group["nesterov"]), []
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            grad = parameter.grad.detach()
            if not grad.is_sparse:
                dense.append(parameter)
            elif grad.sparse_dim() != 1:
                raise InvalidError(
                    "SparseSGD needs a gradient of whole rows, and this one is sparse within them"
                )
            else:
                # The kernel adds up repeated rows, which spares the copy that coalescing makes.
                rows, values = grad._indices()[0], grad._values().contiguous()
                velocity = self._velocity(parameter, momentum)
                _kernels.descend((lr, momentum, decay, nesterov), rows, values, parameter, velocity)
        if not dense:
            return
        sgd(
            dense,
            [parameter.grad for parameter in dense],
            [self._velocity(parameter, momentum) for parameter in dense],
            lr=lr,
            momentum=momentum,
            weight_decay=decay,
            nesterov=nesterov,
            dampening=0.0,
            maximize=False,
        )

    def _velocity(self, parameter: Tensor, momentum: float) -> Tensor | None:
        if momentum == 0:
            return None
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        velocity: Tensor = state["momentum_buffer"]
        return velocity
