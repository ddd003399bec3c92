"""Stick-breaking priors on the sizes of regions and the frequencies of categories."""

from dataclasses import dataclass, field
from numbers import Real

import pyro
import torch
from pyro.distributions import Beta, TorchDistribution, constraints
from torch import Tensor

from dpyseg.models.distributions import ProbitBeta
from dpyseg.models.settings import Setting, check_setting, current_value, is_fixed
from dpyseg.preprocessing.checks import check_positive, make_plain


@dataclass(frozen=True)
class PitmanYor:
    """Stick k takes the share v_k ~ Beta(1 - discount, concentration + k discount) of what is left.

    The thesis calls the discount alpha_a and the concentration alpha_b. A larger discount gives
    a longer tail of small segments.
    """

    discount: Setting = 0.3
    concentration: Setting = 1.0

    def __post_init__(self) -> None:
        make_plain(self)
        if not is_fixed(self.discount):
            check_setting("discount", self.discount, constraints.unit_interval)
        elif not (isinstance(self.discount, Real) and 0 <= float(self.discount) < 1):
            raise ValueError(f"discount must lie in [0, 1), not {self.discount!r}")
        if isinstance(self.discount, Real) and isinstance(self.concentration, Real):
            check_positive("concentration + discount", self.concentration + self.discount)
        else:
            check_setting("concentration", self.concentration)

    def proportions(self, count: int, name: str) -> Beta:
        """The prior of the first `count` sticks. `name` prefixes any learned or sampled setting."""
        discount = current_value(f"{name}_discount", self.discount, constraints.unit_interval)
        concentration = current_value(f"{name}_concentration", self.concentration)
        ranks = torch.arange(1, count + 1)
        discount = discount.to(ranks.device)  # a hyperprior draws on its own device
        return Beta(1 - discount, concentration.to(ranks.device) + discount * ranks)

    def thresholds(self, count: int, name: str) -> TorchDistribution:
        """The same prior, moved to probit thresholds. An override may return any density on R."""
        return ProbitBeta(self.proportions(count, name))


@dataclass(frozen=True)
class DirichletProcess(PitmanYor):
    """The Pitman-Yor process with no discount: sizes fall off exponentially."""

    discount: Setting = field(default=0.0, init=False, repr=False)


def sample_sticks(
    prefix: str, kind: str, prior: PitmanYor, size: int, device: torch.device
) -> Tensor:
    """The size - 1 random sticks of a truncated process. The last stick is 1."""
    if size == 1:
        return torch.empty(0, device=device)
    with device:
        proportions = prior.proportions(size - 1, kind)
    with pyro.plate(f"{prefix}{kind}_breaks", size - 1, dim=-1):
        return pyro.sample(f"{prefix}{kind}_sticks", proportions)
