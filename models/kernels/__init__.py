"""Covariances of the Gaussian-process layers: which superpixels tend to share a segment."""

from dpyseg.models.kernels.base import (
    Independent,
    Kernel,
    KernelProduct,
    KernelSum,
    NotPositiveDefinite,
    WeightedKernel,
    graph_of,
    is_built_in,
)
from dpyseg.models.kernels.contours import ContourKernel, GraphKernel
from dpyseg.models.kernels.distance import DistanceKernel, Matern, SquaredExponential

__all__ = [
    "ContourKernel",
    "DistanceKernel",
    "GraphKernel",
    "Independent",
    "Kernel",
    "KernelProduct",
    "KernelSum",
    "Matern",
    "NotPositiveDefinite",
    "SquaredExponential",
    "WeightedKernel",
    "graph_of",
    "is_built_in",
]
