"""A simulated person who selects a known object, as in Xu et al. (2016)."""

import numpy as np
from scipy.ndimage import distance_transform_edt

from dpyseg.preprocessing.images.enlarging import bounds


def next_correction(mask: np.ndarray, truth: np.ndarray) -> tuple[int, int] | None:
    """The row and column that lie deepest inside an error of the mask, if it has any."""
    found = []
    for error in (truth & ~mask, mask & ~truth):
        if error.any():
            rows, columns = bounds(error)
            depths = distance_transform_edt(np.pad(error[rows, columns], 1))[1:-1, 1:-1]
            row, column = divmod(int(depths.argmax()), depths.shape[1])
            found.append((depths.max(), (int(rows.start + row), int(columns.start + column))))
    return max(found, key=lambda each: each[0])[1] if found else None


def box_around(truth: np.ndarray, margin: float) -> tuple[int, ...]:
    """Top, left, bottom and right, wider on each side by a share of the object's size."""
    starts, stops = np.array([(side.start, side.stop) for side in bounds(truth)]).T
    extra = np.rint(margin * (stops - starts)).astype(int)
    return (
        *np.maximum(starts - extra, 0).tolist(),
        *np.minimum(stops + extra, truth.shape).tolist(),
    )
