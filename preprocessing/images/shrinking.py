"""Shrinking measurements by averaging them over areas, without the masked pixels."""

import numpy as np
from scipy.sparse import csr_array

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.images.enlarging import filled
from dpyseg.preprocessing.images.stores import strips

MIN_SPAN = 1e-5  # of a band, relative to its values. In float32 that is still about 100 levels


def shrunk_shape(shape: tuple[int, int], pixels: int | None) -> tuple[int, int]:
    """The shape itself, or one like it with about so many pixels if that is smaller."""
    if pixels is None:
        return shape
    check_count("pixels", pixels, 10**12)
    zoom = min(1.0, (int(pixels) / (shape[0] * shape[1])) ** 0.5)
    height, width = (min(max(1, round(size * zoom)), int(pixels)) for size in shape)
    return height, width


class Averages:
    """The means of a large image over the cells of a small one, gathered a part at a time."""

    def __init__(self, large: tuple[int, ...], small: tuple[int, int], bands: int) -> None:
        self._large, self._sums, self._areas = large, np.zeros((*small, bands)), np.zeros(small)

    def add(self, values: np.ndarray, mask: np.ndarray | None, top: int = 0, left: int = 0) -> None:
        """(h, w, B) values whose first pixel is at `top` and `left`."""
        height, width = self._areas.shape
        columns, across = _overlaps(left, values.shape[1], self._large[1], width)
        for strip in strips(values):
            own = values[strip]
            rows, down = _overlaps(top + strip.start, len(own), self._large[0], height)
            if mask is None:
                self._areas[rows, columns] += np.outer(down.sum(1), across.sum(1))
            else:
                own = np.where(mask[strip, :, None], own, 0)
                self._areas[rows, columns] += _summed(mask[strip, :, None], down, across)[..., 0]
            self._sums[rows, columns] += _summed(own, down, across)

    @property
    def known(self) -> np.ndarray:
        """The cells that have any pixel."""
        return self._areas > 0

    def means(self) -> np.ndarray:
        return self._sums / np.where(self.known, self._areas, 1)[..., None]


def _overlaps(first: int, count: int, large: int, small: int) -> tuple[slice, csr_array]:
    """Along one axis: the cells that some pixels lie in, and each pixel's share in each of them."""
    pixels = np.arange(count)
    cells, start = np.divmod((first + pixels) * small, large)
    spilt = np.maximum(start + small - large, 0) / small  # into the next cell
    split = np.flatnonzero(spilt)
    places = np.append(cells, cells[split] + 1) - cells[0], np.append(pixels, split)
    shares = csr_array((np.append(1 - spilt, spilt[split]), places))
    return slice(cells[0], cells[0] + shares.shape[0]), shares


def _summed(values: np.ndarray, down: csr_array, across: csr_array) -> np.ndarray:
    height, width, bands = values.shape
    rows = (down @ values.astype(float, order="C").reshape(height, -1)).reshape(-1, width, bands)
    cells = across @ rows.swapaxes(0, 1).reshape(width, -1)
    return cells.reshape(len(cells), -1, bands).swapaxes(0, 1)


def working_bands(
    samples: np.ndarray, mask: np.ndarray | None, shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """(h, w, B) float32, filled from inside the mask, and the (B,) that were subtracted."""
    is_wide = samples.itemsize > 4 or (samples.itemsize == 4 and samples.dtype.kind != "f")
    if samples.shape[:2] != shape:
        averages = Averages(samples.shape, shape, samples.shape[2])
        averages.add(samples, mask)
        samples, mask = averages.means(), averages.known
    samples = samples if mask is None else filled(samples, mask)
    if not is_wide:
        return samples.astype(np.float32, order="C"), np.zeros(samples.shape[2])
    offsets, limit = _offsets(samples), float(np.finfo(np.float32).max)
    bands = np.empty(samples.shape, np.float32)
    for rows in strips(samples):
        bands[rows] = (samples[rows] - offsets).clip(-limit, limit)
    return bands, offsets


def _offsets(samples: np.ndarray) -> np.ndarray:
    """For each band that float32 would flatten, a round number near it, and otherwise 0.

    It is round so that the images of a collection are likely to share it.
    """
    least, most = (end(end(samples, 0), 0).astype(float) for end in (np.min, np.max))
    size, span = np.abs(least), most - least
    # The lower bound is for a constant band, which averaging leaves with errors of rounding.
    is_flattened = (1e-14 * size < span) & (span < MIN_SPAN * size)
    step = 10 ** np.ceil(np.log10(100 * np.where(is_flattened, span, 1)))
    return np.where(is_flattened, np.round(least / step) * step, 0)
