"""The optimiser that takes the steps which `FastELBO` works out."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.optim import PyroOptim
from torch import Tensor
from torch.distributions import transform_to

from dpyseg.inference.bounds.added import Pace
from dpyseg.inference.bounds.hyperparameters import HyperparameterSteps
from dpyseg.inference.bounds.terms import Assignment
from dpyseg.preprocessing.checks import plain


class NaturalGradient(PyroOptim):
    """Natural-gradient steps for a guide's Gaussians, and exact updates for its conjugate factors.

    A model's hyperparameters take Newton steps. Its other parameters, such as a network's weights,
    take Adam steps. Use it as::

        optim = NaturalGradient()
        svi = SVI(model, guide, optim, FastELBO(optim))
    """

    def __init__(self, step_size: float = 0.5, learning_rate: float = 0.1) -> None:
        step_size, learning_rate = plain((step_size, learning_rate))
        if not 0 < step_size <= 1:
            raise ValueError(f"step_size must lie in (0, 1], not {step_size!r}")

        super().__init__(torch.optim.Adam, {"lr": learning_rate, "betas": (0.7, 0.95)})
        self.hyperparameters = HyperparameterSteps()
        self.paces: dict[str, Pace] = {}
        self.step_size = step_size
        self.pending: list[Assignment] | None = None

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        if self.pending is None:
            raise ValueError(
                "NaturalGradient needs FastELBO(this optimiser), or TopicELBO, as the loss"
            )
        assignments, self.pending = self.pending, None
        others = set(params)
        with torch.no_grad():
            for param, value, constraint in assignments:
                stored = param.unconstrained()  # type: ignore[attr-defined]
                stored.copy_(transform_to(constraint).inv(value))
                others.discard(stored)
        super().__call__([param for param in others if param.grad is not None], *args, **kwargs)
