"""k-means, as vocabularies and starts use it."""

import warnings

import numpy as np
from scipy.cluster.vq import kmeans2, vq


def kmeans(points: np.ndarray, count: int, rng: np.random.Generator, steps: int = 10) -> np.ndarray:
    """Centres of `count` clusters of (M, D) points, or of fewer if fewer points differ."""
    centres = [points[rng.integers(len(points))]]
    distances = np.full(len(points), np.inf)
    # k-means++ seeding. SciPy's is quadratic in `count`, and fails once no point is left.
    while len(centres) < count:
        offsets = points - centres[-1]
        distances = np.minimum(distances, np.einsum("md,md->m", offsets, offsets))
        if distances.max() < 1e-10:
            break
        cumulative = distances.cumsum()
        centres.append(points[cumulative.searchsorted(rng.random() * cumulative[-1])])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")  # it keeps its centre
        return kmeans2(points, np.stack(centres), steps, minit="matrix", check_finite=False)[0]


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(M,): the index of the centre closest to each point."""
    return vq(points, centres, check_finite=False)[0]
