"""Checking the numbers in a declaration, and letting some of them be learned."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import pyro
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint


@dataclass(frozen=True)
class Learned:
    """Marks a hyperparameter that is fitted by maximising the ELBO, from `initial`."""

    initial: float


def initial_value(setting: float | Learned) -> float:
    return setting.initial if isinstance(setting, Learned) else setting


def current_value(name: str, setting: float | Learned, constraint: Constraint) -> Tensor:
    """A fixed setting as a tensor, or a learned one as the Pyro parameter `name`."""
    value = torch.tensor(initial_value(setting), dtype=torch.float32)
    return pyro.param(name, value, constraint) if isinstance(setting, Learned) else value


def check_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}")


def check_count(name: str, value: object, most: int) -> None:
    if not (isinstance(value, Integral) and 1 <= int(value) <= most):
        raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}")
