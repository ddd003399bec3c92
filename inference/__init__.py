"""Objectives, optimisers, starts and search."""

from dpyseg.inference.bounds.elbo import FastELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.rlda.elbo import TopicELBO

__all__ = ["FastELBO", "NaturalGradient", "TopicELBO"]
