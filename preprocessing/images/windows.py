"""Reading a large scene a window at a time."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor

from dpyseg.preprocessing.images.arrays import ArrayStore
from dpyseg.preprocessing.images.assembly import Part
from dpyseg.preprocessing.images.raster import (
    MAX_PIXELS,
    MAX_VALUES,
    ImageError,
    common_mask,
    errors_named,
)
from dpyseg.preprocessing.images.reading import (
    NOTHING_LEFT,
    Calibration,
    ImageSource,
    Pixels,
    checked_mask,
    name_of,
    open_assembly,
    over_white,
    read_part,
    read_pixels,
)
from dpyseg.preprocessing.images.shrinking import Averages, shrunk_shape
from dpyseg.preprocessing.images.tiff import TiffStore

BLOCK_VALUES = 2**22  # that are read at once, for the calibration or an overview
MAX_BLOCK_VALUES = 2**27  # if a block must be larger, to hold a whole tile or strip
PATCHES = 8  # along each axis, in the sample for the calibration
MIN_SAMPLE = 1024  # pixels with data among those


def open_scene(source: ImageSource, mask: np.ndarray | Tensor | None = None) -> Windows:
    """Open an image of any size. Of a TIFF, only the header is read."""
    if isinstance(source, Pixels):
        return _InMemory(read_pixels(source, mask))
    return _Stored(source, mask)


class Windows(ABC):
    """A scene whose windows all have the same colours and the same rule for missing data."""

    name: str
    shape: tuple[int, int]  #: height and width, upright
    spectral: bool
    band_count: int
    band_names: tuple[str, ...]
    mask: np.ndarray | None  #: (H, W), if one was given. The image's values may hide more
    _chunk: tuple[int, int]  # the part that is decoded at once

    def read(self, rows: slice, columns: slice) -> Pixels | None:
        """A window, clipped to the scene as an array's would be. None if all of it is masked."""
        return self._read(*self._indices(rows, columns))

    @abstractmethod
    def whole(self) -> Pixels:
        """What `read_pixels` gives."""

    def reader(self, rows: slice, columns: slice) -> Callable[[], Pixels | None]:
        """`read`, as a call for another process. It holds no more than the window's pixels."""
        return partial(_given, self.read(rows, columns))

    def kept(self) -> Windows:
        """The scene in a form that can be read many times over, and later."""
        return self

    def blocks(self) -> Iterator[tuple[tuple[slice, slice], Pixels | None]]:
        """Windows that cover the scene, each with what `read` gives."""
        return ((window, self.read(*window)) for window in self._blocks())

    def overview(self, pixels: int, bands: bool = True) -> Pixels:
        """The whole scene, averaged down to about so many pixels.

        Any samples become floats, and without `bands` they are left out.
        """
        shape = shrunk_shape(self.shape, pixels)
        colours, last = Averages(self.shape, shape, 3), None
        samples = Averages(self.shape, shape, self.band_count * bands)
        for (rows, columns), block in self.blocks():
            if block:
                block = block if bands else replace(block, samples=None)
                colours.add(block.rgb, block.mask, rows.start, columns.start)
                if block.samples is not None:
                    samples.add(block.samples, block.mask, rows.start, columns.start)
                last = block
        if last is None:
            raise ImageError(f"{self.name}: {NOTHING_LEFT}")
        mask, means = common_mask(colours.known), None
        if last.samples is not None:
            means = samples.means().astype(np.result_type(last.samples, np.float32))
        rgb = over_white(np.rint(colours.means()).astype(np.uint8), mask)
        return replace(last, rgb=rgb, mask=mask, samples=means)

    @abstractmethod
    def _read(self, rows: np.ndarray, columns: np.ndarray) -> Pixels | None: ...

    def _indices(self, rows: slice, columns: slice) -> tuple[np.ndarray, np.ndarray]:
        down, across = rows.indices(self.shape[0]), columns.indices(self.shape[1])
        if any(stop <= start or step != 1 for start, stop, step in (down, across)):
            raise ValueError(f"{rows} and {columns} are no window within {self.shape}")
        return np.arange(*down), np.arange(*across)

    def _blocks(self) -> Iterator[tuple[slice, slice]]:
        """Windows that cover the scene. They hold whole chunks, so that each is decoded once."""
        (height, width), pixels = self._chunk, BLOCK_VALUES // self.band_count
        width = min(width * max(math.isqrt(pixels) // width, 1), self.shape[1])
        height *= max(pixels // (width * height), 1)
        height = min(height, max(MAX_BLOCK_VALUES // (width * self.band_count), 1))
        for top, left in product(range(0, self.shape[0], height), range(0, self.shape[1], width)):
            yield np.s_[top : top + height, left : left + width]


class _Stored(Windows):
    def __init__(self, source: ImageSource, mask: np.ndarray | Tensor | None) -> None:
        self._assembly = assembly = open_assembly(source)
        self.name, self.shape, self.spectral = name_of(source), assembly.shape, assembly.spectral
        self.band_names, self.band_count = assembly.names, len(assembly.names)
        self._chunk = assembly.parts[0].store.header.chunk or (1, self.shape[1])
        with errors_named(self.name):
            self.mask = checked_mask(mask, self.shape)
        self._calibration: Calibration | None = None

    def __getstate__(self) -> dict[str, Any]:
        self._calibrated()  # here, and not again in every worker
        return vars(self)

    def whole(self) -> Pixels:
        if found := self._part(*self._indices(slice(None), slice(None))):
            return found[0]
        raise ImageError(f"{self.name}: {NOTHING_LEFT}")

    def reader(self, rows: slice, columns: slice) -> Callable[[], Pixels | None]:
        stores = (part.store for part in self._assembly.parts)
        if self.mask is None and all(isinstance(store, TiffStore) for store in stores):
            self._calibrated()  # so that a fault in the file is not met while it is pickled
            return partial(self.read, rows, columns)
        return super().reader(rows, columns)

    def kept(self) -> Windows:
        area = math.prod(self.shape)
        fits = area <= min(MAX_PIXELS, MAX_VALUES // self._assembly.depth)
        if fits and math.prod(self._chunk) > BLOCK_VALUES:  # every window would decode all that
            return _InMemory(self.whole())
        scene, parts = copy.copy(self), tuple(map(_with_own_array, self._assembly.parts))
        scene._assembly = replace(self._assembly, parts=parts)
        return scene

    def _read(self, rows: np.ndarray, columns: np.ndarray) -> Pixels | None:
        found = self._part(rows, columns, self._calibrated())
        return found[0] if found else None

    def _part(
        self, rows: np.ndarray, columns: np.ndarray, calibration: Calibration | None = None
    ) -> tuple[Pixels, Calibration] | None:
        with errors_named(self.name):
            return read_part(self._assembly, self.name, rows, columns, self.mask, calibration)

    def _calibrated(self) -> Calibration:
        if self._calibration is None:
            (height, width), pixels = self.shape, BLOCK_VALUES // self.band_count
            rows = _patches(height, max(math.isqrt(pixels), pixels // width))
            columns = _patches(width, pixels // len(rows))
            found = self._part(rows, columns)
            if _area(found) < MIN_SAMPLE and len(rows) * len(columns) < height * width:
                blocks = (self._part(*self._indices(*block)) for block in self._blocks())
                found = max(blocks, key=_area)  # the data lie between the patches
            if found is None:
                raise ImageError(f"{self.name}: {NOTHING_LEFT}")
            self._calibration = found[1]
        return self._calibration


def _given(pixels: Pixels | None) -> Pixels | None:
    return pixels


def _with_own_array(part: Part) -> Part:
    """The caller may change their array later. One that is mapped from a file may be vast."""
    if not isinstance(part.store, ArrayStore):
        return part
    root = part.store.samples
    while isinstance(root.base, np.ndarray):
        root = root.base
    if isinstance(root, np.memmap):
        return part
    return part._replace(store=ArrayStore(part.store.samples.copy("K")))


def _patches(size: int, count: int) -> np.ndarray:
    """At most `count` indices, in evenly spread runs, so that they lie in few tiles."""
    if count >= size:
        return np.arange(size)
    length = count // PATCHES
    starts = (2 * np.arange(PATCHES) + 1) * size // (2 * PATCHES) - length // 2
    return (starts[:, None] + np.arange(length)).ravel()


def _area(found: tuple[Pixels, Calibration] | None) -> int:
    if found is None:
        return 0
    return found[0].rgb[..., 0].size if found[0].mask is None else int(found[0].mask.sum())


class _InMemory(Windows):
    def __init__(self, pixels: Pixels) -> None:
        self._pixels, self.name, self.spectral = pixels, pixels.name, pixels.spectral
        self.shape = pixels.rgb.shape[0], pixels.rgb.shape[1]
        self.band_names, shown = pixels.band_names, len(pixels.band_names) or 3
        self.band_count = shown if pixels.samples is None else pixels.samples.shape[2]
        self.mask, self._chunk = pixels.mask, (1, self.shape[1])

    def whole(self) -> Pixels:
        return self._pixels

    def _read(self, rows: np.ndarray, columns: np.ndarray) -> Pixels | None:
        whole, window = self._pixels, np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        mask = None if whole.mask is None else common_mask(whole.mask[window])
        if mask is not None and not mask.any():
            return None
        samples = None if whole.samples is None else whole.samples[window]
        return replace(whole, rgb=whole.rgb[window].copy(), mask=mask, samples=samples)
