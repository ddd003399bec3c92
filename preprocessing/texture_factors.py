"""The few directions in which the textures of one picture differ from each other.

Words are not drawn independently: a weave repeats a motif, so its histogram swings from one
superpixel to the next, and a multinomial takes each swing for a new region. These factors are the
mixtures of words that change most over long distances, relative to their swings over short ones.
They are the maximum autocorrelation factors of the local histograms: the leading solutions of

    drifts @ axis = eigenvalue * (swings + ridge) @ axis
"""

from dataclasses import dataclass, field
from typing import ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from scipy.linalg import eigh
from scipy.ndimage import binary_erosion, gaussian_filter, uniform_filter

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.clustering import kmeans
from dpyseg.preprocessing.features import Feature
from dpyseg.preprocessing.images.enlarging import filled, stretch
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.patches import Patches

SCALES = (Patches(128), Patches(64, step=2))
SAMPLES_PER_WORD, KMEANS_STEPS = 32, 5  # better words give no better factors
PATCHES_AT_ONCE = 512
CELL = 8  # pixels along the squares in which words are counted
REACH = 2.0  # cells: the standard deviation of the window in which a texture shows itself
RIM = 6  # pixels within a mask whose patches may reach beyond it
RIDGE = 0.1  # added to the swings of each word, as a share of their mean
#: Changes of L, a and b that count as one swing. Lightness needs more, because light is uneven.
COLOUR_UNITS = (8.0, 3.0, 3.0)
WIDEST_SWING = 4.0  # of colour, in medians
TINY = 1e-4  # a picture may lack a word, or be flat
MAX_FACTORS = 64

#: The superpixels and the feature both ask for a picture's factors.
_KNOWN: WeakKeyDictionary[Picture, dict[int, np.ndarray]] = WeakKeyDictionary()


@dataclass(frozen=True)
class TextureFactors(Feature):
    """Real values that tell apart the textures of one image, under the name ``texture_factors``.

    They are scaled so that, within a texture, their means over 16 by 16 pixels have a variance of
    about 1. Each image has its own factors, so to compare several images use `Patches`.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> from dpyseg.preprocessing import TextureFactors, TextureWatershed
    >>> image, features = skimage.data.brick()[:96, :96], [TextureFactors(count=4)]
    >>> data = dpyseg.preprocess(image, superpixels=TextureWatershed(), features=features)
    >>> tuple(data[0].values["texture_factors"].shape)
    (36, 4)
    """

    words: tuple[int, ...] = field(default=(), init=False, repr=False)
    count: int = 8  #: the number of factors
    averaged: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("count", self.count, MAX_FACTORS)

    @property
    def name(self) -> str:
        return "texture_factors"

    def describe(self, picture: Picture) -> np.ndarray:
        known = _KNOWN.setdefault(picture, {})
        if self.count not in known:
            known[self.count] = _factors(picture, self.count)
            known[self.count].flags.writeable = False
        return known[self.count]


