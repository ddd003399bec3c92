"""Making a start agree with what is known of single superpixels' labels."""

import numpy as np
from scipy.spatial import KDTree

from dpyseg.models.label_terms import IMPOSSIBLE
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing.graph import Graph

DECISIVE = 2.0  # the nats by which a label must lead all others for a start to take it


def potentials_of(image: ImageStructure) -> np.ndarray:
    """(N, T): the log factors on each label, added up, or (N, 0) if there are none."""
    tables = [table.detach().cpu().numpy() for table in image.potentials]
    return np.sum(tables, 0) if tables else np.zeros((len(image.labels.value), 0))


def only_labels(potentials: np.ndarray) -> np.ndarray:
    """(M,): the one label that each row of (M, T) potentials allows, or -1 if it allows more."""
    if potentials.shape[1] < 2:
        return np.full(len(potentials), -1)
    allowed = potentials > IMPOSSIBLE / 2
    return np.where(allowed.sum(1) == 1, allowed.argmax(1), -1)


def in_conflict(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether two results of `only_labels` are both known, and differ."""
    return (first != second) & (np.minimum(first, second) >= 0)


def respecting(
    image: ImageStructure, graph: Graph, labels: np.ndarray, spread: bool = True
) -> np.ndarray:
    """Renumber, merge and split a start's regions as the image's potentials ask.

    With `spread`, each superpixel follows the nearest one in its region whose label is decided.
    Otherwise, or if there is none, its region takes the free label that suits it best.
    """
    if not image.potentials or image.size == 1:
        return labels
    table = potentials_of(image)
    second, first = np.sort(table, 1)[:, -2:].T
    decided, best = first - second > DECISIVE, table.argmax(1)
    free, result = ~np.isin(np.arange(image.size), best[decided]), np.empty_like(labels)
    for region in np.unique(labels):
        inside = labels == region
        if spread and len(seeds := np.flatnonzero(inside & decided)):
            result[inside] = best[
                seeds[KDTree(graph.centres[seeds]).query(graph.centres[inside])[1]]
            ]
        elif (inside := inside & ~decided).any():
            result[inside] = label = (
                table[inside].sum(0) + DECISIVE * inside.sum() * free
            ).argmax()
            free[label] = False
    return np.where(decided, best, result)
