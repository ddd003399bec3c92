"""What segments look like: a Dirichlet-distributed multinomial for each histogram."""

from dataclasses import dataclass

from pyro.distributions import Dirichlet, TorchDistribution
from torch import Tensor

from dpyseg.preprocessing.checks import check_positive, make_plain


@dataclass(frozen=True)
class Appearance:
    """theta ~ Dirichlet(rho).

    The mass of rho is `concentration` per word, plus `data_share` of the data's weighted counts.
    The share `adaptation` of that mass follows the data's word frequencies; the rest is uniform.

    Real categories are not multinomial, so under a fixed prior ever more data splits them ever
    finer. A prior that grows with the data keeps their breadth the same at any size.
    """

    concentration: float = 3.0
    adaptation: float = 0.5
    data_share: float = 0.0

    def __post_init__(self) -> None:
        make_plain(self)
        check_positive("concentration", self.concentration)
        if not 0 <= self.adaptation < 1:
            raise ValueError(f"adaptation must lie in [0, 1), not {self.adaptation!r}")
        if not 0 <= self.data_share <= 10:
            raise ValueError(f"data_share must lie in [0, 10], not {self.data_share!r}")

    def prior(self, totals: Tensor) -> TorchDistribution:
        """The prior of one class's word probabilities, given the data's (V,) weighted counts."""
        relative = (totals + 1e-9) / (totals + 1e-9).mean()
        mass = self.concentration + self.data_share * totals.mean()
        return Dirichlet(mass * (1 + self.adaptation * (relative - 1)))
