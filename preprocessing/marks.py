"""Scribbles on an image, from the pixels that a person marked to the superpixels under them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import bounds, filled, stretch
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import Pixels


@dataclass(frozen=True, eq=False)
class Marks:
    """The marks of one image, without those on masked pixels."""

    pixels: np.ndarray  #: (H, W) ids at the input's size, and 0 where there is no mark
    window: tuple[slice, slice]  #: the part of that which the superpixels span

    @classmethod
    def on(cls, image: Pixels, ids: np.ndarray) -> Self:
        """Raises `ImageError` unless they suit the image."""
        if ids.shape != image.rgb.shape[:2]:
            raise ImageError(
                f"{image.name}: markers must have the shape {image.rgb.shape[:2]}, not {ids.shape}"
            )
        shown = ids if image.mask is None else ids * image.mask
        if image.mask is not None:
            for hidden in np.setdiff1d(ids[ids > 0], shown[shown > 0]):
                raise ImageError(f"{image.name}: the marker {hidden} lies only on masked pixels")
        return cls(shown, bounds(image.mask))

    def parting(self, graph: Graph) -> Graph:
        """The superpixels, with each that has marks of several ids cut between them."""
        grid = self._shrunk(graph)
        marked = grid > 0
        pairs = np.unique(np.stack([graph.index[marked], grid[marked]]), axis=1)
        mixed = pairs[0, 1:][np.diff(pairs[0]) == 0]
        if not len(mixed):
            return graph
        return graph.divided(np.where(np.isin(graph.index, mixed), filled(grid, marked), 1))

    def of_superpixels(self, graph: Graph) -> np.ndarray:
        """(N,): the id that is marked in each of the superpixels from `parting`, or 0."""
        grid, ids = self._shrunk(graph), np.zeros(len(graph), int)
        ids[graph.index[grid > 0]] = grid[grid > 0]
        return ids

    def drawn_on(self, labels: np.ndarray) -> np.ndarray:
        """In place: marks that are finer than the working size keep their ids too."""
        np.copyto(labels, self.pixels, "unsafe", where=self.pixels > 0)
        return labels

    def _shrunk(self, graph: Graph) -> np.ndarray:
        """(h, w). A pixel has the largest id in its cell, so that no thin stroke is lost."""
        grid = self.pixels[self.window]
        for axis, size in enumerate(graph.index.shape):
            if size < grid.shape[axis]:
                grid = np.maximum.reduceat(grid, np.arange(size) * grid.shape[axis] // size, axis)
        return stretch(grid, graph.index.shape) * (graph.index >= 0)
