"""The words of each feature, the counting of them, and the means of features that have none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.features import MEAN_SPECTRUM, Feature
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import stretch
from dpyseg.preprocessing.images.picture import WORKING_PIXELS, Picture
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.palette import PALETTE, SAMPLES, Palette, pixel_words
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.cutting import cut_along

MOST_WORKING = 1024**2  # pixels that are fitted as one image
EXAMPLE_IMAGES = 96  # at most this many images shape a vocabulary
SAMPLES_PER_WORD = (64, 512)  # descriptors from a lone image, and from all images together

#: For each feature's name, an array of descriptors.
Descriptors = dict[str, np.ndarray]


def check_methods(superpixels: object, features: Sequence[object] | None) -> None:
    if not isinstance(superpixels, Superpixels):
        raise TypeError(
            f"superpixels must be such as Watershed() or NormalizedCuts(), not {superpixels!r}"
        )
    if not all(isinstance(feature, Feature) for feature in features or ()):
        raise TypeError(f"features must be such as [Colour(), Texture()], not {features!r}")


@exclusive()
def describe(features: Sequence[Feature], picture: Picture) -> Descriptors:
    """Each feature's (rows, columns, D) grid."""
    grids = {f.name: np.atleast_3d(np.asarray(f.describe(picture), np.float32)) for f in features}
    if len(grids) < len(features) or not grids:
        raise ValueError(f"features must be one or more, of different names, not {features!r}")
    for name, grid in grids.items():
        if grid.ndim != 3 or grid.size == 0 or not np.isfinite(grid).all():
            raise ValueError(
                f"{name!r} must describe {picture.name} by finite (rows, columns, D) values"
            )
    return grids


