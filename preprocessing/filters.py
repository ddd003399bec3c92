"""The filter bank of thesis 3.2.2: oriented even and odd filters, and differences of Gaussians."""

from functools import cache

import numpy as np
import torch
from torch.nn import functional as F

from dpyseg.preprocessing.exclusion import exclusive

ORIENTATIONS = 6
SCALES = (1.0, 2.0)  # standard deviations across a filter, in pixels
ORIENTED = len(SCALES) * ORIENTATIONS  # even filters, and as many odd ones
ELONGATION = 2.0
RADIUS = 8


@cache
def filter_bank() -> np.ndarray:
    """(26, 17, 17): 12 even filters, 12 odd ones, then 2 differences of Gaussians.

    Oriented filters are ordered by scale, then by orientation. Orientation o responds to change
    along the direction (row, column) = (sin, cos)(pi o / 6). All have zero mean and unit L1 norm.
    """
    row, column = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1]
    even, odd, spots = [], [], []
    for scale in SCALES:
        for angle in np.arange(ORIENTATIONS) * np.pi / ORIENTATIONS:
            across = (column * np.cos(angle) + row * np.sin(angle)) / scale
            along = (row * np.cos(angle) - column * np.sin(angle)) / (scale * ELONGATION)
            envelope = np.exp(-(across**2 + along**2) / 2)
            even.append((across**2 - 1) * envelope)
            odd.append(across * envelope)
        centre, surround = (
            np.exp(-(row**2 + column**2) / (2 * s**2)) for s in (scale, 1.6 * scale)
        )
        spots.append(centre / centre.sum() - surround / surround.sum())
    bank = np.stack(even + odd + spots)
    bank -= bank.mean(axis=(1, 2), keepdims=True)
    return (bank / np.abs(bank).sum(axis=(1, 2), keepdims=True)).astype(np.float32)


def brightness(rgb: np.ndarray) -> np.ndarray:
    """(h, w) from 0 to 1."""
    return rgb @ (np.array([0.299, 0.587, 0.114], np.float32) / 255)


@exclusive()
def filter_responses(plane: np.ndarray, stride: int = 1) -> np.ndarray:
    """(h / stride, w / stride, 26): the bank's responses to an (h, w) float32 plane."""
    padded = torch.from_numpy(np.pad(plane, RADIUS, "reflect"))
    # With the filters last in memory it is quicker, and the responses need no transposing.
    bank = torch.from_numpy(filter_bank())[:, None].clone(memory_format=torch.channels_last)
    responses = F.conv2d(padded[None, None], bank, stride=stride)
    return responses[0].permute(1, 2, 0).contiguous().numpy()
