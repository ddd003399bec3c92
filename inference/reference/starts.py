"""Where chains begin. R-hat can only tell that they have not mixed if they began far apart."""

from collections.abc import Sequence

import numpy as np

from dpyseg.inference.reference.regions import Clusters
from dpyseg.inference.search.known_labels import respecting
from dpyseg.inference.search.partitions import PROPOSERS, Partitions
from dpyseg.models.tracing.structure import ImageStructure
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.superpixels.merging import by_area

OBSERVERS = 16  # whose partitions propose the clusters
#: The starts of the chains, in turn. Any further chains take the last.
STARTS = ("the fit", "one region", "small pieces", "a random observer")


class ImageStarts:
    """The clusters and the starts of one image, given the fit's (N,) labels."""

    def __init__(
        self, image: ImageStructure, graph: Graph, found: np.ndarray, rng: np.random.Generator
    ) -> None:
        self._image, self._graph, self._found, self._rng = image, graph, found, rng
        search = Partitions(image, graph, found)
        self._cells = search.cell_of
        self._observed = search.drawn(PROPOSERS, OBSERVERS, rng)[:, search.cell_of]
        single, whole = np.arange(len(graph)), np.zeros(len(graph), int)
        fixed = [single, single, whole, whole, found, self._cells, self._cells]
        self._partitions = np.vstack([*fixed, self._observed])

    def clusters(self, reached: Sequence[np.ndarray] = ()) -> Clusters:
        """`reached` has labellings of the chains.

        Two regions can only merge if some partition could split them again. So without these, a
        chain would keep any border that it has made for itself.
        """
        return Clusters.of(np.vstack([self._partitions, *reached, *reached]))

    def labels(self, start: str) -> np.ndarray:
        """(N,), for one of the `STARTS`. Depths are in random order."""
        if start == STARTS[0]:
            return self._found
        observed = by_area(self._rng.choice(self._observed), self._graph.areas)
        pieces = dict(zip(STARTS[1:], (0 * self._cells, self._cells, observed), strict=True))[start]
        labels = self._rng.permutation(pieces.max() + 1)[pieces] % self._image.size
        return respecting(self._image, self._graph, labels)
