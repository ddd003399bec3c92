"""Pictures of a segmentation, for people."""

import numpy as np
from skimage.color import hsv2rgb
from skimage.segmentation import find_boundaries


def colours(labels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8: one colour per id. Hues a golden angle apart keep near ids distinct."""
    ids = np.arange(labels.max() + 1)
    hsv = np.stack([(0.58 + 0.382 * ids) % 1, 0.75 - 0.15 * (ids % 3), 0.95 - 0.2 * (ids % 2)], -1)
    return (255 * hsv2rgb(hsv)).astype(np.uint8)[labels]


def overlay(rgb: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8: the image tinted by segment, with white borders."""
    tinted = (0.2 * rgb + 0.35 * rgb.mean(-1, keepdims=True) + 0.45 * colours(labels)).astype(
        np.uint8
    )
    tinted[find_boundaries(labels)] = 255
    return tinted
