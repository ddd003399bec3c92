"""Proposing partitions of an image: by merging, and by splitting what has been merged."""

from typing import Self

import numpy as np

from dpyseg.inference.search.collapsed import Collapsed
from dpyseg.models.observers import Observers
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing.graph import Graph

#: How many random observers' cuts are tried, and who they are. Fine ones propose the splits.
PROPOSALS = 8
PROPOSERS = Observers(detail=1.0, contours=1.0, attention=0.9, mean=0.4, locality=0.7, noise=0.0)


class Partitions:
    """The search for one image. It works on cells, which are far fewer than the superpixels."""

    def __init__(
        self, image: ImageStructure, graph: Graph, found: np.ndarray | None = None
    ) -> None:
        """No cell crosses a border of the (N,) labels `found`."""
        self.superpixels = Collapsed.of(image, graph)
        self.cell_of = self.superpixels.cells()
        if found is not None:
            pairs = self.cell_of * (found.max() + 1) + found
            self.cell_of = self.superpixels.partitioned(pairs[None]).labels[0]
        self.cells = self.superpixels.joined(self.cell_of)

    @classmethod
    def of_cells(cls, superpixels: Collapsed, cell_of: np.ndarray) -> Self:
        """A search that keeps each of some (N,) cells whole. They are numbered from 0."""
        search = cls.__new__(cls)
        search.superpixels, search.cell_of = superpixels, cell_of
        search.cells = superpixels.joined(cell_of)
        return search

    def drawn(
        self, observers: Observers, count: int, rng: np.random.Generator, most: int | None = None
    ) -> np.ndarray:
        """(count, cells): the partition that each of some random observers would find."""
        places, blocks = self.cells.places / self.cells.sizes[:, None], self.cells.evidence.blocks
        views = observers.sample(count, places, len(self.cells.bonds), len(blocks.sizes), rng)
        return self.cells.seen_by(views).merged(most).labels

    def best(self, count: int, rng: np.random.Generator) -> list[np.ndarray]:
        """Up to `count` distinct (N,) partitions, the most promising first.

        Merging cannot undo an early mistake. So the regions of the best partition are split along
        the borders of each observer's, and the pieces are merged again.
        """
        others = self.drawn(PROPOSERS, PROPOSALS, rng)
        merged = self.cells.partitioned(np.vstack([np.arange(len(self.cells)), others])).merged()
        scores = merged.scores()
        leader = merged.labels[scores.argmax()]
        split = self.cells.partitioned(leader * len(self.cells) + others).merged()
        labels, scores = (
            np.vstack([merged.labels, split.labels]),
            np.hstack([scores, split.scores()]),
        )
        distinct = np.unique(-scores.round(3), return_index=True)[1]
        return [labels[row][self.cell_of] for row in distinct[:count]]
