"""What the sizes of fitted classes say about the prior of their sticks.

A guide holds one labelling, with its classes in order of size. But the same partition arises in any
order, with empty sticks between the classes, and with one of them as what the last stick leaves
over. A large discount makes all that likely, so the guide on its own always favours a small one.
No formula sums over those labellings. So partitions are simulated from the prior, and a Gaussian is
fitted to their number of classes and their entropy (Wood's synthetic likelihood).
"""

import numpy as np
import torch
from pyro.distributions import Beta, MultivariateNormal
from torch import Tensor

from dpyseg.models.basis import Basis
from dpyseg.models.distributions import GaussianLayer, ProbitBeta
from dpyseg.models.tracing.structure import Site

THRESHOLDS = (-12.0, 8.0, 400)  # the grid on which their distribution function is inverted
PARTITIONS = 384
LEAST_VARIANCE = 0.01  # of a summary, which is constant if a prior always gives one class


class SizeEvidence:
    """Of one partition. Its draws are made once, so that the evidence is smooth in the prior.

    Only classes of `smallest` items or more are counted.
    """

    def __init__(
        self, sizes: Tensor, sticks: int, basis: Basis | None = None, smallest: int = 1
    ) -> None:
        self._smallest = smallest
        self._seen, draws = self._summaries(sizes.cpu()), PARTITIONS + sticks - 1
        # Beta sticks are thresholds on layers whose values are independent.
        pool = (
            GaussianLayer(basis).sample((draws,)) if basis else torch.randn(draws, int(sizes.sum()))
        )
        self._layers = pool.cpu().unfold(0, PARTITIONS, 1).mT  # (sticks, partitions, items)
        self._levels = (torch.rand(sticks, PARTITIONS).argsort() + 0.5) / PARTITIONS

    def log_evidence(self, site: Site) -> float:
        prior = ProbitBeta(site.prior) if type(site.prior) is Beta else site.prior
        grid = torch.linspace(*THRESHOLDS)
        mass = prior.log_prob(grid[:, None].to(site.value)).T.cpu().exp() * (grid[1] - grid[0])
        from_above = mass.flip(1).cumsum(1).contiguous()  # the lower tail may leave the grid
        thresholds = grid.flip(0)[
            torch.searchsorted(from_above, self._levels).clamp(max=len(grid) - 1)
        ]
        sizes = self._simulated_sizes(thresholds)
        summaries = self._summaries(sizes)
        covariance = summaries.T.cov() + LEAST_VARIANCE * torch.eye(2)
        log_density = MultivariateNormal(summaries.mean(0), covariance).log_prob(self._seen)
        # A discount near 1 also gives few classes, but only as the truncation merges all the small
        # ones. So a prior is marked down once the last stick leaves over more than half.
        taken = 1 - sizes[:, -1].sum() / sizes.sum()
        return (log_density + (2 * taken).clamp(1e-6, 1).log()).item()

    def _simulated_sizes(self, thresholds: Tensor) -> Tensor:
        """(partitions, classes). NumPy compares these arrays three times as quickly as torch."""
        left = np.ones(self._layers.shape[1:], bool)
        remaining = [left.sum(1)]
        for layer, threshold in zip(self._layers.numpy(), thresholds.numpy(), strict=True):
            left &= layer >= threshold[:, None]
            remaining.append(left.sum(1, dtype=np.int32))
        return torch.from_numpy(-np.diff(np.stack(remaining, 1), append=0))

    def _summaries(self, sizes: Tensor) -> Tensor:
        shares, count = sizes / sizes.sum(-1, keepdim=True), (sizes >= self._smallest).sum(-1)
        return torch.stack([count.sqrt(), torch.special.entr(shares).sum(-1)], -1)