def _factors(picture: Picture, count: int) -> np.ndarray:
    """(h, w, count): each pixel's words and colour, projected on the factors."""
    shape = picture.rgb.shape[:2]
    inside = np.ones(shape, bool) if picture.inside is None else _core(picture.inside)
    rows, columns = (max(1, length // CELL) for length in shape)
    cells = stretch(np.arange(rows * columns).reshape(rows, columns), shape)
    areas = np.bincount(cells.ravel())

    def cell_means(plane: np.ndarray) -> np.ndarray:
        return (np.bincount(cells.ravel(), plane.ravel()) / areas).astype(np.float32)

    words = [_words(scale, picture, inside) for scale in SCALES]
    sizes = [sum(scale.sizes) for scale in SCALES]
    counts = np.hstack([_counts(cells, own, size) for own, size in zip(words, sizes, strict=True)])
    shares = np.divide(counts, areas[:, None], dtype=np.float32)
    weights = cell_means(inside)
    spreads = np.sqrt(np.average(shares, 0, weights) + TINY)  # as for independent draws
    colours = picture.lab / np.array(COLOUR_UNITS, np.float32)
    table = np.column_stack([shares / spreads, *map(cell_means, np.moveaxis(colours, -1, 0))])
    grid = table.reshape(rows, columns, -1)
    axes = _axes(grid, weights.reshape(rows, columns), len(spreads), count)

    factors = colours @ axes[len(spreads) :]
    loadings = np.split(axes[: len(spreads)] / spreads[:, None], np.cumsum(sizes)[:-1])
    for own, loading in zip(words, loadings, strict=True):
        factors += loading.take(own, 0)
    return factors if inside.all() else _extended(factors, inside)


def _core(inside: np.ndarray) -> np.ndarray:
    """The pixels whose patches lie within a mask, or all of its pixels if it is too thin."""
    core = binary_erosion(inside, iterations=RIM, border_value=1)
    return core if core.any() else inside


def _extended(factors: np.ndarray, core: np.ndarray) -> np.ndarray:
    """Outside the core, the mean over its nearby part.

    A mask cuts crumbs from superpixels, and the mean of so few pixels would be a wild outlier.
    """
    shares = uniform_filter(core.astype(np.float32), 4 * CELL)
    sums = uniform_filter(factors * core[..., None], 4 * CELL, axes=(0, 1))
    means = filled(sums / shares.clip(TINY)[..., None], core)
    return np.where(core[..., None], factors, means)


def _axes(table: np.ndarray, weights: np.ndarray, words: int, count: int) -> np.ndarray:
    """(D, count), the best first, for a (rows, columns, D) table of `words` words, then colours."""
    swings = _swings(table, weights, words)
    ridge = np.ones(len(swings))
    ridge[:words] = RIDGE * swings.diagonal()[:words].mean() + TINY
    leading = len(swings) - count, len(swings) - 1
    axes = eigh(_drifts(table, weights), swings + np.diag(ridge), subset_by_index=leading)[1]
    return axes[:, ::-1].astype(np.float32)


def _words(scale: Patches, picture: Picture, inside: np.ndarray) -> np.ndarray:
    """(h, w): each pixel's word, in a vocabulary of the picture's own."""
    grid, size, rng = scale.describe(picture), sum(scale.sizes), np.random.default_rng(0)
    patches = grid.reshape(-1, grid.shape[2])
    places = stretch(np.arange(len(patches)).reshape(grid.shape[:2]), inside.shape)
    examples = patches[rng.choice(places[inside], SAMPLES_PER_WORD * size)]
    centres = kmeans(examples, size, rng, KMEANS_STEPS)
    # A product of matrices, in pieces that stay in the cache, is much quicker than `nearest`.
    offsets = np.square(centres).sum(1) / 2
    pieces = np.split(patches, range(PATCHES_AT_ONCE, len(patches), PATCHES_AT_ONCE))
    return np.concatenate([(piece @ centres.T - offsets).argmax(1) for piece in pieces])[places]


def _counts(cells: np.ndarray, words: np.ndarray, size: int) -> np.ndarray:
    """(cells, size): how often each cell has each word."""
    pairs = (cells * size + words).ravel()
    return np.bincount(pairs, minlength=(cells.max() + 1) * size).reshape(-1, size)


def _drifts(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(D, D): the covariance over the picture of the local means of a (rows, columns, D) table."""
    sums = gaussian_filter(table * weights[..., None], REACH, axes=(0, 1))
    seen = weights > 0
    means = sums[seen] / gaussian_filter(weights, REACH)[seen, None]
    return _mean_square(means - np.average(means, 0, weights[seen]), weights[seen])


def _swings(table: np.ndarray, weights: np.ndarray, words: int) -> np.ndarray:
    """(D, D): the covariance of blocks of 2 by 2 cells, judged from blocks that lie side by side.

    Few such pairs straddle a border, so this is nearly the covariance within a texture.
    """
    corners = np.s_[:-1, :-1], np.s_[:-1, 1:], np.s_[1:, :-1], np.s_[1:, 1:]
    blocks = np.mean([table[corner] for corner in corners], 0)
    seen = np.min([weights[corner] for corner in corners], 0)
    pairs = (np.s_[:-2], np.s_[2:]), (np.s_[:, :-2], np.s_[:, 2:])
    steps = np.vstack([(blocks[a] - blocks[b]).reshape(-1, table.shape[2]) for a, b in pairs])
    shown = np.hstack([(seen[a] * seen[b]).ravel() for a, b in pairs])
    if shown.any():  # colour can jump so far at a border that even a few pairs would hide it
        largest = WIDEST_SWING * np.median(np.abs(steps[shown > 0, words:]), 0)
        steps[:, words:] = steps[:, words:].clip(-largest, largest)
    return _mean_square(steps, shown) / 2


def _mean_square(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """(D, D): the weighted mean outer product of (M, D) rows, or 0 if there are none."""
    scaled = rows * np.sqrt(weights / max(weights.sum(), 1e-9))[:, None]
    return scaled.T @ scaled
