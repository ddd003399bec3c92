"""One Markov chain: the order of its steps, the steps on added sites, and its draws."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.reference.added import AddedSites, Point
from dpyseg.inference.reference.priors import Layers, Sticks
from dpyseg.inference.reference.regions import (
    Clusters,
    move_categories,
    move_clusters,
    sweep_labels,
)
from dpyseg.inference.reference.target import Regions
from dpyseg.models.distributions import FirstLayer

LEAPFROG_STEPS = 4
#: The shares of accepted steps to which warm-up tunes the random walks and Hamiltonian steps.
WALK_ACCEPTANCE, HAMILTONIAN_ACCEPTANCE = 0.44, 0.8


@dataclass(eq=False)
class Chain:
    added: AddedSites
    clusters: Sequence[Clusters]
    point: Point
    state: list[Regions]
    scales: np.ndarray  #: of the steps on each added number
    rng: np.random.Generator
    step_size: float = 0.3  #: of the leapfrog steps, in units of `scales`

    @property
    def log_joint(self) -> float:
        return self.point.target.log_joint(self.state)

    def sweep(self, tuning: float = 0.0, factors: Sequence[tuple[Any, Any]] = ()) -> None:
        """Update everything once. `tuning` is the rate at which the sizes of steps adapt.

        `factors` are further tables on each image's labels and classes, as in `Target.plus`.
        """
        for number in range(self.added.hyperparameters):
            self._walk(number, tuning)
        if self.added.size > self.added.hyperparameters:
            self._hamiltonian_step(tuning)
        target = self.point.target.plus(factors) if factors else self.point.target
        # The steps above sum out the categories of empty regions, and the moves below read them.
        if target.categories:
            self._category_sticks = move_categories(target, self.state, self.rng)
        for number, clusters in enumerate(self.clusters):
            move_clusters(target, self.state, number, clusters, self.rng)
        self._appearances, self._priors = sweep_labels(target, self.state, self.rng)

    def _walk(self, number: int, tuning: float) -> None:
        """Metropolis on one hyperparameter. The layers follow it, since only their noise is held."""
        position = self.point.position.copy()
        position[number] += 2 * self.scales[number] * self.rng.standard_normal()
        try:
            point = self.added.at(position, self.point)
        except ValueError, torch.linalg.LinAlgError:  # a value so extreme that float32 fails
            chance = 0.0
        else:
            state = point.target.reweighed(self.state)
            chance = _chance(point.target.log_joint(state) - self.log_joint)
            if self.rng.random() < chance:
                self.point, self.state = point, state
        self.scales[number] *= np.exp(tuning * (chance - WALK_ACCEPTANCE))

    def _hamiltonian_step(self, tuning: float) -> None:
        """On all the other added sites at once, given the labels."""
        moving = np.arange(self.added.size) >= self.added.hyperparameters
        position, momentum = self.point.position, self.rng.standard_normal(len(moving))
        steps = self.step_size * self.rng.uniform(0.5, 1.5) * self.scales * moving
        density, first_slope = self.added.log_conditional(position, self.state)
        before, slope = density - momentum @ momentum / 2, np.where(moving, first_slope, 0)
        try:
            for _ in range(LEAPFROG_STEPS):
                momentum = momentum + steps * slope / 2
                position = position + steps * momentum
                density, slope = self.added.log_conditional(position, self.state)
                momentum = momentum + steps * (slope := np.where(moving, slope, 0)) / 2
            chance = _chance(density - momentum @ momentum / 2 - before)
        except ValueError, torch.linalg.LinAlgError:
            chance = 0.0
        if self.rng.random() < chance:
            self.point = self.added.at(position, self.point)
        self.step_size *= np.exp(tuning * (chance - HAMILTONIAN_ACCEPTANCE))
        # The mean square of a score is the curvature, to which each scale is thus tuned.
        curvature = np.nan_to_num((first_slope * self.scales)[moving] ** 2, nan=1).clip(max=25)
        self.scales[moving] /= np.sqrt(1 + tuning / 4 * (curvature - 1))

    def draw(self) -> dict[str, Tensor]:
        """The value of every latent site of the model, after the latest sweep."""
        structure = self.point.structure
        values: dict[str, Any] = self.point.values | self._appearances
        values |= {name: structure.sites[name].prior.sample() for name in structure.unused}
        if site := structure.category_sticks:
            values[site.name] = Sticks.proportions(self._category_sticks)
        for image, (labels, classes, _), drawn in zip(
            structure.images, self.state, self._priors, strict=True
        ):
            values[image.labels.name] = labels
            if image.categories:
                values[image.categories.name] = classes[:, None]
            if image.sticks and image.layers and image.basis:
                values[image.sticks.name], layers = drawn[:, 0], drawn[:, 1:]
                if type(image.labels.prior) is not FirstLayer:
                    layers = Layers.explicit(labels, drawn, image.basis, self.rng)
                values[image.layers.name] = layers
            elif image.sticks:
                values[image.sticks.name] = Sticks.proportions(drawn)
        return {
            name: torch.as_tensor(values[name]).to("cpu", site.value.dtype, copy=True)
            for name, site in structure.sites.items()
            if not site.observed
        }


def _chance(log_ratio: float) -> float:
    return float(np.exp(min(log_ratio, 0.0))) if np.isfinite(log_ratio) else 0.0
