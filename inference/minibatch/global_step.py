"""Stochastic variational inference over minibatches of images (Hoffman, Blei, Wang and Paisley).

Nothing is kept per image but the regions of a bounded sample, on which the moves are judged.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.minibatch.local_step import ImageStatistics
from dpyseg.inference.search.category_moves import FULL_SWEEPS, RegionMixture
from dpyseg.preprocessing.checks import make_plain

SAMPLE_IMAGES = 512
BATCHES_BETWEEN_MOVES = 8


@dataclass(frozen=True)
class Schedule:
    """Which images each minibatch holds. It depends on nothing but these numbers."""

    images: int
    batch_size: int
    batches: int
    seed: int

    def __post_init__(self) -> None:
        make_plain(self)

    def order(self, epoch: int) -> np.ndarray:
        return np.random.default_rng([self.seed, epoch]).permutation(self.images)

    def sample(self) -> list[int]:
        """The images whose regions are kept: those that the first epoch visits first."""
        return self.order(0)[:SAMPLE_IMAGES].tolist()

    def batch(self, number: int) -> tuple[int, list[int]]:
        """A minibatch's epoch and images."""
        per_epoch = -(-self.images // self.batch_size)
        epoch, place = divmod(number, per_epoch)
        return epoch, np.array_split(self.order(epoch), per_epoch)[place].tolist()

    def step_size(self, number: int) -> float:
        """Falls as Robbins and Monro ask, but never below the share of the images in a batch."""
        return min(1.0, max((number + 10) ** -0.8, self.batch_size / self.images))


@dataclass(frozen=True, eq=False)
class TrainingState:
    """The whole state of a run between two minibatches."""

    prior: SharedFactors
    shared: SharedFactors
    regions: dict[int, Tensor]  #: the latest regions of each image in the sample
    #: For each minibatch so far, its estimate of the whole collection's ELBO.
    history: tuple[float, ...] = ()

    @classmethod
    def begin(
        cls, prior: SharedFactors, regions: dict[int, Tensor], truncation: int, schedule: Schedule
    ) -> TrainingState:
        rng = np.random.default_rng(schedule.seed)
        mixture = _mixture(prior, regions, truncation, schedule)
        return cls(prior, mixture.search(mixture.initial(rng), rng).shared, regions)

    def advanced(
        self, batch: Sequence[ImageStatistics], truncation: int, schedule: Schedule
    ) -> TrainingState:
        """Take the global step from a minibatch's statistics and, now and then, try the moves."""
        number, scale = len(self.history), schedule.images / len(batch)
        table = torch.cat([image.regions for image in batch])
        optimum = self.prior.updated(self.shared.scores(table).softmax(1), table, scale)
        elbo = scale * sum(image.elbo for image in batch) - self.shared.divergence(self.prior)
        shared, regions = self.shared.towards(optimum, schedule.step_size(number)), {**self.regions}
        for index, image in zip(schedule.batch(number)[1], batch, strict=True):
            if index in regions:
                regions[index] = image.regions[shared.occupied(image.regions)]
        if (number + 1) % BATCHES_BETWEEN_MOVES == 0 or number + 1 == schedule.batches:
            mixture = _mixture(self.prior, regions, truncation, schedule)
            settled = mixture.settle(mixture.given(shared).probs, FULL_SWEEPS)
            found = mixture.search(settled, np.random.default_rng([schedule.seed, number]))
            # Without a move, a sample knows less than the minibatches, unless it is everything.
            if found is not settled or len(regions) == schedule.images:
                shared = found.shared
        return replace(self, shared=shared, regions=regions, history=(*self.history, elbo))


def _mixture(
    prior: SharedFactors, regions: dict[int, Tensor], truncation: int, schedule: Schedule
) -> RegionMixture:
    table = torch.cat(list(regions.values()))
    empty = truncation * len(regions) - len(table)
    return RegionMixture(prior, table, empty, schedule.images / len(regions))
