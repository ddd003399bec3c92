"""How bands are shown as RGB. A display is estimated once, and then suits any window."""

from dataclasses import dataclass

import numpy as np

from dpyseg.preprocessing.images.levels import between, black_and_white
from dpyseg.preprocessing.images.stores import some_bands, strips

SAMPLED_VALUES = 2**20
MIN_SAMPLED_PIXELS = 4096
CLIPPED = 0.001  # of the values at each end: enough for hot pixels, and few enough for small things
COMPONENTS = 12
MIN_COHERENCE = 0.25  # between neighbours, of a component after the third that is shown
#: The first component is brightness, as in a photograph, and the others are two axes of hue.
MIXING = np.array([[1.0, 1.0, 1.0], [0.8, 0.0, -0.8], [-0.5, 0.7, -0.5]])


@dataclass(frozen=True, eq=False)
class OwnColours:
    """Grey or RGB as the file means it."""

    bands: list[int]
    black: float
    white: float

    @classmethod
    def of(
        cls, values: np.ndarray, mask: np.ndarray | None, bands: list[int], inverted: bool
    ) -> OwnColours:
        return cls(bands, *black_and_white(some_bands(values, bands), mask, inverted))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        rgb = between(some_bands(values, self.bands), self.black, self.white)
        return np.ascontiguousarray(rgb if len(self.bands) == 3 else np.dstack([rgb] * 3))


@dataclass(frozen=True, eq=False)
class FalseColours:
    """Each band is scaled to run from 0 to 1, and each of red, green and blue is a sum of those."""

    bands: list[int]
    least: np.ndarray  #: (B,)
    span: np.ndarray  #: (B,)
    weights: np.ndarray  #: (B, 3)
    black: np.ndarray | float = 0.0  #: (3,): of the sums, whose white is 1 more

    @classmethod
    def of_bands(
        cls, values: np.ndarray, mask: np.ndarray | None, bands: list[int]
    ) -> FalseColours:
        """One band or three, each stretched."""
        sample = _neighbours(values, mask)[0][:, bands]
        return cls(bands, *_ranges(sample), np.eye(3) if len(bands) == 3 else np.ones((1, 3)))

    @classmethod
    def of_components(cls, values: np.ndarray, mask: np.ndarray | None) -> FalseColours:
        """The leading principal components of all the bands."""
        pairs = _neighbours(values, mask)
        least, span = _ranges(pairs[0])
        own, beside = (_scaled(side, least, span) for side in pairs)
        weights = _components(own, beside) @ MIXING
        black, extent = _ranges(own @ weights)
        return cls([*range(len(least))], least, span, weights / extent, black / extent)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        rgb = np.empty((*values.shape[:2], 3), np.uint8)
        for rows in strips(values):
            scaled = _scaled(some_bands(values[rows], self.bands), self.least, self.span)
            rgb[rows] = np.rint(255 * np.nan_to_num(scaled @ self.weights - self.black).clip(0, 1))
        return rgb


def _neighbours(values: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Two (N, B): random pixels inside the mask, and a neighbour of each that is inside too."""
    height, width, bands = values.shape
    rng, count = np.random.default_rng(0), max(SAMPLED_VALUES // bands, MIN_SAMPLED_PIXELS)
    inside = None if mask is None else np.flatnonzero(mask)
    total = height * width if inside is None else len(inside)
    places = np.sort(rng.integers(total, size=count)) if total > count else np.arange(total)
    rows, columns = np.divmod(places if inside is None else inside[places], width)
    down = rng.integers(2, size=len(rows))
    beside = np.minimum(rows + down, height - 1), np.minimum(columns + 1 - down, width - 1)
    if mask is not None:
        beside = np.where(mask[beside], beside[0], rows), np.where(mask[beside], beside[1], columns)
    return values[rows, columns].astype(float), values[beside].astype(float)


def _ranges(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least value and the span of each column, without outliers unless only they vary."""
    least, low, high, most = np.quantile(sample, [0, CLIPPED, 1 - CLIPPED, 1], axis=0)
    low, high = np.where(high > low, low, least), np.where(high > low, high, most)
    return low, np.where(high > low, high - low, 1)


def _scaled(values: np.ndarray, least: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Outliers stay outside 0 to 1, where they can be seen, but cannot swamp the other bands."""
    return (values.clip(least - span, least + 2 * span) - least) / span


def _components(own: np.ndarray, beside: np.ndarray) -> np.ndarray:
    """(B, 3) weights, from (N, B) pixels and their neighbours.

    The covariance is between neighbours, because noise has none. Otherwise a band with an edge
    would count for no more than each band of noise beside it.
    """
    mean, deviation = own.mean(0), own.std(0)
    scale = (deviation > 0) / np.where(deviation > 0, deviation, 1)
    own, beside = (own - mean) * scale, (beside - mean) * scale
    covariance = own.T @ beside / len(own)
    shared, axes = np.linalg.eigh((covariance + covariance.T) / 2)
    order = np.argsort(-np.abs(shared), kind="stable")[:COMPONENTS]
    shared, axes = np.abs(shared[order]), axes[:, order]
    # By a weighted sum, since the two largest entries of an axis often tie with opposite signs.
    axes *= np.where(np.linspace(2, 1, len(axes)) @ axes < 0, -1, 1)
    variances = (own @ axes).var(0)
    coherence = np.minimum(shared / np.maximum(variances, 1e-9), 1) * (variances > 1e-9)
    weights = np.zeros((len(axes), 3))
    for number in np.flatnonzero(coherence):
        # A later component joins one of the first three, or its edges could not be seen at all.
        if number < 3 or coherence[number] > MIN_COHERENCE:
            weights[:, number % 3] += axes[:, number] * np.sqrt(coherence[number])
    # Halfway to equal strength, so that a weak component is seen and does not take over.
    for place, column in enumerate(weights.T):
        if (spread := (own @ column).std()) > 0:
            column *= np.sqrt(coherence[place::3].max() / spread)
    return weights * scale[:, None]
