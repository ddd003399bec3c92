"""Ways to cut a picture into superpixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from skimage.segmentation import watershed

from dpyseg.preprocessing.graph import MAX_SUPERPIXELS, Graph
from dpyseg.preprocessing.picture import Picture

SMALLEST_SPACING = 3  # pixels between superpixel centres


@dataclass(frozen=True)
class Superpixels(ABC):
    """A method that makes about `count` superpixels, or fewer on a very small image."""

    count: int = 1000

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or not 1 <= self.count <= MAX_SUPERPIXELS:
            raise ValueError(
                f"count must be a whole number from 1 to {MAX_SUPERPIXELS:,}, not {self.count!r}"
            )

    @abstractmethod
    def __call__(self, picture: Picture) -> Graph: ...

    def cells(self, height: int, width: int) -> np.ndarray:
        """(h, w): the number of each pixel's cell in a regular grid of about `count` cells."""
        spacing = max((height * width / self.count) ** 0.5, SMALLEST_SPACING)
        rows = min(max(1, round(height / spacing)), self.count)
        columns = min(max(1, round(width / spacing)), max(1, round(self.count / rows)))
        row, column = np.arange(height) * rows // height, np.arange(width) * columns // width
        return row[:, None] * columns + column


@dataclass(frozen=True)
class Watershed(Superpixels):
    """Compact watershed on the network's contours. This is the default."""

    def __call__(self, picture: Picture) -> Graph:
        contours = picture.contours
        cells = self.cells(*contours.shape)
        seeds = _calmest_pixels(contours, cells)
        spacing = (cells.size / seeds.max()) ** 0.5
        return Graph.from_superpixels(watershed(contours, seeds, compactness=0.02 / spacing), contours)


def _calmest_pixels(contours: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """One seed per cell, near its middle but off any contour, which it would flood across."""
    flat = cells.ravel()
    cost = contours.ravel().astype(float)
    areas = np.bincount(flat)
    for axis in np.indices(cells.shape).reshape(2, -1):
        cost += 0.2 * (axis - (np.bincount(flat, axis) / areas + 0.01)[flat]) ** 2 / areas.mean()
    least = np.full(len(areas), np.inf)
    np.minimum.at(least, flat, cost)
    return np.where(cost == least[flat], flat + 1, 0).reshape(cells.shape)
