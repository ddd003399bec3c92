"""Covariances of the Gaussian-process layers: which superpixels tend to share a segment."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from pyro.distributions import constraints
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from dpyseg.models.basis import Basis
from dpyseg.models.settings import Learned, current_value, initial_value
from dpyseg.preprocessing.checks import check_count, check_positive, make_plain
from dpyseg.preprocessing.graph import Graph

MAX_RANK = 512


class NotPositiveDefinite(ValueError):
    """A kernel whose matrix is no covariance."""


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """Subclass this and write `covariance`.

    The matrix is scaled to unit diagonal and cut to `rank`. What the cut loses becomes
    independent noise, of variance `least_noise` or more.
    """

    rank: int = 48
    least_noise: float = 0.01
    #: Set this in a kernel that reads `graph.contours`: its ELBOs are conditional on them.
    uses_contours: ClassVar[bool] = False

    def __post_init__(self) -> None:
        make_plain(self)
        check_count("rank", self.rank, MAX_RANK)
        if not 1e-4 <= self.least_noise < 1:
            raise ValueError(f"least_noise must lie in [0.0001, 1), not {self.least_noise!r}")

    def covariance(self, graph: Graph) -> np.ndarray | Tensor:
        """(N, N): the covariance of a layer between superpixels."""
        raise NotImplementedError(f"{type(self).__name__} must define covariance(graph)")

    def loadings(self, graph: Graph) -> Tensor:
        """(N, rank or fewer): A, with A A' close to the correlation matrix."""
        matrix = torch.as_tensor(self.covariance(graph)).double()
        if matrix.shape != (len(graph), len(graph)):
            raise ValueError(
                f"{self!r} gave shape {tuple(matrix.shape)} for {len(graph)} superpixels"
            )
        scale = matrix.diagonal().rsqrt()
        correlation = matrix * scale * scale[:, None]
        if not torch.allclose(correlation, correlation.T, atol=1e-5):  # also false for NaN
            raise NotPositiveDefinite(
                f"kernel {self!r} is not positive definite: "
                "it must be finite and symmetric, with a positive diagonal"
            )
        values, vectors = torch.linalg.eigh(correlation.detach())
        if values[0] < -1e-6 * values[-1]:
            raise NotPositiveDefinite(
                f"kernel {self!r} is not positive definite: it has the eigenvalue {values[0]:.3g}"
            )
        if correlation.requires_grad:  # eigenvectors jump as a setting is learned; landmarks do not
            landmarks = _landmarks(graph.centres, self.rank)
            return _nystrom(correlation[:, landmarks], landmarks)
        return vectors[:, -self.rank :] * values[-self.rank :].clamp(min=0).sqrt()

    def basis(self, graph: Graph) -> Basis:
        return Basis.from_loadings(self.loadings(graph), self.least_noise, self.uses_contours)


@dataclass(frozen=True, kw_only=True)
class Independent(Kernel):
    """No correlation at all, which turns the DPY into the plain Pitman-Yor process."""

    def loadings(self, graph: Graph) -> Tensor:
        return torch.zeros(len(graph), 1)


@dataclass(frozen=True)
class DistanceKernel(Kernel):
    """Correlation that depends on the distance between centres alone.

    The length scale is a share of the image's size, sqrt(height * width).
    """

    length_scale: float | Learned = 0.25

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("length_scale", initial_value(self.length_scale))

    def correlation(self, distance: Tensor) -> Tensor:
        """The correlation at a distance that is measured in length scales."""
        raise NotImplementedError(f"{type(self).__name__} must define correlation(distance)")

    def loadings(self, graph: Graph) -> Tensor:
        centres = torch.from_numpy(graph.centres)
        landmarks = _landmarks(graph.centres, self.rank)
        distance = (centres[:, None] - centres[landmarks]).norm(dim=-1)
        length_scale = current_value("length_scale", self.length_scale, constraints.positive)
        try:
            return _nystrom(self.correlation(distance / length_scale.cpu()), landmarks)
        except torch.linalg.LinAlgError as error:
            raise NotPositiveDefinite(f"kernel {self!r} is not positive definite") from error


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


@dataclass(frozen=True, kw_only=True)
class ContourKernel(Kernel):
    """Layers that are smooth within the image's contours and free to jump across them.

    Neighbours are tied by the weight (border length / superpixel side) exp(-sharpness * contour).
    With L the graph's Laplacian and M the areas in thousandths of the image, a layer solves
    (L + decay M) u = sqrt(M) z for white noise z: a Matern field on the graph. A larger `decay`
    shortens its reach. The default leaves it to the contours to end a segment, so on a graph
    that has none the decay is at least 0.03.
    """

    sharpness: float = 15.0
    decay: float = 0.0003
    rank: int = 24
    least_noise: float = 0.04
    uses_contours: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("sharpness", self.sharpness)
        check_positive("decay", self.decay)

    def loadings(self, graph: Graph) -> Tensor:
        ties = (
            graph.lengths / np.sqrt(graph.areas.mean()) * np.exp(-self.sharpness * graph.contours)
        )
        mass = 1000 * graph.areas / graph.areas.sum()
        adjacency = graph.adjacency(ties)
        decay = self.decay if graph.contours.any() else max(self.decay, 0.03)
        operator = sparse.diags_array(adjacency.sum(1) + decay * mass) - adjacency
        solver = splu(operator.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        return _leading_correlations(solver, torch.from_numpy(mass)[:, None], self.rank)


def _leading_correlations(solver: SuperLU, mass: Tensor, rank: int) -> Tensor:
    """Loadings of u = G z, where G = operator^-1 sqrt(mass), with no (N, N) matrix.

    This is a randomised SVD (Halko, Martinsson and Tropp) of G with its rows normalised.
    """

    def solve(columns: Tensor) -> Tensor:
        return torch.from_numpy(solver.solve(columns.numpy()))

    count = len(mass)
    rng = np.random.default_rng(0)  # the kernel is one fixed function of the graph
    probes = torch.from_numpy(rng.standard_normal((count, rank + 24)))
    draws = solve(mass.sqrt() * probes)
    rough_variance = draws.square().mean(1, keepdim=True)
    directions = torch.linalg.qr(mass.sqrt() * solve(draws / rough_variance)).Q
    captured = solve(mass.sqrt() * directions)
    # Fresh probes measure the small variance that lies outside those directions.
    probes = torch.from_numpy(rng.standard_normal((count, 32)))
    missed = solve(mass.sqrt() * (probes - directions @ (directions.T @ probes)))
    captured /= (captured.square().sum(1) + missed.square().mean(1)).sqrt()[:, None]
    return captured @ torch.linalg.eigh(captured.T @ captured).eigenvectors[:, -rank:]


def _landmarks(centres: np.ndarray, count: int) -> list[int]:
    """Superpixels spread evenly over the image: each is the farthest from those before it."""
    distance = np.linalg.norm(centres - centres.mean(0), axis=1)
    chosen = [int(distance.argmin())]
    distance[:] = np.inf
    while len(chosen) < min(count, len(centres)):
        distance = np.minimum(distance, np.linalg.norm(centres - centres[chosen[-1]], axis=1))
        distance[chosen] = -1
        chosen.append(int(distance.argmax()))
    return chosen


def _nystrom(correlation: Tensor, landmarks: list[int]) -> Tensor:
    """Loadings from the (N, R) correlations with R landmarks. They vary smoothly with them."""
    inner = correlation[landmarks] + 1e-6 * torch.eye(len(landmarks))
    return torch.linalg.solve_triangular(torch.linalg.cholesky(inner), correlation.T, upper=False).T
