"""The colours of small things that lie plainly apart from the ground around them."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter, maximum_filter, median_filter, uniform_filter
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from skimage.measure import label
from skimage.morphology import h_maxima
from skimage.segmentation import watershed
from torch import Tensor

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.features import MAX_WORDS, Feature
from dpyseg.preprocessing.images.enlarging import stretch
from dpyseg.preprocessing.images.picture import Picture

PALETTE = "palette"  # the name of its histogram
SAMPLES = 100_000  # pixels from all images together, so that a thousandth of them shows as a mode
SHADES = 16  # the colours that stand for one word
RAREST = 2e-4  # the least share of the pixels that makes a word
FEWEST_IMAGES = 1.2  # that have a word, each counted by its amount over the largest amount
LEAST_IMAGE_SHARE = 0.03  # the same, in a large collection
DEPTH = 2.0  # how many times denser a mode is than any path from it to a higher one
STANDING_OUT = 0.7  # the least share of a word's pixels that are unlike the ground around them
BLEND = 3.0  # how far a blend lies from the colours on its two sides, in variances of the noise
GRAIN = 0.6  # in pixels, of the blur that takes out noise
WINDOW = 15  # in pixels, of the square in which a blend looks for the colours that it mixes
USUAL_PIXELS = 2.0  # what a word's mean colour in the whole image counts for in that square
# These are distances in CIELAB, with lightness halved as in `Colour`.
BIN = 2.0  # the side of a cell of the density, and the standard deviation of its kernel
APART = 14.0  # the least between colours that plainly differ
LEAST_NOISE = 1.0  # so that faint ramps in a clean picture are not blends


@dataclass(frozen=True)
class Palette(Feature):
    """The colours of small things that plainly stand out, such as the green of plants on soil.

    Each word but the first is a mode of the images' colours, however rare, whose pixels are unlike
    the ground around them. Word 0 is every other colour, and in varied photographs it is usually
    the only one. Superpixels are cut where the word changes. Each counts its one word once, so a
    small thing is as much evidence as a large one.
    """

    words: int = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("words", self.words, MAX_WORDS, least=2)  # it has no levels

    def describe(self, picture: Picture) -> np.ndarray:
        """Each pixel's colour, whether that is no blend, and whether it is unlike the ground."""
        lab = picture.lab * np.array([0.5, 1, 1], np.float32)
        lab = gaussian_filter(lab, GRAIN, axes=(0, 1), mode="nearest")
        # The median over half of the picture keeps large regions, and overlooks small things.
        ground = median_filter(stretch(lab, (16, 16)), 9, axes=(0, 1))
        unlike = _squares(lab - stretch(ground, lab.shape)) > APART**2
        return np.dstack([lab, ~_blended(lab), unlike])

    def learn(self, samples: Sequence[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """(words, 3 SHADES), from each image's descriptors. Spare words repeat word 0."""
        points = np.concatenate(samples)
        images = np.arange(len(samples)).repeat([len(own) for own in samples])
        # Without the blends along their edges, small things no longer run into their ground.
        pure = points[:, 3] == points[:, 3].max()
        colours = points[pure, :3]
        modes = np.unique(_modes(colours), return_inverse=True)[1]
        sizes = np.bincount(modes)
        small = np.bincount(modes, points[pure, 4]) >= STANDING_OUT * sizes
        small[sizes.argmax()] = False
        # Among many photographs, some always have a colour of their own. That is no category.
        needed = min(max(FEWEST_IMAGES, LEAST_IMAGE_SHARE * len(samples)), len(samples) / 2)
        plain = small & (sizes >= RAREST * len(modes))
        for mode in np.flatnonzero(plain):
            own = colours[modes == mode]
            # Blends count here, since the thinnest things have hardly any pure pixels.
            reach = np.median(cdist(own, [own.mean(0)])) + BIN
            amounts = np.bincount(images, cdist(points[:, :3], [own.mean(0)])[:, 0] <= reach)
            plain[mode] = amounts.sum() >= needed * amounts.max()
        things = np.argsort(-sizes * plain, kind="stable")[: min(plain.sum(), self.words - 1)]
        if not len(things):
            return np.tile(colours.mean(0), (self.words, SHADES))
        members = [~small[modes], *(modes == mode for mode in things)]
        rows = [np.resize(kmeans(colours[own], SHADES, rng), 3 * SHADES) for own in members]
        return np.stack(rows + rows[:1] * (self.words - len(rows)))


def distinct_words(centres: np.ndarray) -> int:
    """How many words `Palette.learn` has found, with that of the ground."""
    return len(np.unique(centres, axis=0))


def palette_words(counts: Mapping[str, Tensor], size: int) -> np.ndarray:
    """(N,): the word of each superpixel, given a scene's counts. With no palette, it is 0."""
    return counts[PALETTE].argmax(1).cpu().numpy() if PALETTE in counts else np.zeros(size, int)


def pixel_words(grid: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(h, w): the word of each pixel, given its descriptor."""
    colours, pure = grid[..., :3], grid[..., 3] > 0
    shades = centres[: distinct_words(centres)].reshape(-1, 3)
    first = nearest(colours.reshape(-1, 3), shades).reshape(pure.shape) // SHADES
    # A blend may look like a third colour, and the middle of an edge depends on the light there.
    # So each pixel takes, of the words beside it, that whose pure pixels nearby are most like it.
    words, least = first.copy(), np.full(pure.shape, np.inf)
    for word in np.unique(first[pure]):
        own = (pure & (first == word))[..., None].astype(np.float32)
        sums, count = (
            WINDOW**2 * uniform_filter(x, WINDOW, axes=(0, 1)) for x in (own * colours, own)
        )
        usual = colours[own[..., 0] > 0].mean(0)
        distances = _squares(colours - (sums + USUAL_PIXELS * usual) / (count + USUAL_PIXELS))
        better = maximum_filter(first == word, 5) & (count[..., 0] > 0.5) & (distances < least)
        words[better], least[better] = word, distances[better]
    return words


def _squares(offsets: np.ndarray) -> np.ndarray:
    return np.einsum("hwd,hwd->hw", offsets, offsets)


def _blended(colours: np.ndarray) -> np.ndarray:
    """(h, w): whether a pixel's colour lies between those on its two sides, in some direction."""
    height, width = colours.shape[:2]
    padded = np.pad(colours, ((2, 2), (2, 2), (0, 0)), "edge")
    steps = np.abs(padded[4:, 2:-2] - colours)[::3, ::3]
    padded /= np.maximum(1.5 * np.median(steps, (0, 1)), LEAST_NOISE)
    found = np.zeros((height, width), bool)
    for down, right in ((0, 2), (2, 0), (1, 1), (1, -1)):
        ahead, behind = (
            padded[2 + side * down :, 2 + side * right :][:height, :width] - padded[2:-2, 2:-2]
            for side in (1, -1)
        )
        found |= np.einsum("hwd,hwd->hw", ahead, behind) < -BLEND
    return found


def _modes(colours: np.ndarray) -> np.ndarray:
    """(M,): the mode of each of (M, 3) colours. Modes that are shallow or close count as one."""
    cells = tuple(((colours - colours.min(0)) / BIN).astype(int).T + 2)
    counts = np.zeros([axis.max() + 3 for axis in cells])
    np.add.at(counts, cells, 1)
    # The floor keeps a few stray pixels from being a mode.
    height = np.log(gaussian_filter(counts, 1, mode="constant") + 1e-6 * len(colours))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Setting the shape")  # scikit-image, under NumPy 2.5
        peaks = label(h_maxima(height, np.log(DEPTH)))
    if peaks.max() < 2:
        return np.zeros(len(colours), int)
    basins = watershed(-height, peaks)[cells] - 1
    places = BIN * np.array([np.argwhere(peaks == n + 1).mean(0) for n in range(peaks.max())])
    distances = cdist(places, places)
    # Light scales a colour, so the shades of a vivid thing lie further apart than a dull one's.
    vividness = distances[np.bincount(basins).argmax()]
    close = distances < np.maximum(APART, 0.5 * np.minimum.outer(vividness, vividness))
    return connected_components(close, directed=False)[1][basins]
