"""Ways to cut a picture into superpixels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from skimage.segmentation import watershed

from dpyseg.preprocessing.features import Colour, Embedding, Feature, Texture
from dpyseg.preprocessing.graph import MAX_SUPERPIXELS, Graph
from dpyseg.preprocessing.picture import Picture

SMALLEST_SPACING = 3  # pixels between superpixel centres


@dataclass(frozen=True)
class Superpixels(ABC):
    """A method that makes about `count` superpixels, or fewer on a very small image."""

    count: int = 1000
    #: The histograms that `preprocess` counts unless it is told otherwise.
    features: ClassVar[tuple[Feature, ...]] = (Colour(), Texture(), Embedding())

    def __post_init__(self) -> None:
        if not isinstance(self.count, int) or not 1 <= self.count <= MAX_SUPERPIXELS:
            raise ValueError(
                f"count must be a whole number from 1 to {MAX_SUPERPIXELS:,}, not {self.count!r}"
            )

    @abstractmethod
    def __call__(self, picture: Picture) -> Graph: ...


@dataclass(frozen=True)
class Watershed(Superpixels):
    """Compact watershed on the network's contours. This is the default."""

    pretrained: bool = False  #: whether DINOv2-small guides the network

    def __call__(self, picture: Picture) -> Graph:
        contours = picture.maps(self.pretrained).contours
        return Graph.from_superpixels(flood(contours, self.count), contours)


def flood(contours: np.ndarray, count: int) -> np.ndarray:
    """(h, w): about `count` compact basins, numbered from 0, whose borders follow the contours."""
    cells = _grid_cells(contours.shape[0], contours.shape[1], count)
    spacing = (cells.size / (cells.max() + 1)) ** 0.5
    return watershed(contours, _calmest_pixels(contours, cells), compactness=0.01 / spacing) - 1


def _grid_cells(height: int, width: int, count: int) -> np.ndarray:
    """(h, w): the number of each pixel's cell in a regular grid of about `count` cells."""
    spacing = max((height * width / count) ** 0.5, SMALLEST_SPACING)
    rows = min(max(1, round(height / spacing)), count)
    columns = min(max(1, round(width / spacing)), max(1, round(count / rows)))
    row, column = np.arange(height) * rows // height, np.arange(width) * columns // width
    return row[:, None] * columns + column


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
