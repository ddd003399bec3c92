"""One Markov chain: the order of its steps, and its draws."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dpyseg.inference.reference.added import Point
from dpyseg.inference.reference.added_steps import AddedSteps
from dpyseg.inference.reference.priors import Layers, Sticks
from dpyseg.inference.reference.regions import (
    Clusters,
    move_categories,
    move_clusters,
    sweep_labels,
)
from dpyseg.inference.reference.target import Factors, Regions
from dpyseg.models.distributions import FirstLayer


@dataclass(eq=False)
class Chain:
    added_steps: AddedSteps
    clusters: Sequence[Clusters]
    point: Point
    state: list[Regions]
    rng: np.random.Generator
    on_sweep: Callable[[], object]

    @property
    def log_joint(self) -> float:
        return self.point.target.log_joint(self.state)

    def sweep(self, tuning: float = 0.0, factors: Factors = ()) -> None:
        """Update everything once. `tuning` is the rate at which the sizes of steps adapt.

        `factors` are further tables on each image's labels and classes, as in `Target.plus`.
        """
        self.point, self.state = self.added_steps(self.point, self.state, tuning, factors)
        target = self.point.target.plus(factors)
        # The steps above sum out the categories of empty regions, and the moves below read them.
        if target.categories:
            self._category_sticks = move_categories(target, self.state, self.rng)
        for number, clusters in enumerate(self.clusters):
            move_clusters(target, self.state, number, clusters, self.rng)
        self._appearances, self._priors = sweep_labels(target, self.state, self.rng)
        self.on_sweep()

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
