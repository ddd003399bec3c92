"""Telling hot and dead pixels from the picture, so that they do not set its range.

Values are defects if they are rare, lie beyond a wide gap, and are saturated or cover no solid
patch, and if a picture remains without them. A photograph's highlights have no gap before them.
A few bright objects on black are solid, or leave nothing but noise.
"""

import math

import numpy as np
from scipy.ndimage import minimum_filter

MAX_SHARE = 0.01  # of the values, at each end
MAX_IN_GAP = 0.1  # for each value beyond the gap, because hot pixels vary in strength
OBJECT_SIDE = 11  # of the smallest square that is an object, and not a cluster of defects
MIN_CORRELATION = 0.25  # between neighbours, in a picture as opposed to noise
SAMPLE_SIZE = 2**17


def picture_extremes(
    pixels: np.ndarray, mask: np.ndarray | None, shown: np.ndarray, least: float, most: float
) -> tuple[float, float]:
    """`least` and `most` without defects. They span `shown`, the values inside the mask."""
    sample = shown
    if shown.size > SAMPLE_SIZE:  # a regular grid could fall on a hot column
        sample = shown.flat[np.random.default_rng(0).integers(shown.size, size=SAMPLE_SIZE)]
    ordered = np.sort(sample, axis=None)
    rare = min(math.ceil(MAX_SHARE * ordered.size), (ordered.size - 1) // 2)
    low, high = float(ordered[rare]), float(ordered[-1 - rare])
    if most - high > high - low:
        most = _last_before_defects(pixels, mask, shown[shown > high], low, high, most)
    if low - least > high - low:
        least = _last_before_defects(pixels, mask, shown[shown < low], high, low, least)
    return least, most


def _last_before_defects(
    pixels: np.ndarray,
    mask: np.ndarray | None,
    tail: np.ndarray,
    origin: float,
    edge: float,
    extreme: float,
) -> float:
    """The common values run from `origin` to `edge`, and the rare `tail` goes on to `extreme`."""
    rising = extreme > origin
    values = np.sort(np.append(tail.astype(float), edge))[:: 1 if rising else -1]
    distances = np.abs(values - origin)
    # The gap after a value reaches to twice its distance from the origin.
    beyond, beyond_gap = (
        len(values) - np.searchsorted(distances, factor * distances, "right") for factor in (1, 2)
    )
    gaps = (beyond_gap > 0) & (beyond - beyond_gap <= MAX_IN_GAP * beyond_gap)
    tried = 0.0
    for index in np.flatnonzero(gaps):
        if distances[index] <= 2 * tried:
            continue
        tried = distances[index]
        # Cut at the widest step within the gap, so as to keep the picture's own last values.
        first_beyond = len(values) - beyond_gap[index]
        ratios = distances[index:first_beyond] / distances[index + 1 : first_beyond + 1]
        cut = float(values[index + ratios.argmin()])
        suspects = np.asarray((pixels > cut if rising else pixels < cut).any(2))
        inside = True if mask is None else mask
        # A sensor or a program can saturate a patch of any size.
        ends = np.iinfo(pixels.dtype) if pixels.dtype.kind in "iu" else None
        saturated = ends is not None and values[first_beyond] == (ends.max if rising else ends.min)
        solid = (
            not saturated and minimum_filter(suspects & inside, OBJECT_SIDE, mode="constant").any()
        )
        if not solid and _is_picture(pixels, ~suspects & inside, *sorted((origin, cut))):
            return cut
    return extreme


def _is_picture(pixels: np.ndarray, inside: np.ndarray, least: float, most: float) -> bool:
    """Whether neighbours resemble one another more than they would in noise or a flat field."""
    step = math.ceil(inside.size / 2**20)
    rows, inside = pixels[::step], inside[::step]
    paired = inside[:, :-1] & inside[:, 1:]
    if not paired.any():
        return False
    left, right = (
        (side[paired].astype(float).clip(least, most) - least) / (most - least)
        for side in (rows[:, :-1], rows[:, 1:])
    )
    return bool(
        (left - right).var(0).sum() < (1 - MIN_CORRELATION) * (left.var(0) + right.var(0)).sum()
    )
