"""Objectives, optimisers, starts and search."""

from dpyseg.inference.elbo import FastELBO
from dpyseg.inference.natural_gradient import NaturalGradient

__all__ = ["FastELBO", "NaturalGradient"]
