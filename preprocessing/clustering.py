"""k-means, as vocabularies and starts use it."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

DISTANCES_AT_ONCE = 2**16  # which stay in the processor's cache
#: From so many seeds among at most so many points, one product of all pairs is far quicker.
MANY_SEEDS, MOST_PAIRED = 512, 8192


def kmeans(points: np.ndarray, count: int, rng: np.random.Generator, steps: int = 10) -> np.ndarray:
    """Centres of `count` clusters of (M, D) points, or of fewer if fewer points differ."""
    exact = np.ascontiguousarray(points, float)
    centres = points[_seeds(exact, count, rng)].astype(np.result_type(points, np.float32))
    origin, size = _middle(centres), len(points)
    batches = list(_batches(points, origin, len(centres)))
    parts = np.ones(size), np.zeros(size, int), np.arange(size + 1)
    members = sparse.csc_array(parts, (len(centres), size))
    for _ in range(steps):
        members.indices[:] = _nearest(batches, centres - origin)
        sizes = np.bincount(members.indices, minlength=len(centres))[:, None]
        np.divide(members @ exact, sizes, out=centres, where=sizes > 0)  # an empty one stays
    return centres


def _seeds(points: np.ndarray, count: int, rng: np.random.Generator) -> list[int]:
    """The points that k-means++ picks. SciPy's is quadratic, and fails once no point is left."""
    chosen, distances = [int(rng.integers(len(points)))], np.full(len(points), np.inf)
    paired = count >= MANY_SEEDS and len(points) <= MOST_PAIRED
    pairs = _squared_distances(points) if paired else None
    while len(chosen) < count:
        last = chosen[-1:]
        new = cdist(points[last], points, "sqeuclidean") if pairs is None else pairs[last]
        distances = np.minimum(distances, new[0])
        if distances.max() < 1e-10:
            break
        cumulative = distances.cumsum()
        chosen.append(int(cumulative.searchsorted(rng.random() * cumulative[-1])))
    return chosen


def _squared_distances(points: np.ndarray) -> np.ndarray:
    """(M, M), in which those that are only rounding are 0."""
    centred = points - points.mean(0)
    table = centred @ centred.T
    squares = table.diagonal().copy()
    table *= -2
    table += squares
    table += squares[:, None]
    table[table < 1e-12 * squares.max()] = 0
    return table


def nearest(points: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(M,): the index of the centre closest to each point."""
    origin = _middle(centres.astype(np.result_type(points, centres, np.float32)))
    return _nearest(_batches(points, origin, len(centres)), centres - origin)


def _middle(centres: np.ndarray) -> np.ndarray:
    """(D,): an origin among the centres. Far from it, products would lose small distances."""
    return np.sort(centres, 0)[len(centres) // 2]


def _batches(points: np.ndarray, origin: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """(D + 1, B): some points' offsets, and a 1, for one product with all `count` centres."""
    size = max(DISTANCES_AT_ONCE // count, 256)
    for first in range(0, max(len(points), 1), size):
        own = points[first : first + size]
        rows = np.ones((len(own), len(origin) + 1), origin.dtype)
        np.subtract(own, origin, out=rows[:, :-1])
        yield rows.T


def _nearest(batches: Iterable[np.ndarray], centres: np.ndarray) -> np.ndarray:
    rows, found = np.hstack([-2 * centres, np.square(centres).sum(1, keepdims=True)]), []
    ranks = np.arange(len(rows), 0, -1, dtype=np.min_scalar_type(len(rows)))[:, None]
    for columns in batches:
        distances = rows @ columns
        # The first of the least, as from argmin, which is several times slower on short axes.
        least = (distances == distances.min(0)).view(np.uint8)
        found.append((least * ranks).max(0, initial=1))
    return len(rows) - np.concatenate(found, dtype=np.int32)
