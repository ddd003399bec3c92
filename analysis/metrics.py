"""The region scores of the BSDS500 benchmark (Arbelaez, Maire, Fowlkes and Malik, 2011)."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Scores(NamedTuple):
    covering: float  #: how well the best segment overlaps each true one; 1 is perfect
    pri: float  #: the probabilistic Rand index: the share of pixel pairs agreed on; 1 is perfect
    vi: float  #: the variation of information, in bits; 0 is perfect


def agreement(labels: np.ndarray, truth: np.ndarray, areas: np.ndarray | None = None) -> Scores:
    """Score one labelling against another. Only the partitions matter, not the ids.

    Each entry is one pixel or, given positive `areas`, stands for that many.
    """
    ours, theirs, shared, our_sizes, their_sizes = _overlaps(labels, truth, areas)
    pixels = float(shared.sum())
    best = np.zeros(len(their_sizes))
    np.maximum.at(best, theirs, shared / (our_sizes[ours] + their_sizes[theirs] - shared))
    disputed = _pairs(our_sizes) + _pairs(their_sizes) - 2 * _pairs(shared)
    information = np.log2(our_sizes[ours] * their_sizes[theirs] / shared**2)
    return Scores(
        covering=float(best @ their_sizes / pixels),
        pri=1 - disputed / max(pixels * (pixels - 1) / 2, 1),
        vi=float(shared @ information / pixels),
    )


class Overlaps(NamedTuple):
    """How one person's segments overlap an image's superpixels: the occupied cells of the table.

    It scores a labelling of the superpixels exactly, without going back to the pixels.
    """

    superpixels: np.ndarray
    segments: np.ndarray
    areas: np.ndarray  #: in pixels

    @classmethod
    def of(cls, superpixels: np.ndarray, truth: np.ndarray) -> Overlaps:
        """From the superpixel and the true segment of each pixel."""
        rows, columns, shared = _overlaps(superpixels, truth)[:3]
        return cls(np.unique(superpixels)[rows], columns, shared)

    def agreement(self, labels: np.ndarray) -> Scores:
        """Of (N,) labels of the superpixels."""
        return agreement(labels[self.superpixels], self.segments, self.areas)

    def majority(self, count: int) -> np.ndarray:
        """(count,): the segment that holds most of each superpixel, or -1 if none holds any."""
        order = np.argsort(-self.areas, kind="stable")
        found, first = np.unique(self.superpixels[order], return_index=True)
        labels = np.full(count, -1)
        labels[found] = self.segments[order[first]]
        return labels


def pool(images: Iterable[Sequence[Scores]]) -> Scores:
    """Average each image's scores against its people, as the benchmark does.

    Covering is a mean over all human segmentations; the other two are means over images.
    """
    tables = [np.array(rows) for rows in images]
    _, pri, vi = np.mean([table.mean(0) for table in tables], axis=0)
    return Scores(float(np.concatenate(tables)[:, 0].mean()), float(pri), float(vi))


def adjusted_rand(labels: np.ndarray, truth: np.ndarray) -> float:
    """The Rand index, rescaled so that chance gives 0 and the same partition 1."""
    shared, ours, theirs = map(_pairs, _overlaps(labels, truth)[2:])
    if shared == ours == theirs:
        return 1.0
    chance = ours * theirs / (labels.size * (labels.size - 1) / 2)
    return (shared - chance) / ((ours + theirs) / 2 - chance)


def achievable_accuracy(superpixels: np.ndarray, truth: np.ndarray) -> float:
    """The share of pixels that are right when each superpixel takes its best true label."""
    ours, _, shared, sizes, _ = _overlaps(superpixels, truth)
    best = np.zeros(len(sizes))
    np.maximum.at(best, ours, shared)
    return float(best.sum() / truth.size)


def disputed_share(first: np.ndarray, second: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """(N,): the share of the image that just one of two labellings puts with each superpixel."""
    shares, both = areas / areas.sum(), first * (second.max() + 1) + second
    own, other, common = (np.bincount(labels, shares)[labels] for labels in (first, second, both))
    return (own + other - 2 * common).clip(0, 1)


def _overlaps(
    labels: np.ndarray, truth: np.ndarray, areas: np.ndarray | None = None
) -> tuple[np.ndarray, ...]:
    """The occupied cells of the contingency table (row, column, count), and its margins."""
    if labels.shape != truth.shape:
        raise ValueError(f"the labels have shape {labels.shape} and the truth {truth.shape}")
    ours, theirs = (np.unique(ids.ravel(), return_inverse=True)[1] for ids in (labels, truth))
    width = theirs.max() + 1
    shared: np.ndarray
    if areas is None:
        cells, shared = np.unique(ours * width + theirs, return_counts=True)
    else:
        cells, cell = np.unique(ours * width + theirs, return_inverse=True)
        shared = np.bincount(cell, areas.ravel())
    rows, columns = np.divmod(cells, width)
    margins = (np.bincount(ids, shared) for ids in (rows, columns))
    return rows, columns, shared.astype(float), *margins


def _pairs(sizes: np.ndarray) -> float:
    return float(sizes @ (sizes - 1) / 2)
