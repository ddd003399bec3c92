"""Objectives, optimisers, starts and search."""

from dpyseg.inference.elbo import FastELBO
from dpyseg.inference.natural_gradient import NaturalGradient
from dpyseg.inference.topic_elbo import TopicELBO

__all__ = ["FastELBO", "NaturalGradient", "TopicELBO"]
