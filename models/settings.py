"""Hyperparameters: each is a number, is `Learned`, or has a Pyro distribution as its prior."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import pyro
import torch
from pyro.distributions import constraints
from pyro.distributions.torch_distribution import TorchDistributionMixin
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions.constraints import Constraint

from dpyseg.preprocessing.checks import make_plain


@dataclass(frozen=True)
class Learned:
    """Marks a hyperparameter that is fitted by maximising the ELBO, from `initial`.

    `dpyseg.fit` starts a discount at the value that suits the data, whatever `initial` is.
    """

    initial: float

    def __post_init__(self) -> None:
        make_plain(self)


Setting = float | Learned | TorchDistributionMixin


def is_fixed(setting: Setting) -> bool:
    return not isinstance(setting, Learned | torch.distributions.Distribution)


def check_setting(name: str, setting: Any, constraint: Constraint = constraints.positive) -> None:
    """Refuse a value, or a hyperprior, that lies outside the open range of a constraint."""
    low, high = _bounds(constraint)
    wanted = "a positive number" if high == math.inf else f"between {low:g} and {high:g}"
    if isinstance(setting, torch.distributions.Distribution):
        if not isinstance(setting, TorchDistributionMixin):
            raise TypeError(f"the hyperprior of {name} must come from pyro.distributions")
        if setting.batch_shape or setting.event_shape or not setting.has_rsample:
            raise ValueError(f"the hyperprior of {name} must be of one continuous number")
        own_low, own_high = _bounds(setting.support)
        if own_low < low or own_high > high:
            raise ValueError(
                f"{name} must be {wanted}, but its hyperprior {setting} "
                f"reaches from {own_low:g} to {own_high:g}"
            )
        return
    value = setting.initial if isinstance(setting, Learned) else setting
    if not (isinstance(value, Real) and low < float(value) < high):
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def _bounds(constraint: Any) -> tuple[float, float]:
    low = getattr(constraint, "lower_bound", -math.inf)
    return float(low), float(getattr(constraint, "upper_bound", math.inf))


def current_value(name: str, setting: Any, constraint: Constraint = constraints.positive) -> Tensor:
    """A setting as a tensor. Unless it is fixed, it is the Pyro parameter or site `name`."""
    if isinstance(setting, TorchDistributionMixin):
        return pyro.sample(name, setting).float()
    if isinstance(setting, Learned):
        return pyro.param(name, torch.tensor(setting.initial, dtype=torch.float32), constraint)
    return torch.tensor(setting, dtype=torch.float32)


class SharedSites(Messenger):
    """Lets the images of one run of a model share a site: it is drawn the first time it is met."""

    def __init__(self) -> None:
        super().__init__()
        self._values: dict[str, Tensor] = {}

    def _pyro_sample(self, message: Any) -> None:
        if message["name"] in self._values and not message["is_observed"]:
            message.update(value=self._values[message["name"]], done=True, stop=True)

    def _pyro_post_sample(self, message: Any) -> None:
        self._values[message["name"]] = message["value"]
