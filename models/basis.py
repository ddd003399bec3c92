"""A unit-variance Gaussian process over superpixels, as a few smooth functions plus noise."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.exclusion import lazy_property


@dataclass(frozen=True, eq=False)
class Basis:
    """A layer is u = A w + sqrt(psi) eps with w and eps standard normal, and has variance 1."""

    loadings: Tensor  #: A, (N, R)
    noise: Tensor  #: psi, (N,)
    uses_contours: bool = False  #: whether the prior has seen the image's contours
    uses_values: bool = False  #: whether the prior has seen the scene's values

    @classmethod
    def from_loadings(
        cls, loadings: Tensor, least_noise: float, uses_contours: bool, uses_values: bool = False
    ) -> Basis:
        """Fill each row's variance up to 1 with noise, shrinking rows that leave too little."""
        explained = loadings.square().sum(-1)
        noise = (1 - explained).clamp(min=least_noise)
        shrink = ((1 - least_noise) / explained.clamp(min=1 - least_noise)).sqrt()
        shrunk = (loadings * shrink[:, None]).float().contiguous()
        return cls(shrunk, noise.float(), uses_contours, uses_values)

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    def covariance(self) -> Tensor:
        """(N, N): A A' + diag(psi)."""
        return self.loadings @ self.loadings.T + self.noise.diag()

    @lazy_property
    def design(self) -> Tensor:
        """(N, 1 + R): maps (threshold, w) to the margins (threshold - A w) / sqrt(psi)."""
        return F.pad(-self.loadings, (1, 0), value=1.0) * self.noise.rsqrt()[:, None]

    @lazy_property
    def projection(self) -> Tensor:
        """(R, N): maps a layer u to E[w | u]."""
        return torch.cholesky_solve(
            (self.loadings.T / self.noise).double(), self._capacitance
        ).float()

    @lazy_property
    def precision_diagonal(self) -> Tensor:
        """(N,): the diagonal of the inverse covariance, by Woodbury's identity."""
        return (1 - (self.loadings * self.projection.T).sum(-1)) / self.noise

    @lazy_property
    def log_determinant(self) -> Tensor:
        return 2 * self._capacitance.diagonal().log().sum() + self.noise.double().log().sum()

    @lazy_property
    def _capacitance(self) -> Tensor:
        scaled = self.design[:, 1:].double()
        return torch.linalg.cholesky(scaled.T @ scaled + torch.eye(self.rank, device=scaled.device))

    def to(self, device: torch.device) -> Basis:
        if self.noise.device == device:
            return self
        return replace(self, loadings=self.loadings.to(device), noise=self.noise.to(device))
