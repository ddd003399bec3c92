"""Pictures of a segmentation, for people."""

import numpy as np
from skimage.color import hsv2rgb

from dpyseg.preprocessing.graph import crossings


def colours(labels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8: one colour per id. Hues a golden angle apart keep near ids distinct.

    Examples
    --------
    >>> import numpy as np
    >>> from dpyseg.analysis.pictures import colours
    >>> colours(np.array([[0, 1, -1]]))[0, 2].tolist()
    [255, 255, 255]
    """
    ids = np.arange(int(labels.max()) + 2)
    hsv = np.stack([(0.58 + 0.382 * ids) % 1, 0.75 - 0.15 * (ids % 3), 0.95 - 0.2 * (ids % 2)], -1)
    hsv[-1] = 0, 0, 1  # white where there is no segment
    return (255 * hsv2rgb(hsv)).astype(np.uint8)[labels]


def borders(labels: np.ndarray) -> np.ndarray:
    """(H, W): the pixels on either side of a border between two segments."""
    found = np.zeros(labels.shape, bool)
    for near, far, apart in crossings(labels):
        found[near] |= apart
        found[far] |= apart
    return found


def overlay(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8: the image tinted by segment, with white borders.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> from dpyseg.analysis.pictures import overlay
    >>> photo = skimage.data.coffee()
    >>> overlay(photo, dpyseg.segment(photo).labels).shape
    (400, 600, 3)
    """
    grey = rgb.mean(-1, keepdims=True)
    tinted = (0.2 * rgb + 0.35 * grey + 0.45 * colours(labels)).astype(np.uint8)
    tinted[borders(labels) | (labels < 0)] = 255
    return tinted
