"""Whether a scene is cut into tiles, and where they lie."""

import math
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np

from dpyseg.api.presets import Preset

OVERLAP = 3 / 16  # of a preset's `tile`. At 512 that is eight superpixels

Window = tuple[slice, slice]


def working_pixels(shape: tuple[int, int], preset: Preset) -> int:
    return min(math.prod(shape), preset.working_size or math.prod(shape))


def needs_tiles(shape: tuple[int, int], preset: Preset) -> bool:
    return working_pixels(shape, preset) > preset.tiled_above


@dataclass(frozen=True)
class Grid:
    """Tiles of one size, numbered row by row. All lengths are in pixels of the input."""

    shape: tuple[int, int]
    rows: tuple[slice, ...]
    columns: tuple[slice, ...]
    overlap: int  #: of every two neighbours
    zoom: float  #: by which each side of a tile is shrunk

    @classmethod
    def of(cls, shape: tuple[int, int], preset: Preset) -> Self:
        zoom = math.sqrt(math.prod(shape) / working_pixels(shape, preset))
        side, overlap = int(preset.tile * zoom), round(OVERLAP * preset.tile * zoom)
        rows, columns = (_spans(size, side, overlap) for size in shape)
        return cls(shape, rows, columns, overlap, zoom)

    @property
    def windows(self) -> list[Window]:
        return list(product(self.rows, self.columns))

    def window(self, number: int) -> Window:
        row, column = divmod(number, len(self.columns))
        return self.rows[row], self.columns[column]

    def name(self, number: int) -> str:
        """How messages refer to a tile."""
        rows, columns = self.window(number)
        return f"the tile at row {rows.start} and column {columns.start}"

    def weights(self, window: Window) -> np.ndarray:
        """(h, w): a tile's say, which fades across its overlaps. All tiles' add up to 1."""
        return np.outer(*map(self._fading, window, self.shape, strict=True))

    def _fading(self, span: slice, size: int) -> np.ndarray:
        rising = np.minimum((np.arange(span.stop - span.start) + 0.5) / self.overlap, 1)
        return rising ** (span.start > 0) * rising[::-1] ** (span.stop < size)


def _spans(size: int, side: int, overlap: int) -> tuple[slice, ...]:
    """Of equal lengths, because a narrow last tile would be fitted at another scale."""
    count = max(math.ceil((size - overlap) / (side - overlap)), 1)
    starts = [number * (size - overlap) // count for number in range(count + 1)]
    return tuple(slice(starts[n], starts[n + 1] + overlap) for n in range(count))
