"""Selecting an object in a large scene, within a window around the clicks."""

from dataclasses import dataclass

import numpy as np

from dpyseg.api.selection import Selection
from dpyseg.api.tiling.grid import Window
from dpyseg.preprocessing.exclusion import lazy_property


def window_around(points: np.ndarray, side: int, shape: tuple[int, int]) -> Window:
    """Twice as large as the (M, 2) points' bounds, and at least `side` across, where it can be.

    Its corners are rounded, so that further clicks on one object mostly get the same window.
    """
    first, last, step = points.min(0), points.max(0) + 1, side // 4
    margins = np.maximum(last - first, side - (last - first)) // 2
    starts, stops = (first - margins) // step * step, -(-(last + margins) // step) * step
    (top, left), (bottom, right) = starts.clip(0).tolist(), np.minimum(stops, shape).tolist()
    return slice(top, bottom), slice(left, right)


@dataclass(frozen=True, eq=False, repr=False)
class WindowSelection:
    """As a `Selection`, at the size of the scene. Nothing outside its `window` is selected."""

    _within: Selection
    window: tuple[slice, slice]  #: the rows and columns that were looked at
    _shape: tuple[int, int]

    @lazy_property
    def mask(self) -> np.ndarray:
        """(H, W): True on the object."""
        return self._placed(self._within.mask)

    @lazy_property
    def probability(self) -> np.ndarray:
        """(H, W) `float32`: the chance that a pixel is the object's."""
        return self._placed(self._within.probability)

    @property
    def next_click(self) -> tuple[int, int]:
        """The row and column at which an answer is expected to help most."""
        row, column = self._within.next_click
        return self.window[0].start + row, self.window[1].start + column

    def _placed(self, part: np.ndarray) -> np.ndarray:
        whole = np.zeros(self._shape, part.dtype)
        whole[self.window] = part
        return whole

    def __repr__(self) -> str:
        return f"WindowSelection({self._within.mask.sum():,} pixels)"
