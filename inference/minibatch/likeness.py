"""How far the regions of one image look like the categories of the whole collection."""

import numpy as np
import torch
from torch.nn import functional as F

from dpyseg.inference.bounds.categories import SharedFactors, pooled
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.tracing.structure import ImageStructure

LEAST = 1e-3  # so that a category which occurs ranks above one which does not
REGION_DRAWS = 3.2  # what a region of any size is worth in one table, when its category is doubted
#: Divides the log odds where `Content` is observed, whose words agree even when they are wrong.
CONTENT_TEMPERATURE = 1.35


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


def tempered_log_odds(
    image: ImageStructure, regions: np.ndarray, shared: SharedFactors
) -> torch.Tensor:
    """(M, K): of the category of each of the (N,) regions, up to a constant.

    The model takes a region's superpixels for independent draws, and so is sure of any large one.
    But they err together, and here each region is worth the same few draws.
    """
    statistics = pooled(F.one_hot(torch.tensor(regions).long()), image).cpu().double()
    worth = REGION_DRAWS * len(shared.blocks.sizes) ** 0.5  # the tables partly say the same
    draws = shared.blocks.draw_count(statistics).clamp(min=worth)
    return shared.scores(statistics * (worth / draws)[:, None])


def categories_in_use(model: HierarchicalModel, shared: SharedFactors) -> np.ndarray:
    """Those that a collection's regions have taken. The others are still at their prior."""
    if not len(shared.sticks):
        return np.zeros(1, int)
    prior = model.category_sticks.proportions(len(shared.sticks), "category")
    stops, passes = shared.sticks[:, 0] - prior.concentration1, shared.sticks[-1:, 1]
    return np.flatnonzero(torch.cat([stops, passes - prior.concentration0[-1]]) > 0.5)
