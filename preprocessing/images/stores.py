"""Stores: where the values of one file or array are, and how any part of them is fetched."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from dpyseg.preprocessing.images.raster import Raster

VALUES_AT_ONCE = 2**20  # in a strip, which keeps a large image's temporary arrays small


@dataclass(frozen=True)
class Header:
    """What is known of a store before its values are read. Bands count from 0."""

    shape: tuple[int, int]  #: height and width, upright
    count: int  #: of its bands, alpha included
    is_colour: bool = False  #: its first three bands are red, green and blue
    alphas: tuple[int, ...] = ()  #: the bands that are tagged as alpha
    names: tuple[str, ...] = ()  #: of the first bands, with "" for any that has none
    nodata: float | None = None  #: NaN if only NaN means no data, and None if not even that does
    inverted: bool = False  #: as in `Raster`
    premultiplied: bool = False
    gain: float = 1
    chunk: tuple[int, int] | None = None  #: the tile or strip that is decoded at once

    @property
    def is_plain(self) -> bool:
        """Whether it is grey or colour, followed by at most an alpha."""
        colours = 3 if self.is_colour else 1
        return (self.count, self.alphas) in ((colours, ()), (colours + 1, (colours,)))


class Store(Protocol):
    @property
    def header(self) -> Header: ...

    def read(self, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray) -> Raster:
        """The upright values at every combination of some indices, each in ascending order."""
        ...


def cut(grid: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    """`grid[np.ix_(*indices)]`, but a view if the indices of every axis are consecutive."""
    runs = [_as_slice(own) for own in indices]
    grid = grid[tuple(run or slice(None) for run in runs)]
    if runs.count(None) > 1:
        pairs = zip(runs, indices, strict=True)
        return grid[np.ix_(*(np.arange(len(own)) if run else own for run, own in pairs))]
    return grid[tuple(slice(None) if run else own for run, own in zip(runs, indices, strict=True))]


def _as_slice(indices: np.ndarray) -> slice | None:
    first, last = int(indices[0]), int(indices[-1])
    step = 1 if last >= first else -1
    if (np.diff(indices) != step).any():
        return None
    return slice(first, last + step if last + step >= 0 else None, step)


def some_bands(values: np.ndarray, bands: np.ndarray | list[int]) -> np.ndarray:
    """`values[..., bands]`, but a view if they are consecutive."""
    return values[..., _as_slice(np.asarray(bands)) or bands]


def strips(grid: np.ndarray) -> Iterator[slice]:
    """Its rows, a few at a time."""
    rows = max(VALUES_AT_ONCE // grid[0].size, 1)
    return (slice(first, first + rows) for first in range(0, len(grid), rows))
