"""Kernels that fall with the distance between superpixels, in the image or in their values."""

import math
from dataclasses import dataclass, field, fields

import numpy as np
import torch
from torch import Tensor

from dpyseg.models.kernels.base import Kernel, NotPositiveDefinite, graph_of, unit_variances
from dpyseg.models.kernels.low_rank import (
    nystrom,
    spread_landmarks,
    with_unit_diagonal,
    with_unit_spread,
)
from dpyseg.models.kernels.sites import kernel_setting
from dpyseg.models.settings import Setting, check_setting
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.graph import Graph

MOST_DIFFERENCES = 2**22  # held in memory at once, since values may have hundreds of columns


@dataclass(frozen=True)
class DistanceKernel(Kernel):
    """Correlation that depends on the distance between superpixels alone.

    That is the distance between centres, and the length scale is a share of the image's size,
    sqrt(height * width). With `on`, it is the distance between rows of ``scene.values[on]``, and
    the length scale is in units of their spread: the root mean square distance from their mean.
    """

    length_scale: Setting = 0.25
    #: The name of the scene's values in which to measure distance. None takes the centres.
    on: str | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting("length_scale", self.length_scale)
        if not isinstance(self.on, str | None):
            raise TypeError(f"on must be the name of a scene's values, not {self.on!r}")

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # `dataclass` replaces an inherited repr, but keeps one that the class itself holds.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        names = [each.name for each in fields(self) if each.repr and each.name != "on"]
        names += [] if self.on is None else ["on"]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{type(self).__qualname__}({settings})"

    @property
    def uses_values(self) -> bool:  # type: ignore[override]
        return self.on is not None

    def correlation(self, distance: Tensor) -> Tensor:
        """The correlation at a distance that is measured in length scales."""
        raise NotImplementedError(f"{type(self).__name__} must define correlation(distance)")

    def covariance(self, graph: Graph | Scene) -> Tensor:
        positions = self._positions(graph_of(graph))
        return with_unit_diagonal(self._between(positions, positions))

    def variances(self, graph: Graph) -> Tensor:
        return unit_variances(graph)

    def loadings(self, graph: Graph) -> Tensor:
        positions = self._positions(graph)
        landmarks = spread_landmarks(positions, self.rank)
        try:
            return nystrom(self._between(positions, positions[landmarks]), landmarks)
        except torch.linalg.LinAlgError as error:
            raise NotPositiveDefinite(f"kernel {self!r} is not positive definite") from error

    def _positions(self, graph: Graph) -> np.ndarray:
        if self.on is None:
            return graph.centres
        if self.on not in graph.values:
            raise ValueError(
                f"{self!r} needs a scene with the values {self.on!r}, "
                f"but was given the values {list(graph.values)}"
            )
        return with_unit_spread(np.asarray(graph.values[self.on], float).reshape(len(graph), -1))

    def _between(self, positions: np.ndarray, others: np.ndarray) -> Tensor:
        """(N, M): the correlations between (N, D) and (M, D) positions."""
        blocks = torch.from_numpy(positions).split(max(1, MOST_DIFFERENCES // others.size))
        columns = torch.from_numpy(others)
        distance = torch.cat([(rows[:, None] - columns).norm(dim=-1) for rows in blocks])
        return self.correlation(distance / kernel_setting("length_scale", self.length_scale))


@dataclass(frozen=True)
class SquaredExponential(DistanceKernel):
    """exp(-d^2 / 2): very smooth layers, and so rounded segments."""

    def correlation(self, distance: Tensor) -> Tensor:
        return torch.exp(-distance.square() / 2)


@dataclass(frozen=True)
class Matern(DistanceKernel):
    """The Matern kernel of smoothness 1/2, 3/2 or 5/2: rougher layers and more ragged borders."""

    smoothness: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.smoothness not in (0.5, 1.5, 2.5):
            raise ValueError(f"smoothness must be 0.5, 1.5 or 2.5, not {self.smoothness!r}")

    def correlation(self, distance: Tensor) -> Tensor:
        x = math.sqrt(2 * self.smoothness) * distance
        polynomial = 1 + (self.smoothness > 1) * x + (self.smoothness > 2) * x.square() / 3
        return polynomial * torch.exp(-x)
