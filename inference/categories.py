"""How many categories there are: merge, delete and birth moves, judged by the ELBO.

With the labels' responsibilities held, an image enters the bound on categories only through the
weighted counts of its regions. What is left is the ELBO of a mixture over those regions.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dpyseg.guides.base import expected_log_weights
from dpyseg.guides.family import expected_log
from dpyseg.inference.grouping import Evidence
from dpyseg.inference.pieces import dirichlet_kl, exp, stick_counts, total

MERGES, DELETIONS, BIRTHS = 4, 2, 4  # the most promising of each kind that are tried in a round
TRIAL_SWEEPS, FULL_SWEEPS = 4, 10
LEAST_GAIN = 1.0  # nats over the regions at hand


@dataclass(frozen=True, eq=False)
class Shared:
    """Parameters of the factors that all images share, or of their priors, or counts for them."""

    words: Tensor  #: (K, V): Dirichlet parameters, the histograms side by side
    sticks: Tensor  #: (K-1, 2): Beta parameters
    sizes: tuple[int, ...]  #: the number of words in each histogram

    def plus(self, words: Tensor, category_counts: Tensor) -> "Shared":
        """The conjugate update by (K, V) word counts and (K,) counts of regions."""
        return Shared(self.words + words, self.sticks + stick_counts(category_counts), self.sizes)

    def towards(self, other: "Shared", step_size: float) -> "Shared":
        """A natural-gradient step: these parameters are natural ones, up to a constant."""
        return Shared(
            self.words.lerp(other.words, step_size),
            self.sticks.lerp(other.sticks, step_size),
            self.sizes,
        )

    def scores(self, regions: Tensor) -> Tensor:
        """(M, K): E ln p(category, counts) for (M, V) counts, without their coefficients."""
        log_words = torch.cat([expected_log(part) for part in self.words.split(self.sizes, 1)], 1)
        return regions @ log_words.to(regions).T + expected_log_weights(self.sticks).to(regions)

    def divergence(self, prior: "Shared") -> float:
        pairs = zip(self.words.split(self.sizes, 1), prior.words.split(self.sizes, 1), strict=True)
        return float(sum(dirichlet_kl(q, p) for q, p in [*pairs, (self.sticks, prior.sticks)]))


@dataclass(frozen=True, eq=False)
class State:
    elbo: float
    shared: Shared
    probs: Tensor  #: (M, K): q(category) of each region


@dataclass(frozen=True, eq=False)
class Mixture:
    """The regions of a sample of images, each of which stands for `scale` of the collection."""

    prior: Shared
    regions: Tensor  #: (M, V) weighted counts
    empty: int  #: the regions of those images that have no superpixels
    scale: float

    def initial(self, rng: np.random.Generator) -> State:
        """Every category in use, by k-means."""
        size = len(self.prior.words)
        clusters = torch.from_numpy(self._evidence(self.regions).kmeans(size, rng))
        return self.settle(torch.eye(size, dtype=torch.float32)[clusters], FULL_SWEEPS)

    def given(self, shared: Shared) -> State:
        """The bound at these shared factors, with each region's category at its optimum."""
        scores = shared.scores(self.regions)
        normalisers = scores.logsumexp(1, keepdim=True)
        unused = self.empty * expected_log_weights(shared.sticks).logsumexp(0)
        elbo = self.scale * float(total(normalisers) + unused) - shared.divergence(self.prior)
        return State(elbo, shared, exp(scores - normalisers))

    def settle(self, probs: Tensor, sweeps: int) -> State:
        """Coordinate ascent from these probabilities, with the commonest category kept first."""
        # Empty regions take their categories in the proportions of the others.
        inflation = self.scale * (1 + self.empty / len(self.regions))
        for _ in range(sweeps):
            probs = probs[:, probs.sum(0).argsort(descending=True, stable=True)]
            words = self.scale * (probs.T @ self.regions).double()
            state = self.given(self.prior.plus(words, inflation * probs.sum(0).double()))
            probs = state.probs
        return state

    def search(self, state: State, rng: np.random.Generator) -> State:
        """Accept moves for as long as one raises the ELBO."""
        while True:
            bar = state.elbo + LEAST_GAIN * self.scale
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
        for category in used[members.argsort(descending=True, stable=True)][
            : BIRTHS if free else 0
        ]:
            rows = (probs.argmax(1) == category).nonzero()[:, 0]
            leaving = rows[torch.from_numpy(self._evidence(self.regions[rows]).kmeans(2, rng) == 1)]
            born = probs.clone()
            born[leaving] = torch.eye(probs.shape[1], dtype=probs.dtype)[free[0]]
            yield born

    def _merges(self, probs: Tensor, used: Tensor) -> Iterator[Tensor]:
        """Pairs of categories, in the order of what merging adds to the marginal likelihood."""
        pooled = self._evidence(self.scale * probs[:, used].T @ self.regions)
        first, second = np.triu_indices(len(used), 1)
        alone = pooled.log_marginal(pooled.counts)
        gains = (
            pooled.log_marginal(pooled.counts[first] + pooled.counts[second])
            - alone[first]
            - alone[second]
        )
        for pair in np.argsort(-gains)[:MERGES]:
            kept, gone = used[first[pair]], used[second[pair]]
            merged = probs.clone()
            merged[:, kept] += merged[:, gone]
            merged[:, gone] = 0
            yield merged

    def _evidence(self, counts: Tensor) -> Evidence:
        starts = np.cumsum((0, *self.prior.sizes[:-1]))
        return Evidence(counts.double().numpy(), self.prior.words[0].numpy(), starts)
