"""A simulated person who clicks on a known object, as in Xu et al. (2016), or marks regions."""

import numpy as np
from scipy.ndimage import distance_transform_edt, label

from dpyseg.preprocessing.images.enlarging import bounds


def next_correction(mask: np.ndarray, truth: np.ndarray) -> tuple[int, int] | None:
    """The row and column that lie deepest inside an error of the mask, if it has any."""
    found = [_deepest(error) for error in (truth & ~mask, mask & ~truth) if error.any()]
    return max(found, key=lambda each: each[0])[1] if found else None


def dabs(truth: np.ndarray, least: float = 0.02, radius: int = 4) -> np.ndarray:
    """(H, W) markers: a dot deep in each piece of an id over 0 that covers the share `least`."""
    marks = np.zeros(truth.shape, np.uint16)
    rows, columns = np.arange(truth.shape[0])[:, None], np.arange(truth.shape[1])
    for own in np.unique(truth[truth > 0]):
        pieces = label(truth == own)[0]
        for number in np.flatnonzero(np.bincount(pieces.ravel())[1:] >= least * truth.size):
            row, column = _deepest(piece := pieces == number + 1)[1]
            marks[piece & (np.hypot(rows - row, columns - column) <= radius)] = own
    return marks


def _deepest(area: np.ndarray) -> tuple[float, tuple[int, int]]:
    """The greatest distance to the outside of an area, and the pixel that has it."""
    rows, columns = bounds(area)
    depths = distance_transform_edt(np.pad(area[rows, columns], 1))[1:-1, 1:-1]
    row, column = divmod(int(depths.argmax()), depths.shape[1])
    return depths.max(), (int(rows.start + row), int(columns.start + column))


def box_around(truth: np.ndarray, margin: float) -> tuple[int, ...]:
    """Top, left, bottom and right, wider on each side by a share of the object's size."""
    starts, stops = np.array([(side.start, side.stop) for side in bounds(truth)]).T
    extra = np.rint(margin * (stops - starts)).astype(int)
    return (
        *np.maximum(starts - extra, 0).tolist(),
        *np.minimum(stops + extra, truth.shape).tolist(),
    )
