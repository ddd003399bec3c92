"""Features: per-pixel descriptors, which each superpixel counts as words or averages."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from scipy.ndimage import gaussian_filter
from skimage.color import rgb2hsv, rgb2lab
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.checks import check_count, make_plain
from dpyseg.preprocessing.components import steps_of
from dpyseg.preprocessing.contours.maps import content
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.filters import ORIENTED, brightness, filter_responses
from dpyseg.preprocessing.images.picture import Picture

MAX_WORDS = 4096
KINDS = (8, 12, 16, 24, 32, 48)  # the words of features that say what things are
MEAN_SPECTRUM = "mean_spectrum"  # the name of `Mean(Spectrum())`, whose columns are the bands


@dataclass(frozen=True)
class Feature(ABC):
    """Subclass this and write `describe`. The histogram takes the class's name, in lower case."""

    #: The number of words. Several numbers count as many vocabularies side by side, so that like
    #: descriptors share their coarse words even where their fine ones differ.
    words: int | tuple[int, ...] = 32
    #: Set this if `describe` gives each word's share, so that there is nothing to quantise.
    shares: ClassVar[bool] = False
    #: Set this to have no words: each superpixel's mean descriptor goes into `Scene.values`.
    averaged: ClassVar[bool] = False
    #: Set this if the descriptors' entries have different units, so that each counts by its spread.
    standardised: ClassVar[bool] = False

    def __post_init__(self) -> None:
        make_plain(self)
        for size in self.sizes:
            check_count("words", size, MAX_WORDS, least=2)

    @property
    def sizes(self) -> tuple[int, ...]:
        if self.averaged:
            return ()
        return self.words if isinstance(self.words, tuple) and self.words else (self.words,)  # type: ignore[return-value]

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @abstractmethod
    def describe(self, picture: Picture) -> np.ndarray:
        """Descriptors (rows, columns, D), on a grid of any size that spans the picture."""


@dataclass(frozen=True)
class Colour(Feature):
    """CIELAB colour, with lightness turned down so that shading splits fewer objects."""

    lightness: float = 0.5

    def describe(self, picture: Picture) -> np.ndarray:
        lab = rgb2lab(picture.rgb[::2, ::2].astype(np.float32) / 255)
        return lab * np.array([self.lightness, 1, 1], np.float32)


@dataclass(frozen=True)
class HSV(Feature):
    """The thesis's colour space, as a cone: hue is an angle, and counts for little near grey."""

    def describe(self, picture: Picture) -> np.ndarray:
        hue, saturation, value = np.moveaxis(rgb2hsv(picture.rgb[::2, ::2]), -1, 0)
        angle, chroma = 2 * np.pi * hue, saturation * value
        return np.stack([chroma * np.cos(angle), chroma * np.sin(angle), value / 2], -1)


@dataclass(frozen=True)
class Texture(Feature):
    """Textons: responses of the filter bank of thesis 3.2.2."""

    def describe(self, picture: Picture) -> np.ndarray:
        responses = filter_responses(brightness(picture.rgb), stride=2)
        # Without compression a few strong edges would take most of the words.
        norms = np.sqrt(np.einsum("hwd,hwd->hw", responses, responses))[..., None] + 1e-4
        return responses * (np.log1p(norms / 0.03) / norms)


@dataclass(frozen=True)
class Pattern(Feature):
    """Texture at a wider scale: the filters' energy around a pixel, with contrast turned down."""

    def describe(self, picture: Picture) -> np.ndarray:
        responses = np.abs(filter_responses(brightness(picture.rgb), stride=2))
        even, odd, spots = np.split(responses, [ORIENTED, 2 * ORIENTED], axis=-1)
        energy = np.concatenate([np.sqrt(even**2 + odd**2), spots], -1)
        levels = np.log(gaussian_filter(energy, 4, axes=(0, 1))[::2, ::2] + 0.004)
        return levels - 0.8 * levels.mean(-1, keepdims=True)


@dataclass(frozen=True)
class Embedding(Feature):
    """The contour network's embedding, in which the pixels of one segment lie close together."""

    pretrained: bool = False  #: whether DINOv2-small guides the network

    def describe(self, picture: Picture) -> np.ndarray:
        return picture.maps(self.pretrained).embedding


@dataclass(frozen=True)
class Content(Feature):
    """What the context network takes things for, in imitation of DINOv2, with no download."""

    words: int | tuple[int, ...] = KINDS

    @exclusive()
    def describe(self, picture: Picture) -> np.ndarray:
        return directions(content(picture.rgb))


def directions(patches: Tensor) -> np.ndarray:
    """(2 rows, 2 columns, D) of unit length, from the (D, rows, columns) features of patches."""
    grid = F.interpolate(patches[None], scale_factor=2, mode="bilinear")
    return F.normalize(grid[0].permute(1, 2, 0), dim=-1).numpy()


@dataclass(frozen=True)
class Spectrum(Feature):
    """The values of all the bands, which mean the same in every image that has those bands."""

    standardised: ClassVar[bool] = True

    def describe(self, picture: Picture) -> np.ndarray:
        stride = 1 if picture.bands.size < 2**20 else 2
        return picture.bands[::stride, ::stride] + np.float32(picture.offsets)


@dataclass(frozen=True)
class Components(Feature):
    """Real values: up to 8 mixtures of the bands, in units of what varies within a region.

    Each image has its own mixtures. To compare images, use `Spectrum`.
    """

    words: tuple[int, ...] = field(default=(), init=False, repr=False)
    averaged: ClassVar[bool] = True

    def describe(self, picture: Picture) -> np.ndarray:
        return steps_of(picture).planes


@dataclass(frozen=True)
class Mean(Feature):
    """Real values in place of words: each superpixel's mean of another feature's descriptors.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> from dpyseg.preprocessing import Colour, Mean
    >>> data = dpyseg.preprocess(skimage.data.coffee(), features=[Mean(Colour())])
    >>> data[0].values["mean_colour"].shape[1]
    3
    """

    words: tuple[int, ...] = field(default=(), init=False, repr=False)
    feature: Feature = field()
    averaged: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.feature, Feature):
            raise TypeError(f"Mean takes a feature, as in Mean(Colour()), not {self.feature!r}")

    @property
    def name(self) -> str:
        return f"mean_{self.feature.name}"

    def describe(self, picture: Picture) -> np.ndarray:
        return self.feature.describe(picture)
