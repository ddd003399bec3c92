"""How a model observes a table of counts or values through the superpixels' classes."""

import copy
from dataclasses import dataclass
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from pyro.distributions import constraints
from pyro.distributions.util import broadcast_shape
from pyro.ops.indexing import Vindex
from torch import Tensor

from dpyseg.models.distributions import LazyDistribution
from dpyseg.models.likelihoods.base import ConjugateLikelihood, Likelihood
from dpyseg.preprocessing.data import Scene

_MEASUREMENTS: WeakKeyDictionary[Scene, dict[Any, Any]] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Measurement:
    """One table of one image, and how much each of its rows counts."""

    table: Tensor  #: (N, D)
    areas: Tensor  #: (N,) of the superpixels, in pixels
    weight: float = 1.0  #: tau, the power on the likelihood
    visible: Tensor | None = None  #: (N,): 0 for rows that are held out, and 1 for the others

    @classmethod
    def of(cls, scene: Scene, name: str, detail: float | None, factor: float = 1.0) -> Self:
        """A model may be run hundreds of times on one scene, so this is remembered."""
        known = _MEASUREMENTS.setdefault(scene, {})
        key = name, detail, factor, scene.measurements[name]._version  # it counts changes in place
        if key not in known:
            known[key] = cls._measured(scene, name, detail and detail * factor)
        return known[key]

    @classmethod
    def _measured(cls, scene: Scene, name: str, detail: float | None) -> Self:
        """tau makes an average superpixel worth `detail` draws. A row of values is one draw."""
        table, weight = scene.measurements[name], detail or 1.0
        if name in scene.counts:
            totals = table.sum(-1)
            drawn = totals[totals > 0]
            weight = detail / drawn.double().mean().item() if detail and len(drawn) else 1.0
        visible = None if scene.visible is None else torch.from_numpy(scene.visible).to(table)
        return cls(table, torch.from_numpy(scene.graph.areas).to(table), weight, visible)

    def shown(self, rows: Tensor, axis: int = -1) -> Tensor:
        """Zero the held-out superpixels, which lie along the last axis or the one before."""
        if self.visible is None:
            return rows
        return rows * (self.visible if axis == -1 else self.visible[:, None])

    def statistics(self, likelihood: ConjugateLikelihood, x: Tensor | None = None) -> Tensor:
        """(N, S), before the weight."""
        x = self.table if x is None else x.float()
        return self.shown(likelihood.statistics(x, self.areas), -2)


class ClassConditional(LazyDistribution):
    """The counts or values of each superpixel: p(x_i | parameters[class of i]) ** weight.

    The class is the superpixel's label or, given (..., T, 1) categories, that label's category.
    Each parameter is (..., K, ...), and has `event_dims` axes after that of the classes. The weight
    tempers the density only, and not the draws.
    """

    support = constraints.independent(constraints.real, 1)

    def __init__(
        self,
        likelihood: Likelihood,
        parameters: dict[str, Tensor],
        event_dims: dict[str, int],
        measurement: Measurement,
        labels: Tensor,
        categories: Tensor | None = None,
    ) -> None:
        self.likelihood, self.parameters, self.event_dims = likelihood, parameters, event_dims
        self.measurement, self.labels, self.categories = measurement, labels, categories
        batches = [(*x.shape[: -1 - event_dims[name]], 1) for name, x in parameters.items()]
        shape = measurement.table.shape
        super().__init__(broadcast_shape(*batches, self.classes.shape, shape[:1]), shape[1:])

    @property
    def weight(self) -> float:
        return self.measurement.weight

    @property
    def classes(self) -> Tensor:
        if self.categories is None:
            return self.labels
        if self.categories.ndim == 2:
            return self.categories[:, 0][self.labels]
        if self.categories.shape[-2] == 1:  # one region, or values that Pyro is enumerating
            return self.categories
        return Vindex(self.categories.mT.unsqueeze(-2))[..., self.labels]

    def given(self, labels: Tensor) -> Self:
        """The same distribution under other labels."""
        other = copy.copy(self)
        other.labels = labels
        return other

    def sample(self, sample_shape: Any = ()) -> Tensor:
        like = self.measurement.table.expand(self._extended_shape(sample_shape))
        return self.likelihood.draw(self._per_superpixel(), like, self.measurement.areas)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(self._per_superpixel(), value)

    def by_class(self, value: Tensor, count: int | None = None) -> Tensor:
        """(N, K): the log density of each superpixel under each class, or the first `count`."""
        parameters = {name: x[:count, None] for name, x in self.parameters.items()}
        return self._log_density(parameters, value).T

    def _log_density(self, parameters: dict[str, Tensor], value: Tensor) -> Tensor:
        log_density = self.likelihood.log_density(parameters, value, self.measurement.areas)
        return self.weight * self.measurement.shown(log_density).float()

    def _per_superpixel(self) -> dict[str, Tensor]:
        chosen = {}
        for name, table in self.parameters.items():
            events = (slice(None),) * self.event_dims[name]
            chosen[name] = Vindex(table.unsqueeze(-2 - len(events)))[..., self.classes, *events]
        return chosen
