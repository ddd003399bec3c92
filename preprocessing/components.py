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
NARROWEST, WIDEST = 3.0, 12.0  # pixels across a superpixel, whatever the image's size
LAG, BLUR = 0.65, 0.15  # in sides of a superpixel
RIDGE = 0.02  # added to each band's noise, as a share of their mean
LEAST_SHARE = 0.2  # of signal in a component's variance
HEAVY = 4.0  # the kurtosis of a component that shows small things. A Gaussian's is 3
HEAVY_SHARE = 0.6  # the signal that such a component is taken to have
FAINTEST = 0.007  # the least noise, as a share of the image's spread
SAMPLE = 4001  # pixels, from which a band's range is found
MOST_PAIRS, PRODUCTS = 2**16, 2**29  # of pixels and of two values, that a covariance may take

_STEPS: WeakKeyDictionary[Picture, Steps] = WeakKeyDictionary()


def steps_of(picture: Picture) -> Steps:
    """The steps in a picture's components, which are its `planes`. They are worked out once."""
    if picture not in _STEPS:
        bands = picture.bands
        side = float(np.clip((bands[..., 0].size / 1000) ** 0.5, NARROWEST, WIDEST))
        planes = components(bands, round(LAG * side), picture.inside)
        least = FAINTEST * max(float(planes.var((0, 1)).sum()), 1.0) ** 0.5
        steps = Steps.plain(planes, least, picture.inside)
        if not steps.trust:  # plain steps need no more blur, which would lose small things
            blurred = gaussian_filter(planes, BLUR * side, axes=(0, 1))
            steps = Steps.of(blurred, least, picture.inside)
        _STEPS[picture] = steps
    return _STEPS[picture]


def components(bands: np.ndarray, lag: int, inside: np.ndarray | None = None) -> np.ndarray:
    """(h, w, 1 to 8) from (h, w, B) in any units. The first is the clearest, and has noise 1."""
    values = bands.reshape(-1, bands.shape[2])
    values = values[:, _informative(values)]
    if not values.shape[1]:
        return np.zeros((*bands.shape[:2], 1), np.float32)
    values = _without_outliers(values)
    values = (values - values.min(0)) / np.ptp(values, axis=0)
    values -= values.mean(0, float).astype(np.float32)
    values /= np.sqrt(np.square(values).mean(0, float), dtype=np.float32)
    pairs = _pairs(np.ones(bands.shape[:2], bool) if inside is None else inside, lag)
    most = min(PRODUCTS // values.shape[1] ** 2, MOST_PAIRS)
    pairs = pairs[:, :: -(-pairs.shape[1] // most)]
    first, second = values[pairs]
    spread, noise = _covariance(first), _covariance(first - second) / 2
    # The blocks of an enlarged band seem free of noise, and their edges would pass for steps.
    blocks = _block_widths(values.reshape(*bands.shape[:2], -1))
    ridge = np.diag(RIDGE * noise.diagonal().mean() + 1e-6 + (1 - blocks.min() / blocks))
    ratios, axes = (x[..., ::-1][..., :COMPONENTS] for x in eigh(spread, noise + ridge))
    axes = axes[:, : max(np.count_nonzero(ratios > 0.01), 1)]  # the others only mix these again
    planes = values @ axes.astype(np.float32)
    # Each counts by its share of signal, or the noise of some would drown the steps in others. One
    # that shows things smaller than the lag seems to have none, but it has heavy tails.
    totals, noises = (np.einsum("bk,bc,ck->k", axes, x, axes) for x in (spread, noise))
    squares = np.square(planes[pairs[0]], dtype=float)
    heavy = np.square(squares).mean(0) > HEAVY * squares.mean(0) ** 2
    shares = np.maximum(1 - noises / totals.clip(1e-12), heavy * HEAVY_SHARE)
    if (telling := shares > LEAST_SHARE).any():
        planes = planes[:, telling] * (shares[telling] / shares.max()).astype(np.float32)
    return planes.reshape(*bands.shape[:2], -1)


def _informative(values: np.ndarray) -> np.ndarray:
    """The columns that vary, and that repeat no earlier one."""
    sums = np.einsum("m,mb->b", np.cos(np.arange(len(values))), values)  # equal only by repeating
    distinct = np.sort(np.unique(sums, return_index=True)[1])
    return distinct[np.ptp(values, axis=0)[distinct] > 0]


def _without_outliers(values: np.ndarray) -> np.ndarray:
    """A few hot pixels would otherwise pass for all of a band's spread."""
    low, high = np.quantile(values[:: len(values) // SAMPLE + 1], [0.002, 0.998], axis=0)
    reach = np.where(high > low, high - low, np.inf)
    return values.clip((low - reach).astype(np.float32), (high + reach).astype(np.float32))


def _block_widths(bands: np.ndarray) -> np.ndarray:
    """(B,): how often each repeats its pixels, as Sentinel-2's 60 m bands do on a 10 m grid."""
    changes = np.diff(bands[:: len(bands) // 32 + 1], axis=1).any(0)
    gaps = (np.diff(np.flatnonzero(own)) for own in changes.T)
    return np.array([own.mean() if len(own) > 4 and np.ptp(own) <= 1 else 1.0 for own in gaps])


def _pairs(inside: np.ndarray, lag: int) -> np.ndarray:
    """(2, M): the flat indices of pixels that lie `lag` apart, down or across."""
    index = np.where(inside, np.arange(inside.size).reshape(inside.shape), -1)
    pairs = np.hstack([[x[:-lag].ravel(), x[lag:].ravel()] for x in (index, index.T)])
    pairs = pairs[:, pairs.min(0) >= 0]
    return pairs if pairs.size else np.tile(index[inside], (2, 1))


def _covariance(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(float)
    return rows.T @ rows / len(rows)
