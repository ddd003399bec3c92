"""A few mixtures of an image's bands, in which its regions stand out from what varies within them.

This is the minimum noise fraction transform (Green, Berman, Switzer and Craig 1988). Its noise is
the difference between pixels somewhat under a superpixel apart, so it includes texture and shading.
"""

from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter

from dpyseg.preprocessing.contours.steps import Steps
from dpyseg.preprocessing.images.picture import Picture

COMPONENTS = 8
WIDEST = 12.0  # pixels across a superpixel, however large the image is
LAG, BLUR = 0.65, 0.15  # in sides of a superpixel
RIDGE = 0.02  # added to each band's noise, as a share of their mean
FAINTEST = 0.007  # the least noise, as a share of the image's spread
PRODUCTS = 2**30  # of two values, that estimating a covariance may take

_STEPS: WeakKeyDictionary[Picture, Steps] = WeakKeyDictionary()


def steps_of(picture: Picture) -> Steps:
    """The steps in a picture's components, which are its `planes`. They are worked out once."""
    if picture not in _STEPS:
        bands = picture.bands
        side = min((bands[..., 0].size / 1000) ** 0.5, WIDEST)
        planes = components(bands, max(round(LAG * side), 1), picture.inside)
        least = FAINTEST * max(float(planes.var((0, 1)).sum()), 1.0) ** 0.5
        steps = Steps.of(planes, least, picture.inside)
        if blur := BLUR * side * (1 - steps.trust):  # plain steps need none, and lose small things
            steps = Steps.of(gaussian_filter(planes, blur, axes=(0, 1)), least, picture.inside)
        _STEPS[picture] = steps
    return _STEPS[picture]


def components(bands: np.ndarray, lag: int, inside: np.ndarray | None = None) -> np.ndarray:
    """(h, w, 1 to 8) in units of the noise, the clearest first, from (h, w, B) in any units."""
    values = bands.reshape(-1, bands.shape[2])
    values = values[:, _informative(values)]
    if not values.shape[1]:
        return np.zeros((*bands.shape[:2], 1), np.float32)
    values = (values - values.min(0)) / np.ptp(values, axis=0)
    values -= values.mean(0, float).astype(np.float32)
    values /= np.sqrt(np.square(values).mean(0, float), dtype=np.float32)
    pairs = _pairs(np.ones(bands.shape[:2], bool) if inside is None else inside, lag)
    first, second = values[pairs[:, :: -(-pairs.size * values.shape[1] ** 2 // PRODUCTS)]]
    extremes = np.maximum(np.abs(first).max(1), np.abs(second).max(1))
    # A few hot pixels would otherwise pass for most of a band's noise.
    weights = np.where(extremes > np.quantile(extremes, 0.999), 0.05, 1).astype(np.float32)[:, None]
    spread, noise = (_covariance(weights * x) for x in (first, (first - second) / 2**0.5))
    noise += np.eye(len(noise)) * (RIDGE * noise.diagonal().mean() + 1e-6)
    ratios, axes = (x[..., ::-1][..., :COMPONENTS] for x in eigh(spread, noise))
    axes = axes[:, : max(np.count_nonzero(ratios > 0.05), 1)]  # the others only mix these again
    return (values @ axes.astype(np.float32)).reshape(*bands.shape[:2], -1)


def _informative(values: np.ndarray) -> np.ndarray:
    """The columns that vary, and that repeat no earlier one."""
    sums = np.einsum("m,mb->b", np.cos(np.arange(len(values))), values)  # equal only by repeating
    distinct = np.sort(np.unique(sums, return_index=True)[1])
    return distinct[np.ptp(values, axis=0)[distinct] > 0]


def _pairs(inside: np.ndarray, lag: int) -> np.ndarray:
    """(2, M): the flat indices of pixels that lie `lag` apart, down or across."""
    index = np.where(inside, np.arange(inside.size).reshape(inside.shape), -1)
    pairs = np.hstack([[x[:-lag].ravel(), x[lag:].ravel()] for x in (index, index.T)])
    pairs = pairs[:, pairs.min(0) >= 0]
    return pairs if pairs.size else np.tile(index[inside], (2, 1))


def _covariance(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(float)
    return rows.T @ rows / len(rows)
