"""Stick-breaking priors on the sizes of regions and the frequencies of categories."""

from dataclasses import dataclass, field

import torch
from pyro.distributions import Beta, TorchDistribution, constraints

from dpyseg.models.distributions import ProbitBeta
from dpyseg.models.settings import Learned, current_value, initial_value
from dpyseg.preprocessing.checks import check_positive, make_plain


@dataclass(frozen=True)
class PitmanYor:
    """Stick k takes the share v_k ~ Beta(1 - discount, concentration + k discount) of what is left.

    The thesis calls the discount alpha_a and the concentration alpha_b. A larger discount gives
    a longer tail of small segments.
    """

    discount: float | Learned = 0.3
    concentration: float | Learned = 1.0

    def __post_init__(self) -> None:
        make_plain(self)
        discount, concentration = initial_value(self.discount), initial_value(self.concentration)
        if not 0 <= discount < 1:
            raise ValueError(f"discount must lie in [0, 1), not {discount!r}")
        if isinstance(self.discount, Learned):
            check_positive("a learned discount", discount)
        if isinstance(self.discount, Learned) or isinstance(self.concentration, Learned):
            check_positive("concentration, when a stick setting is learned,", concentration)
        check_positive("concentration + discount", concentration + discount)

    def proportions(self, count: int, name: str) -> Beta:
        """The prior of the first `count` sticks. `name` prefixes any learned parameter."""
        discount = current_value(f"{name}_discount", self.discount, constraints.unit_interval)
        concentration = current_value(
            f"{name}_concentration", self.concentration, constraints.positive
        )
        return Beta(1 - discount, concentration + discount * torch.arange(1, count + 1))

    def thresholds(self, count: int, name: str) -> TorchDistribution:
        """The same prior, moved to probit thresholds. An override may return any density on R."""
        return ProbitBeta(self.proportions(count, name))


@dataclass(frozen=True)
class DirichletProcess(PitmanYor):
    """The Pitman-Yor process with no discount: sizes fall off exponentially."""

    discount: float | Learned = field(default=0.0, init=False, repr=False)
