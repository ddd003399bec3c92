"""The factor of a model's hyperparameters: one Gaussian on them all, mapped to their ranges."""

import math

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.distributions import biject_to

from dpyseg.guides.base import BaseGuide, SiteSampler, prior_normal, transformed_normal
from dpyseg.models.tracing.structure import Structure

LOC, SCALE_TRIL = "hyperparameters.loc", "hyperparameters.scale_tril"


class HyperparameterFactor:
    """Its covariance is full, because a discount and a concentration trade off strongly."""

    def __init__(self, guide: BaseGuide, structure: Structure) -> None:
        self.sites = [structure.sites[name] for name in structure.hyperparameters]
        self.transforms = [biject_to(site.prior.support) for site in self.sites]
        self.loc, self.scale_tril = torch.empty(0), torch.empty(0, 0)
        if self.sites:
            first, lower = self.sites[0], constraints.lower_cholesky
            self.loc = guide.param(first, LOC, lambda: self._prior(0))
            self.scale_tril = guide.param(first, SCALE_TRIL, lambda: self._prior(1).diag(), lower)

    def _prior(self, moment: int) -> Tensor:
        return torch.stack([prior_normal(site)[moment] for site in self.sites])

    def values(self, unconstrained: Tensor) -> dict[str, Tensor]:
        each = zip(self.sites, self.transforms, unconstrained, strict=True)
        return {site.name: transform(x) for site, transform, x in each}

    def log_jacobian(self, unconstrained: Tensor) -> Tensor:
        each = zip(self.transforms, unconstrained.to(self.loc), strict=True)
        return sum((t.log_abs_det_jacobian(x, t(x)) for t, x in each), self.loc.new_zeros(()))

    def log_density(self, noise: Tensor) -> Tensor:
        """On the real line, at ``loc + scale_tril @ noise``."""
        return -(
            self.scale_tril.diagonal().log() + (noise.square() + math.log(2 * math.pi)) / 2
        ).sum()

    def sample(self, sample: SiteSampler) -> dict[str, Tensor]:
        """Each site in turn, given those before it."""
        values: dict[str, Tensor] = {}
        noises: list[Tensor] = []
        for site, loc, row in zip(self.sites, self.loc, self.scale_tril, strict=True):
            loc = loc + sum(weight * noise for weight, noise in zip(row, noises, strict=False))
            factor = transformed_normal(site, loc, scale := row[len(noises)])
            values[site.name] = sample(site, factor)
            if values[site.name].ndim:
                raise ValueError(
                    "hyperparameters are drawn one at a time: do not vectorise particles"
                )
            noises.append((factor.transforms[0].inv(values[site.name]) - loc) / scale)
        return values
