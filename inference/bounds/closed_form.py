"""What the ELBOs that take their expectations in closed form have in common."""

from abc import abstractmethod
from typing import Any

import torch
from pyro.infer import ELBO
from torch import Tensor

from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.models.tracing.structure import Program


class ClosedFormELBO(ELBO):
    """A loss that can also work out the steps of a `NaturalGradient`."""

    def __init__(self, optim: NaturalGradient | None = None) -> None:
        super().__init__()
        self.optim = optim

    def _get_trace(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Any:
        name = type(self).__name__
        raise NotImplementedError(f"{name} takes expectations, and has no single trace")

    @abstractmethod
    def differentiable_loss(self, model: Program, guide: Any, data: Any) -> Tensor: ...

    def loss(self, model: Program, guide: Any, data: Any) -> float:
        with torch.no_grad():
            return self.differentiable_loss(model, guide, data).item()
