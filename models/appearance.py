"""What segments look like: a Dirichlet-distributed multinomial for each histogram."""

from dataclasses import dataclass

from pyro.distributions import Dirichlet, TorchDistribution
from torch import Tensor

from dpyseg.models.settings import check_positive


@dataclass(frozen=True)
class Appearance:
    """theta ~ Dirichlet(rho), where rho is `concentration` per word on average.

    The share `adaptation` of rho follows the word frequencies of the data; the rest is uniform.
    """

    concentration: float = 3.0
    adaptation: float = 0.5

    def __post_init__(self) -> None:
        check_positive("concentration", self.concentration)
        if not 0 <= self.adaptation < 1:
            raise ValueError(f"adaptation must lie in [0, 1), not {self.adaptation!r}")

    def prior(self, totals: Tensor) -> TorchDistribution:
        """The prior of one class's word probabilities, given the (V,) counts of all the data."""
        relative = (totals + 1e-6) / (totals + 1e-6).mean()
        return Dirichlet(self.concentration * (1 + self.adaptation * (relative - 1)))
