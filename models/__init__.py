"""Generative models, as Pyro programs, and the parts that they are declared from."""

from dpyseg.models.appearance import Appearance
from dpyseg.models.base import Model, Simulation
from dpyseg.models.dpy import DPY, ThesisDPY
from dpyseg.models.hierarchical import HPY, MultiImageDPY
from dpyseg.models.kernels import (
    ContourKernel,
    DistanceKernel,
    Independent,
    Kernel,
    Matern,
    SquaredExponential,
)
from dpyseg.models.rlda import RLDA
from dpyseg.models.settings import Learned
from dpyseg.models.sticks import DirichletProcess, PitmanYor

__all__ = [
    "DPY",
    "HPY",
    "RLDA",
    "Appearance",
    "ContourKernel",
    "DirichletProcess",
    "DistanceKernel",
    "Independent",
    "Kernel",
    "Learned",
    "Matern",
    "Model",
    "MultiImageDPY",
    "PitmanYor",
    "Simulation",
    "SquaredExponential",
    "ThesisDPY",
]
