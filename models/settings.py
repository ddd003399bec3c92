"""Hyperparameters that are either fixed or learned."""

from dataclasses import dataclass

import pyro
import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from dpyseg.preprocessing.checks import make_plain


@dataclass(frozen=True)
class Learned:
    """Marks a hyperparameter that is fitted by maximising the ELBO, from `initial`."""

    initial: float

    def __post_init__(self) -> None:
        make_plain(self)


def initial_value(setting: float | Learned) -> float:
    return setting.initial if isinstance(setting, Learned) else setting


def current_value(name: str, setting: float | Learned, constraint: Constraint) -> Tensor:
    """A fixed setting as a tensor, or a learned one as the Pyro parameter `name`."""
    value = torch.tensor(initial_value(setting), dtype=torch.float32)
    return pyro.param(name, value, constraint) if isinstance(setting, Learned) else value
