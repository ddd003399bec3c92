"""Steps on the added sites. They need nothing but the program's own log density."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from dpyseg.inference.reference.added import AddedSites, Point, Proposal
from dpyseg.inference.reference.regions import draw_swap
from dpyseg.inference.reference.target import Factors, Regions

LEAPFROG_STEPS = 3
#: The shares of accepted steps to which warm-up tunes the random walks and Hamiltonian steps.
WALK_ACCEPTANCE, HAMILTONIAN_ACCEPTANCE = 0.44, 0.8
#: What a program raises at a value so extreme that float32 fails. Such a step is rejected.
FAILURES = ValueError, torch.linalg.LinAlgError

type Position = tuple[Point, list[Regions]]


@dataclass(eq=False)
class AddedSteps:
    """One chain's steps, with their sizes."""

    added: AddedSites
    rng: np.random.Generator
    #: Of the log density along each number. That of a class's parameter is per superpixel.
    curvatures: np.ndarray
    step_size: float = 0.3  #: of the leapfrog steps, in standard deviations

    @classmethod
    def of(cls, added: AddedSites, proposal: Proposal, rng: np.random.Generator) -> Self:
        curvatures = proposal.scale**-2
        for members, rows in added.class_rows.items():
            curvatures[rows] = curvatures[rows].sum(0) / sum(len(added.data[n]) for n in members)
        return cls(added, rng, curvatures)

    def __call__(
        self, point: Point, state: list[Regions], tuning: float, factors: Factors
    ) -> Position:
        for number in range(self.added.hyperparameters):
            point, state = self._walk(point, state, number, tuning)
        if self.added.size > self.added.hyperparameters:
            point = self._hamiltonian(point, state, tuning)
        for members in self.added.class_rows:
            point, state = self._swap(point, state, members, factors)
        return point, state

    def _walk(self, point: Point, state: list[Regions], number: int, tuning: float) -> Position:
        """Metropolis on one hyperparameter. The layers follow it, as only their noise is held."""
        position = point.position.copy()
        position[number] += 2 * self.curvatures[number] ** -0.5 * self.rng.standard_normal()
        try:
            there = self.added.at(position, point)
            moved = there.target.reweighed(state)
            chance = _chance(there.target.log_joint(moved) - point.target.log_joint(state))
        except FAILURES:
            chance = 0.0
        self.curvatures[number] *= np.exp(2 * tuning * (WALK_ACCEPTANCE - chance))
        return (there, moved) if self.rng.random() < chance else (point, state)

    def _hamiltonian(self, point: Point, state: list[Regions], tuning: float) -> Point:
        """On all the other added sites at once, given the labels, which may thus set the masses."""
        added, counts = self.added, np.ones(self.added.size)
        for members, rows in added.class_rows.items():
            counts[rows] = np.bincount(_classes(state, members), minlength=len(rows))[:, None]
        moving = np.arange(added.size) >= added.hyperparameters
        scales = moving * (added.prior_curvatures + counts * self.curvatures) ** -0.5
        steps = self.step_size * self.rng.uniform(0.5, 1.5) * scales
        position, momentum = point.position, self.rng.standard_normal(added.size)
        density, slope = added.log_conditional(position, state)
        before, ratios = density - momentum @ momentum / 2, (slope * scales) ** 2
        try:
            for _ in range(LEAPFROG_STEPS):
                momentum = momentum + steps * slope / 2
                position = position + steps * momentum
                density, slope = added.log_conditional(position, state)
                momentum = momentum + steps * slope / 2
            chance = _chance(float(density - momentum @ momentum / 2 - before))
        except FAILURES:
            chance = 0.0
        if tuning:  # the mean square of a score is the curvature
            for rows in added.class_rows.values():
                ratios[rows] = np.average(ratios[rows], 0, counts[rows])
            self.curvatures[moving] *= 1 + tuning / 4 * (np.fmin(ratios[moving], 25) - 1)
            self.step_size *= np.exp(tuning * (chance - HAMILTONIAN_ACCEPTANCE))
        return added.at(position, point) if self.rng.random() < chance else point

    def _swap(
        self, point: Point, state: list[Regions], members: Sequence[int], factors: Factors
    ) -> Position:
        """Two classes trade ranks, which they cannot do unless their parameters go with them."""
        rows, swapped = self.added.class_rows[tuple(members)], list(state)
        if (swap := draw_swap(_classes(state, members), len(rows), self.rng)) is None:
            return point, state
        position = point.position.copy()
        position[rows] = position[rows[swap]]
        there = self.added.at(position, point)
        for number, (labels, classes, carried) in enumerate(state):
            if point.target.categories:
                swapped[number] = Regions(labels, swap[classes], carried)
            elif number in members:
                prior = there.target.images[number].prior
                carried = prior.moved(carried, swap[labels], swap, range(len(swap)))
                swapped[number] = Regions(swap[labels], classes, carried)
        new, old = there.target.plus(factors), point.target.plus(factors)
        chance = _chance(new.log_joint(swapped) - old.log_joint(state))
        return (there, swapped) if self.rng.random() < chance else (point, state)


def _classes(state: Sequence[Regions], members: Sequence[int]) -> np.ndarray:
    """Of all the superpixels of some images."""
    return np.concatenate([state[n].classes[state[n].labels] for n in members])


def _chance(log_ratio: float) -> float:
    return float(np.exp(min(log_ratio, 0.0))) if np.isfinite(log_ratio) else 0.0
