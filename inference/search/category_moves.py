"""How many categories there are: merge, delete and birth moves, judged by the ELBO.

With the labels' responsibilities held, an image enters the bound on categories only through the
weighted statistics of its regions. What is left is the ELBO of a mixture over those regions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpyseg.guides.segmentation import expected_log_weights
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.bounds.terms import exp, total
from dpyseg.inference.search.grouping import Evidence
from dpyseg.models.tracing.structure import Structure

MERGES, DELETIONS, BIRTHS = 4, 2, 4  # the most promising of each kind that are tried in a round
TRIAL_SWEEPS, FULL_SWEEPS = 4, 10
MIN_GAIN = 1.0  # nats over the regions at hand


@dataclass(frozen=True, eq=False)
class State:
    elbo: float
    shared: SharedFactors
    probs: Tensor  #: (M, K): q(category) of each region


@dataclass(frozen=True, eq=False)
class RegionMixture:
    """The regions of a sample of images, each of which stands for `scale` of the collection."""

    prior: SharedFactors
    regions: Tensor  #: (M, S) weighted statistics
    empty: int  #: the regions of those images that have no superpixels
    scale: float

    def initial(self, rng: np.random.Generator) -> State:
        """Every category in use, by k-means."""
        size = len(self.prior.appearance)
        clusters = torch.from_numpy(self._evidence(self.regions).kmeans(size, rng))
        return self.settle(torch.eye(size, dtype=torch.float32)[clusters], FULL_SWEEPS)

    def given(self, shared: SharedFactors) -> State:
        """The bound at these shared factors, with each region's category at its optimum."""
        scores = shared.scores(self.regions)
        normalisers = scores.logsumexp(1, keepdim=True)
        unused = self.empty * expected_log_weights(shared.sticks).logsumexp(0)
        elbo = self.scale * float(total(normalisers) + unused) - shared.divergence(self.prior)
        return State(elbo, shared, exp(scores - normalisers))

    def settle(self, probs: Tensor, sweeps: int) -> State:
        """Coordinate ascent from these probabilities, with the commonest category kept first."""
        for _ in range(sweeps):
            probs = probs[:, probs.sum(0).argsort(descending=True, stable=True)]
            state = self.given(self.prior.updated(probs, self.regions, self.scale, self.empty))
            probs = state.probs
        return state

    def search(self, state: State, rng: np.random.Generator) -> State:
        """Accept moves for as long as one raises the ELBO."""
        while True:
            bar = state.elbo + MIN_GAIN * self.scale
            trials = (self.settle(probs, TRIAL_SWEEPS) for probs in self._moves(state, rng))
            better = next((trial for trial in trials if trial.elbo > bar), None)
            if better is None:
                return state
            state = max(better, self.settle(better.probs, FULL_SWEEPS), key=lambda each: each.elbo)

    def _moves(self, state: State, rng: np.random.Generator) -> Iterator[Tensor]:
        probs = state.probs
        used, members = probs.argmax(1).unique(return_counts=True)
        yield from self._merges(probs, used)
        for category in used[members.argsort(stable=True)][: DELETIONS if len(used) > 1 else 0]:
            others = used[used != category]
            deleted = torch.zeros_like(probs)
            deleted[:, others] = state.shared.scores(self.regions)[:, others].softmax(1)
            yield deleted
        free = [k for k in range(probs.shape[1]) if k not in used]
        largest = used[members.argsort(descending=True, stable=True)]
        for category in largest[: BIRTHS if free else 0]:
            rows = (probs.argmax(1) == category).nonzero()[:, 0]
            leaving = rows[torch.from_numpy(self._evidence(self.regions[rows]).kmeans(2, rng) == 1)]
            born = probs.clone()
            born[leaving] = torch.eye(probs.shape[1], dtype=probs.dtype)[free[0]]
            yield born

    def _merges(self, probs: Tensor, used: Tensor) -> Iterator[Tensor]:
        """Pairs of categories, in the order of what merging adds to the marginal likelihood."""
        pooled = self._evidence(self.scale * probs[:, used].T.to(self.regions) @ self.regions)
        first, second = np.triu_indices(len(used), 1)
        alone = pooled.log_marginal(pooled.statistics)
        together = pooled.log_marginal(pooled.statistics[first] + pooled.statistics[second])
        gains = together - alone[first] - alone[second]
        for pair in np.argsort(-gains.numpy())[:MERGES]:
            kept, gone = used[first[pair]], used[second[pair]]
            merged = probs.clone()
            merged[:, kept] += merged[:, gone]
            merged[:, gone] = 0
            yield merged

    def _evidence(self, statistics: Tensor) -> Evidence:
        return Evidence(statistics.double(), self.prior.appearance[0], self.prior.blocks)


def moved_categories(
    structure: Structure, regions: Sequence[Tensor], probs: Sequence[Tensor], seed: int
) -> dict[str, Tensor]:
    """The parameters that the moves change in a fit of all images at once. Empty if none helps.

    For each image, `regions` holds (T, S) statistics and `probs` the (T, K) q(category).
    """
    table, prior = torch.cat(list(regions)).cpu(), SharedFactors.of(structure)
    occupied = prior.occupied(table)
    if not occupied.any():
        return {}
    mixture = RegionMixture(prior, table[occupied], int((~occupied).sum()), scale=1)
    settled = mixture.settle(torch.cat(list(probs)).cpu()[occupied], FULL_SWEEPS)
    found = mixture.search(settled, np.random.default_rng(seed))
    return {} if found is settled else found.shared.params(structure, regions)
