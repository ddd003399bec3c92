"""Generative models, as Pyro programs, and the parts that they are declared from."""

from dpyseg.models.base import Model, Simulation
from dpyseg.models.borders import Borders
from dpyseg.models.classes import TaughtClasses
from dpyseg.models.dpy import DPY, PottsMixture, ThesisDPY
from dpyseg.models.hierarchical import HPY, MultiImageDPY
from dpyseg.models.kernels import (
    ContourKernel,
    DistanceKernel,
    GraphKernel,
    Independent,
    Kernel,
    KernelProduct,
    KernelSum,
    Matern,
    SquaredExponential,
    WeightedKernel,
)
from dpyseg.models.label_terms import KnownLabels, LabelTerm, Potentials, Potts
from dpyseg.models.likelihoods.base import ConjugateLikelihood, Likelihood
from dpyseg.models.likelihoods.counts import Appearance, Poisson
from dpyseg.models.likelihoods.gaussian import Gaussian
from dpyseg.models.observers import Observers
from dpyseg.models.rlda import RLDA
from dpyseg.models.settings import Learned
from dpyseg.models.sticks import DirichletProcess, PitmanYor

__all__ = [
    "DPY",
    "HPY",
    "RLDA",
    "Appearance",
    "Borders",
    "ConjugateLikelihood",
    "ContourKernel",
    "DirichletProcess",
    "DistanceKernel",
    "Gaussian",
    "GraphKernel",
    "Independent",
    "Kernel",
    "KnownLabels",
    "LabelTerm",
    "KernelProduct",
    "KernelSum",
    "Learned",
    "Likelihood",
    "Matern",
    "Model",
    "MultiImageDPY",
    "Observers",
    "PitmanYor",
    "Poisson",
    "Potentials",
    "Potts",
    "PottsMixture",
    "Simulation",
    "SquaredExponential",
    "TaughtClasses",
    "ThesisDPY",
    "WeightedKernel",
]
