"""Grouping superpixels or regions by their counts and values alone."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import gammaln
from torch import Tensor

from dpyseg.inference.search.known_labels import in_conflict
from dpyseg.models.likelihoods.base import Blocks
from dpyseg.models.likelihoods.gaussian import Gaussian
from dpyseg.models.tracing.cuts import Cuts
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.exclusion import lazy_property


@dataclass(frozen=True, eq=False)
class Evidence:
    """The weighted statistics of M items, and the natural parameters of a class's prior."""

    statistics: Tensor  #: (M, S)
    prior: Tensor  #: (S,)
    blocks: Blocks
    cuts: tuple[Cuts, ...] = ()  #: what it costs to part pairs of items

    @classmethod
    def of(cls, image: ImageStructure) -> Evidence:
        """A Gaussian stands in for each likelihood that is not conjugate."""
        parts = [(own.likelihood, own.evidence, own.prior.mean(0)) for own in image.observations]
        others = [(s.value, getattr(s.prior, "weight", 1.0)) for s in image.other_observations]
        for table, weight in others or [(0 * image.labels.value, 1.0)] * (not parts):
            statistics = weight * (own := Gaussian()).statistics(_tamed(table), table)
            parts.append((own, statistics, own.natural_of(own.prior(statistics.sum(0)))))  # type: ignore[arg-type]
        likelihoods, tables, priors = zip(*parts, strict=True)
        statistics, prior = (torch.cat(x, -1).detach().cpu().double() for x in (tables, priors))
        blocks = Blocks(likelihoods, tuple(map(len, priors)))
        return cls(statistics, prior, blocks, tuple(image.cuts))

    def like(self, statistics: Tensor) -> Evidence:
        """Other items under the same prior."""
        other = replace(self, statistics=statistics)
        vars(other)["_prior_normaliser"] = self._prior_normaliser  # a search makes many
        return other

    def pooled(self, labels: np.ndarray) -> Evidence:
        """The evidence of each group."""
        sums = self.statistics.new_zeros(labels.max() + 1, len(self.prior))
        sums.index_add_(0, torch.from_numpy(labels).long(), self.statistics)
        return replace(self, statistics=sums, cuts=())

    def kmeans(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """(M,) clusters, numbered from 0 with none empty."""
        points = self.blocks.profile(self.statistics, self.prior).numpy()
        return np.unique(nearest(points, kmeans(points, count, rng)), return_inverse=True)[1]

    def shared(self, labels: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """(M,): at most `count` groups of like regions, in which no two that repel each other meet.

        Unlike `merged`, this takes a time in proportion to the number of regions.
        """
        points = self.blocks.profile(self.pooled(labels).statistics, self.prior).numpy()
        distances = cdist(points, kmeans(points, count, rng), "sqeuclidean")
        groups, bonds = distances.argmin(1), self._bonds(labels)
        repelling = -(bonds + bonds.T).minimum(0).tocsr()
        for region in np.unique(repelling.nonzero()[0]):
            own = slice(*repelling.indptr[region : region + 2])
            costs = np.bincount(groups[repelling.indices[own]], repelling.data[own], count)
            groups[region] = (distances[region] + costs[: distances.shape[1]]).argmin()
        return groups[labels]

    def _bonds(self, labels: np.ndarray) -> sparse.csr_array:
        """What it costs to part each pair of groups, counted on one side of the diagonal only."""
        bonds = sparse.csr_array((labels.max() + 1,) * 2)
        for ends, costs in self.cuts:
            pairs = tuple(labels[ends.cpu().numpy()])
            bonds += sparse.csr_array((costs.cpu().double().numpy(), pairs), bonds.shape)
        return bonds

    def log_marginal(self, statistics: Tensor) -> Tensor:
        """ln p(data | one appearance for it all), up to terms that no grouping changes."""
        return self.blocks.log_normaliser(self.prior + statistics) - self._prior_normaliser

    @lazy_property
    def _prior_normaliser(self) -> Tensor:
        return self.blocks.log_normaliser(self.prior)

    def merged(
        self,
        labels: np.ndarray,
        group_cost: float | None = None,
        most: int | None = None,
        known: np.ndarray | None = None,
    ) -> np.ndarray:
        """Merge the best pair of groups for as long as that makes the data more probable.

        Each group costs `group_cost` nats or, with None, what a Dirichlet process charges. It
        goes on at a loss while there are over `most` groups. Groups with the same of the (M,)
        `known` labels, which are -1 where unknown, are merged, and those with others are not.
        """
        labels = np.unique(labels, return_inverse=True)[1]
        sums, sizes = self.pooled(labels).statistics, np.bincount(labels).astype(float)
        fixed = np.full(len(sizes), -1)
        np.maximum.at(fixed, labels, -1 if known is None else known)

        def score(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            """Of each pair of groups as one. A group that is paired with itself stays as it is."""
            other = (first != second).astype(float)
            together = sums[first] + torch.from_numpy(other[:, None]) * sums[second]
            size = sizes[first] + other * sizes[second]
            log_prior = gammaln(size) if group_cost is None else -group_cost
            return self.log_marginal(together).numpy() + log_prior

        scores, bonds = np.zeros((len(sizes), len(sizes))), self._bonds(labels).toarray()
        bonds, alive = bonds + bonds.T, np.arange(len(sizes))
        first, second = np.triu_indices(len(sizes))
        while True:
            scores[first, second] = scores[second, first] = score(first, second)
            alone = scores.diagonal()[alive]
            gains = (scores + bonds)[np.ix_(alive, alive)] - alone - alone[:, None]
            if (own := fixed[alive]).max() >= 0:
                gains[(own == own[:, None]) & (own >= 0)] = np.inf
                gains[in_conflict(own, own[:, None])] = -np.inf
            gains[np.tri(len(alive), dtype=bool)] = -np.inf
            if gains.max() <= 0 and len(alive) <= (most or len(alive)):
                return np.unique(labels, return_inverse=True)[1]
            kept, gone = alive[[*divmod(int(gains.argmax()), len(alive))]]
            labels[labels == gone], alive = kept, alive[alive != gone]
            fixed[kept] = max(fixed[kept], fixed[gone])
            for table in (sums, sizes, bonds, bonds.T):
                table[kept] += table[gone]
            first, second = np.full_like(alive, kept), alive


def _tamed(table: Tensor) -> Tensor:
    """(N, D) columns with their outliers clipped, and on a log scale if they are counts."""
    columns = table.detach().reshape(len(table), -1).float()
    if columns.min() >= 0 and not columns.frac().any():
        return columns.log1p()
    ordered, tail = columns.sort(0).values, len(columns) // 30
    return columns.clamp(ordered[tail], ordered[-1 - tail])
