"""How far the categories in one image look as they do in the whole collection."""

import numpy as np
import torch
from torch.nn import functional as F

from dpyseg.inference.bounds.categories import SharedFactors, pooled
from dpyseg.models.tracing.structure import ImageStructure

LEAST = 1e-3  # so that a category which occurs ranks above one which does not


def likeness(
    image: ImageStructure, categories: np.ndarray, shared: SharedFactors, prior: SharedFactors
) -> np.ndarray:
    """(K,), up to 1, given the (N,) categories of the superpixels.

    It is 1 less half the squared distance between the likelihoods' profiles. For histograms, that
    is their mean Bhattacharyya coefficient.
    """
    members = F.one_hot(torch.tensor(categories).long(), len(shared.appearance))
    here, blocks = pooled(members, image).cpu().double(), shared.blocks
    # A prior on counts is made of pseudo-counts. Any other is not in the form of statistics.
    parts = blocks.split(shared.appearance, prior.appearance)
    usual = torch.cat([q if own.describes == "counts" else q - p for own, q, p in parts], 1)
    first, second = (blocks.profile(table, prior.appearance[0]) for table in (here, usual))
    return (1 - (first - second).square().sum(1) / 2).clamp(min=LEAST).numpy()
