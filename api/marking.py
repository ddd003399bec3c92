"""Marks as observations in a model, and the segments of a fit that has them."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dpyseg.api.files.names import MAX_ID
from dpyseg.models import KnownLabels, Model
from dpyseg.models.base import MAX_TRUNCATION
from dpyseg.preprocessing import Graph
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.marks import Marks
from dpyseg.preprocessing.superpixels.merging import connected_segments


@dataclass(frozen=True, eq=False)
class Marking:
    """Each marked id is one of the model's first regions, in order.

    Segments are numbered in the same way, the marked ones first, and `ids_of` gives their ids.
    """

    marks: Marks
    ids: np.ndarray  #: (M,) those that are marked
    known: np.ndarray  #: (N,) the region of each marked superpixel, and -1 for the others
    exhaustive: bool  #: whether there are no other regions

    @classmethod
    def of(cls, marks: Marks, graph: Graph, exhaustive: bool) -> Self:
        own = marks.of_superpixels(graph)
        ids = np.unique(own[own > 0])
        return cls(marks, ids, np.where(own > 0, np.searchsorted(ids, own), -1), exhaustive)

    def declared[M: Model](self, model: M) -> M:
        """The model, with the marks observed, and with room for as many unmarked regions."""
        spare = 0 if self.exhaustive else model.truncation
        truncation = min(len(self.ids) + spare, MAX_TRUNCATION)
        terms = [*model.label_terms, KnownLabels(self.known)]
        return replace(model, truncation=truncation, label_terms=terms)

    def segments(self, graph: Graph, regions: np.ndarray, smallest: float) -> np.ndarray:
        """(N,), from the regions of a fit or a draw, however those are numbered.

        A piece with no mark is a segment of its own, unless the marks are exhaustive.
        """
        marked = self.known >= 0
        if self.exhaustive:
            owners = np.zeros(regions.max() + 1, int)
            owners[regions[marked]] = self.known[marked]
            return np.where(marked, self.known, owners[regions])
        parted = np.where(marked, self.known, len(self.ids) + regions)
        owners = np.arange(len(self.ids) + regions.max() + 1)
        owners[len(self.ids) + regions[marked]] = self.known[marked]
        pieces = connected_segments(graph, owners[parted], smallest, kept=marked)
        numbers = np.full(pieces.max() + 1, -1)
        numbers[pieces[marked]] = self.known[marked]
        others = numbers < 0
        numbers[others] = len(self.ids) + np.arange(others.sum())
        return numbers[pieces]

    def ids_of(self, segments: np.ndarray) -> np.ndarray:
        """Unmarked segments follow the largest marked id, unless a label file has no room."""
        first = int(self.marks.pixels.max()) + 1
        others = first + np.arange(max(segments.max() + 1 - len(self.ids), 0))
        if others.max(initial=0) > MAX_ID:
            others = np.setdiff1d(np.arange(1, MAX_ID), self.marks.pixels)[: len(others)]
        return np.concatenate([self.ids, others, [NO_SEGMENT]]).astype(np.int32)[segments]
