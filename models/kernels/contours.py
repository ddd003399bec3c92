"""Kernels on the graph of superpixels, with and without its contours."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import SuperLU, splu
from torch import Tensor

from dpyseg.models.kernels.base import Kernel, graph_of, unit_variances
from dpyseg.models.kernels.low_rank import compressed
from dpyseg.preprocessing.checks import check_positive
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.graph import Graph


@dataclass(frozen=True, kw_only=True)
class GraphKernel(Kernel):
    """Layers that spread from neighbour to neighbour. This is the default.

    Neighbours are tied by the length of their border, in sides of a superpixel. With L the graph's
    Laplacian and M the areas in thousandths of the image, a layer solves
    (L + decay M) u = sqrt(M) z for white noise z: a Matern field on the graph. A larger `decay`
    shortens its reach.
    """

    decay: float = 0.03
    rank: int = 24
    least_noise: float = 0.04

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("decay", self.decay)

    def covariance(self, graph: Graph | Scene) -> Tensor:
        solver, mass = self._equation(graph_of(graph))
        root = torch.from_numpy(solver.solve(np.diag(mass[:, 0].sqrt().numpy())))
        root /= root.norm(dim=1, keepdim=True)
        return root @ root.T

    def variances(self, graph: Graph) -> Tensor:
        return unit_variances(graph)

    def loadings(self, graph: Graph) -> Tensor:
        return _leading_correlations(*self._equation(graph), self.rank)

    def _equation(self, graph: Graph) -> tuple[SuperLU, Tensor]:
        """L + decay M, factorised, and the diagonal of M as an (N, 1) column."""
        ties, decay = self._ties_and_decay(graph)
        mass, adjacency = 1000 * graph.areas / graph.areas.sum(), graph.adjacency(ties)
        operator = sparse.diags_array(adjacency.sum(1) + decay * mass) - adjacency
        solver = splu(operator.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})
        return solver, torch.from_numpy(mass)[:, None]

    def _ties_and_decay(self, graph: Graph) -> tuple[np.ndarray, float]:
        return graph.relative_lengths, self.decay


@dataclass(frozen=True, kw_only=True)
class ContourKernel(GraphKernel):
    """Layers that are smooth within the image's contours and free to jump across them.

    It is `GraphKernel` with each tie weakened by exp(-sharpness * contour). The default leaves it
    to the contours to end a segment, so on a graph that has none the decay is at least 0.03.

    Declare it with ``borders=None``, or the model reads the contours twice.
    """

    sharpness: float = 15.0
    decay: float = 0.0003
    uses_contours: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("sharpness", self.sharpness)

    def _ties_and_decay(self, graph: Graph) -> tuple[np.ndarray, float]:
        ties = graph.relative_lengths * np.exp(-self.sharpness * graph.contours)
        return ties, self.decay if graph.contours.any() else max(self.decay, 0.03)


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
    return compressed(captured, rank)