def sample_descriptors(
    features: Sequence[Feature], grids: Descriptors, images: int, rng: np.random.Generator
) -> Descriptors:
    """One image's share of the (M, D) descriptors from which `images` images learn their words."""
    per_word = min(SAMPLES_PER_WORD[0], -(-SAMPLES_PER_WORD[1] // images))
    flat = {name: grid.reshape(-1, grid.shape[2]) for name, grid in grids.items()}
    sizes = {f.name: per_word * max(f.sizes, default=0) for f in features}
    sizes |= {f.name: SAMPLES // images for f in features if isinstance(f, Palette)}
    return {name: rng.choice(flat[name], size) for name, size in sizes.items()}


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """All that it takes to count the same words, and measure the same values, in another image."""

    superpixels: Superpixels
    features: tuple[Feature, ...]
    #: For each feature, the (V, D) descriptors that its words stand for. V is 0 if it is averaged.
    centres: Mapping[str, np.ndarray] = field(repr=False)
    working_size: int = WORKING_PIXELS  #: the pixels to which a larger image is shrunk

    @classmethod
    @exclusive()
    def learn(
        cls,
        superpixels: Superpixels,
        features: Sequence[Feature],
        samples: Sequence[Descriptors],
        rng: np.random.Generator,
        working_size: int = WORKING_PIXELS,
    ) -> Vocabulary:
        # Categories hang on their words far more than one image's segments do.
        steps = 10 if len(samples) == 1 else 25
        centres = {}
        for feature in features:
            if feature.averaged:
                centres[feature.name] = samples[0][feature.name][:0]
                continue
            if feature.shares:
                centres[feature.name] = np.eye(sum(feature.sizes), dtype=np.float32)
                continue
            if isinstance(feature, Palette):
                centres[feature.name] = feature.learn([own[feature.name] for own in samples], rng)
                continue
            points = np.concatenate([sample[feature.name] for sample in samples])
            origin, units = _frame(feature, points)
            points = (points - origin) / units
            # Too few distinct points leave repeated centres, which are never the first nearest.
            levels = [
                np.resize(kmeans(points, n, rng, steps), (n, points.shape[1]))
                for n in feature.sizes
            ]
            centres[feature.name] = np.concatenate(levels) * units + origin
        return cls(superpixels, tuple(features), centres, working_size)

    def cut(self, graph: Graph, grids: Descriptors) -> tuple[Graph, Descriptors]:
        """Superpixels that each hold one word of any `Palette`, and its grid as (h, w, 1) words."""
        for name in (feature.name for feature in self.features if isinstance(feature, Palette)):
            words = stretch(pixel_words(grids[name], self.centres[name]), graph.index.shape)
            graph, own = cut_along(graph, words)
            grids = grids | {name: graph.spread(own)[..., None]}
        return graph, grids

    def count(self, graph: Graph, grids: Descriptors) -> dict[str, torch.Tensor]:
        """(N, V) counts for each histogram, given the grids that `cut` returns."""
        counts = {}
        for feature in (each for each in self.features if not each.averaged):
            if feature.shares:
                counts[feature.name] = torch.from_numpy(_add_shares(grids[feature.name], graph))
                continue
            if isinstance(feature, Palette):
                words = graph.means(grids[feature.name])[:, 0].round().astype(int)
                counts[feature.name] = torch.from_numpy(np.eye(feature.words, dtype=int)[words])
                continue
            grid, words = grids[feature.name], self.centres[feature.name]
            if feature.standardised:
                origin, units = _frame(feature, words)
                grid, words = (grid - origin) / units, (words - origin) / units
            levels = np.split(words, np.cumsum(feature.sizes)[:-1])
            columns = [count_words(grid, centres, graph) for centres in levels]
            counts[feature.name] = torch.from_numpy(np.hstack(columns))
        return counts

    def average(self, graph: Graph, grids: Descriptors) -> dict[str, torch.Tensor]:
        """(N, D) values for each averaged feature."""
        names = [feature.name for feature in self.features if feature.averaged]
        return {
            x: torch.from_numpy(graph.means(grids[x].astype(np.float64))).float() for x in names
        }

    def columns(self, kind: str) -> dict[str, int]:
        """The width of each table of a scene's "counts", or of its "values"."""
        averaged = kind == "values"
        names = [feature.name for feature in self.features if feature.averaged == averaged]
        return {name: self.centres[name].shape[1 if averaged else 0] for name in names}


def check_lengths(centres: Mapping[str, np.ndarray], grids: Descriptors, image: str) -> None:
    """Refuse an image whose descriptors are not as long as others', as when its bands differ."""
    for name, grid in grids.items():
        found, expected = grid.shape[-1], centres[name].shape[-1]
        if found != expected and name != PALETTE:  # each of whose words is several colours
            unit = "bands" if name in ("spectrum", MEAN_SPECTRUM) else f"values of {name!r}"
            raise ImageError(f"{image}: the number of its {unit} is {found}, not {expected}")


def _frame(feature: Feature, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The origin and the units in which a feature's (M, D) points are compared."""
    if not feature.standardised:
        return np.zeros((), np.float32), np.ones((), np.float32)
    low, middle, high = np.quantile(points, [0.05, 0.5, 0.95], axis=0)  # hot pixels aside
    spread = np.where(high > low, high - low, np.ptp(points, axis=0))
    spread = np.where(spread > 1e-6 * np.abs(middle), spread, np.abs(middle) + 1)
    return middle.astype(np.float32), spread.astype(np.float32)


def count_words(grid: np.ndarray, centres: np.ndarray, graph: Graph) -> np.ndarray:
    """(N, V): the pixels of each superpixel whose descriptor is nearest to each centre."""
    words = len(centres)
    word = nearest(grid.reshape(-1, grid.shape[2]), centres).reshape(grid.shape[:2])
    cells = (graph.index + 1) * words + stretch(word, graph.index.shape)
    return np.bincount(cells.ravel(), minlength=(len(graph) + 1) * words).reshape(-1, words)[1:]


def _add_shares(grid: np.ndarray, graph: Graph) -> np.ndarray:
    # Rounding the running sum keeps each superpixel's total at its area.
    return np.diff(np.rint(graph.sums(grid).cumsum(1)), prepend=0)
