"""Posterior intervals of hyperparameters.

The settings of sticks are importance-sampled under `dpyseg.inference.size_evidence`. The others
have the guide's Gaussian.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from pyro.distributions import Normal
from torch import Tensor

from dpyseg.guides import Guide
from dpyseg.guides.base import prior_normal
from dpyseg.guides.hyperparameters import HyperparameterFactor
from dpyseg.inference.bounds.trials import log_priors
from dpyseg.inference.size_evidence import SizeEvidence
from dpyseg.models.likelihoods.observing import ClassConditional
from dpyseg.models.tracing.dependencies import log_density
from dpyseg.models.tracing.structure import Structure, reread
from dpyseg.preprocessing.data import Data

POINTS = 28  # for each setting, in each of two rounds
#: In superpixels. A fit misses many smaller regions, so counting them would bias the discount.
SMALLEST_REGION = 3


@torch.no_grad()
def intervals(
    guide: Guide, data: Data, responsibilities: Sequence[np.ndarray], level: float
) -> dict[str, tuple[float, float]]:
    structure = guide.centred(data)
    factor = HyperparameterFactor(guide, structure)
    if not factor.sites:
        return {}
    loc, levels = factor.loc.cpu(), torch.tensor([1 - level, 1 + level]) / 2
    ends = loc[:, None] + factor.scale_tril.cpu().norm(dim=1)[:, None] * torch.special.ndtri(levels)
    sticks = _exchangeable(guide, structure, responsibilities)

    def at(point: Tensor) -> Structure:
        return reread(guide.model, data, structure, factor.values(point.to(factor.loc)))

    def moves_sticks(shifted: Structure) -> bool:
        pairs = [(structure.sites[name], shifted.sites[name]) for name in sticks]
        return any(not log_density(old).equal(log_density(new)) for old, new in pairs)

    own = torch.tensor([moves_sticks(at(loc + 0.3 * unit)) for unit in torch.eye(len(loc))])

    def log_posterior(numbers: Tensor) -> float:
        there = at(point := loc.masked_scatter(own, numbers))
        evidence = sum(each.log_evidence(there.sites[name]) for name, each in sticks.items())
        return evidence + log_priors(there) + factor.log_jacobian(point).item()

    if own.any():
        centre, spread = torch.tensor([prior_normal(site) for site in factor.sites])[own].T
        ends[own] = _quantiles(log_posterior, centre, spread, levels)
    return {
        n: (x.min().item(), x.max().item()) for n, x in factor.values(ends.to(factor.loc)).items()
    }


def _quantiles(
    log_density: Callable[[Tensor], float], centre: Tensor, spread: Tensor, levels: Tensor
) -> Tensor:
    """(D, levels), from evenly spread points around the prior, and then around the posterior."""
    sobol = torch.quasirandom.SobolEngine(len(centre), scramble=True, seed=0)
    points, densities, proposals = torch.empty(0, len(centre)), list[float](), []
    for _ in range(2):
        proposals.append(Normal(centre, 1.3 * spread))
        new = proposals[-1].icdf(sobol.draw(POINTS * len(centre)).clamp(1e-4, 1 - 1e-4))
        points, densities = torch.cat([points, new]), densities + [*map(log_density, new)]
        proposed = torch.stack([each.log_prob(points).sum(1) for each in proposals]).logsumexp(0)
        weights = (torch.tensor(densities) - proposed).softmax(0)
        centre = weights @ points
        spread = (weights @ (points - centre).square()).sqrt().maximum(spread / 8)
    ordered, order = points.T.sort()
    shares = weights[order].cumsum(1) - weights[order] / 2
    pairs = zip(shares.numpy(), ordered.numpy(), strict=True)
    return torch.tensor(np.array([np.interp(levels.numpy(), *pair) for pair in pairs])).float()


def _exchangeable(
    guide: Guide, structure: Structure, responsibilities: Sequence[np.ndarray]
) -> dict[str, SizeEvidence]:
    """For all sticks, by name, unless anything in the model tells one label from another."""
    given = any(site.observed for site in structure.appearances)
    for image in structure.images:
        own = [structure.sites[name].prior for name in image.random_terms]
        given |= bool(image.potentials) or not all(type(p) is ClassConditional for p in own)
        given |= bool(image.categories and image.categories.observed)
    if given or structure.fallback_reasons:
        return {}
    evidence = {}
    if site := structure.category_sticks:
        sizes = torch.zeros(len(site.value) + 1)
        for image, probs in zip(structure.images, responsibilities, strict=True):
            assert image.categories
            chosen = guide.category_log_probs(image.categories).argmax(1).cpu()
            sizes += chosen[np.unique(probs.argmax(1))].bincount(minlength=len(sizes))
        evidence[site.name] = SizeEvidence(sizes, len(site.value))
    for image, probs in zip(structure.images, responsibilities, strict=True):
        if image.sticks:
            sizes = torch.from_numpy(np.bincount(probs.argmax(1)))
            evidence[image.sticks.name] = SizeEvidence(
                sizes, image.size - 1, image.basis, SMALLEST_REGION
            )
    return evidence
