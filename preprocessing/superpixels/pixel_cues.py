"""The thesis's cues for whether two pixels belong together (3.2). None needs trained weights."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax
from skimage.color import rgb2hsv, rgb2lab

from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.features import Texture
from dpyseg.preprocessing.filters import ORIENTATIONS, ORIENTED, filter_responses
from dpyseg.preprocessing.images.enlarging import stretch
from dpyseg.preprocessing.images.picture import Picture

BINS = 8  # of each HSV channel
TEXTONS = 32
LAB_WEIGHTS = (1.0, 2.0, 2.0)
ENERGY_SCALE = 15.0  # the oriented energy, in CIELAB units, at which a contour has strength 0.63
ALIKE = 0.16  # the distance between two sides at which a contour is as likely texture as not
SIDE = 6.0  # pixels from a contour to the middle of the window on either side


def chi_squared(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Half the sum of (a - b)^2 / (a + b) over the first axis: from 0 to 1 for histograms."""
    return (np.square(first - second) / (first + second + 1e-9)).sum(0) / 2


@dataclass(frozen=True, eq=False)
class Cues:
    hsv: np.ndarray  #: (3, bins, h, w) kernel-density histograms of hue, saturation and value
    textons: np.ndarray  #: (h, w) the texton of each pixel
    texton_distances: np.ndarray  #: chi-squared between the soft histograms of any two textons
    energy: np.ndarray  #: (h, w) oriented energy, from 0 to 1
    contours: np.ndarray  #: (h, w) its ridges, with those inside a texture suppressed

    @classmethod
    def of(cls, picture: Picture) -> Cues:
        textons, soft_bins = soft_textons(picture)
        energy, angle = oriented_energy(picture.rgb)
        ridges = suppress_non_maxima(energy, angle)
        blobs = hsv_blobs(picture.rgb)
        colour = blobs[..., ::2, ::2].reshape(3 * BINS, *textons.shape) / 3
        histograms = np.concatenate([np.moveaxis(soft_bins[textons], -1, 0), colour]) / 2
        contours = ridges * (1 - textureness(histograms, angle, ridges > 0))
        # Colour is pooled over a wider neighbourhood where the ridges turned out to be texture.
        textured = np.tanh(20 * ndimage.gaussian_filter(ridges - contours, 4))
        hsv = (1 - textured / 2) * blobs + textured / 2 * ndimage.uniform_filter(
            blobs, 5, axes=(2, 3)
        )
        distances = chi_squared(soft_bins.T[:, :, None], soft_bins.T[:, None])
        return cls(hsv, stretch(textons, energy.shape), distances, energy, contours)


def hsv_blobs(rgb: np.ndarray) -> np.ndarray:
    """(3, bins, h, w): a Gaussian blob around each pixel's hue, saturation and value (3.2.1)."""
    hsv = np.moveaxis(rgb2hsv(rgb.astype(np.float32) / 255), -1, 0)
    offsets = np.abs(
        hsv[:, None] - ((np.arange(BINS, dtype=np.float32) + 0.5) / BINS)[:, None, None]
    )
    offsets[0] = np.minimum(offsets[0], 1 - offsets[0])  # hue is circular
    # Hue says nothing near grey, nor saturation near black, so there their blobs are wide.
    offsets[0] *= np.minimum(1, 6 * hsv[1] * hsv[2])
    offsets[1] *= np.minimum(1, 4 * hsv[2])
    blobs = np.exp(-np.square(offsets * BINS) / (2 * 0.7**2))
    return blobs / blobs.sum(1, keepdims=True)


def soft_textons(picture: Picture) -> tuple[np.ndarray, np.ndarray]:
    """The texton of every second pixel, and each texton's soft histogram (3.2.2).

    A bin holds the similarity of two textons, so that a texton's own bin is its largest.
    """
    grid = Texture().describe(picture)
    points = grid.reshape(-1, grid.shape[-1])
    rng = np.random.default_rng(0)
    centres = kmeans(rng.choice(points, 4096), TEXTONS, rng)
    squared = cdist(centres, centres, "sqeuclidean")
    soft_bins = softmax(-squared / (0.25 * np.median(squared) + 1e-9), axis=1)
    return nearest(points, centres).reshape(grid.shape[:2]), soft_bins.astype(np.float32)


def oriented_energy(rgb: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The strongest even-and-odd response in any direction, from 0 to 1, and that direction."""
    lab = rgb2lab(rgb.astype(np.float32) / 255) * np.array(LAB_WEIGHTS, np.float32)
    power = np.add.reduce([np.square(filter_responses(lab[..., c])) for c in range(3)])
    oriented = power[..., : 2 * ORIENTED].reshape(*rgb.shape[:2], 2, -1, ORIENTATIONS)
    # A step edge gives the even filters side lobes, which half weight keeps below the main ridge.
    power = (oriented[:, :, 0] / 2 + oriented[:, :, 1]).mean(2)
    angle = power.argmax(-1).astype(np.float32) * (np.pi / ORIENTATIONS)
    return -np.expm1(-np.sqrt(power.max(-1)) / ENERGY_SCALE), angle


def suppress_non_maxima(energy: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Keep the pixels that are at least as strong as both their neighbours across the contour."""
    position, across = np.indices(energy.shape), np.stack([np.sin(angle), np.cos(angle)])
    sides = (
        ndimage.map_coordinates(energy, position + s * across, order=1, mode="nearest")
        for s in (1, -1)
    )
    return np.where(energy >= np.maximum(*sides), energy, 0)


def textureness(histograms: np.ndarray, angle: np.ndarray, where: np.ndarray) -> np.ndarray:
    """(h, w): the probability that a contour lies inside a texture, its two sides being alike.

    `histograms` is (bins, h/2, w/2). Pixels outside `where` get 0. Thesis 3.2.3.
    """
    pooled = ndimage.gaussian_filter(histograms, SIDE / 3.5, axes=(1, 2))
    position = np.stack(np.nonzero(where))
    across = SIDE * np.stack([np.sin(angle[where]), np.cos(angle[where])])
    last = np.array(pooled.shape[1:])[:, None] - 1
    sides = [np.rint((position + s * across) / 2).astype(int).clip(0, last) for s in (1, -1)]
    distance = chi_squared(*(pooled[:, rows, columns] for rows, columns in sides))
    probability = np.zeros(where.shape, np.float32)
    probability[where] = expit((ALIKE - distance) / 0.07)
    return probability
