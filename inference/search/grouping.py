"""Grouping superpixels or regions by their histograms alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import gammaln

from dpyseg.guides.base import prior_concentration
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing.clustering import kmeans, nearest


@dataclass(frozen=True, eq=False)
class Evidence:
    """The weighted histograms of M items, side by side, and the Dirichlet prior of each word."""

    counts: np.ndarray  #: (M, V)
    prior: np.ndarray  #: (V,)
    sizes: tuple[int, ...]  #: the number of words in each histogram

    @classmethod
    def of(cls, image: ImageStructure) -> "Evidence":
        prior = torch.cat([prior_concentration(h.appearance).mean(0) for h in image.histograms])
        counts, means = (x.detach().cpu().double().numpy() for x in (image.evidence, prior))
        return cls(counts, means, image.vocabulary_sizes)

    def like(self, counts: np.ndarray) -> "Evidence":
        return replace(self, counts=counts)

    def pooled(self, labels: np.ndarray) -> "Evidence":
        """The evidence of each group."""
        sums = np.zeros((labels.max() + 1, self.counts.shape[1]))
        np.add.at(sums, labels, self.counts)
        return self.like(sums)

    def kmeans(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(M,) clusters by Hellinger distance, numbered from 0 with none empty."""
        points = np.sqrt(self.counts / self.counts.sum(1, keepdims=True).clip(min=1e-12))
        return np.unique(nearest(points, kmeans(points, count, rng)), return_inverse=True)[1]

    def log_marginal(self, counts: np.ndarray) -> np.ndarray:
        """ln p(counts | one appearance for them all), without the multinomial coefficients."""
        starts = np.cumsum((0, *self.sizes[:-1]))

        def log_beta(c: np.ndarray) -> np.ndarray:
            return gammaln(c).sum(-1) - gammaln(np.add.reduceat(c, starts, -1)).sum(-1)

        return log_beta(self.prior + counts) - log_beta(self.prior)

    def merged(self, labels: np.ndarray, group_cost: float | None = None) -> np.ndarray:
        """Merge the best pair of groups for as long as that makes the data more probable.

        Each group costs `group_cost` nats or, with None, what a Dirichlet process charges.
        """
        labels = np.unique(labels, return_inverse=True)[1]
        counts, sizes = self.pooled(labels).counts, np.bincount(labels).astype(float)

        def score(counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            log_prior = gammaln(sizes) if group_cost is None else -group_cost
            return self.log_marginal(counts) + log_prior

        def gains_with(a: int) -> np.ndarray:
            row = score(counts + counts[a], sizes + sizes[a]) - scores - scores[a]
            return np.where(alive & (np.arange(len(row)) != a), row, -np.inf)

        scores, alive = score(counts, sizes), np.ones(len(sizes), bool)
        gains = np.stack([gains_with(a) for a in range(len(sizes))])
        while gains.max() > 0:
            a, b = divmod(int(gains.argmax()), len(gains))
            labels[labels == b], alive[b] = a, False
            counts[a] += counts[b]
            sizes[a] += sizes[b]
            scores[a] = score(counts[a], sizes[a])
            gains[b] = gains[:, b] = -np.inf
            gains[a] = gains[:, a] = gains_with(a)
        return np.unique(labels, return_inverse=True)[1]
