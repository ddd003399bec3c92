"""From images to the data that models observe."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from dpyseg.preprocessing.clustering import kmeans, nearest
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.features import Feature
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.picture import Picture, stretch
from dpyseg.preprocessing.reading import ImageSource
from dpyseg.preprocessing.superpixels import Superpixels, Watershed

VOCABULARY_IMAGES = 32  # at most this many images, evenly spread, shape the vocabulary
SAMPLES_PER_WORD = 64  # descriptors taken from each of them


def preprocess(
    images: ImageSource | Iterable[ImageSource],
    *,
    superpixels: Superpixels = Watershed(),
    features: Sequence[Feature] | None = None,
    seed: int = 0,
) -> Data:
    """Cut images into superpixels and count words in each, with one vocabulary for all.

    Parameters
    ----------
    images
        A path, an array or a PIL image, or several of them.
    superpixels
        The method that makes the superpixels.
    features
        One histogram is counted for each. The default is ``superpixels.features``.
    seed
        Seeds the k-means that finds the words.
    """
    sources = [images] if isinstance(images, ImageSource) else images
    pictures = [Picture.read(source) for source in sources]
    if not pictures:
        raise ValueError("preprocess needs at least one image")
    features = superpixels.features if features is None else features
    names = [feature.name for feature in features]
    if len(set(names)) < len(names):
        raise ValueError(f"features must have different names, not {names}")

    rng = np.random.default_rng(seed)
    examples = pictures[:: -(-len(pictures) // VOCABULARY_IMAGES)]
    graphs = [superpixels(picture) for picture in pictures]
    counts: list[dict[str, torch.Tensor]] = [{} for _ in pictures]
    vocabulary = {}
    for feature in features:
        described = {picture: _describe(feature, picture) for picture in examples}
        centres = vocabulary[feature.name] = _learn_words(described.values(), feature.words, rng)
        for picture, graph, histograms in zip(pictures, graphs, counts, strict=True):
            grid = described.pop(picture) if picture in described else _describe(feature, picture)
            histograms[feature.name] = _count_words(grid, centres, feature.words, graph)
    return Data([Scene(*parts) for parts in zip(graphs, counts, pictures, strict=True)], vocabulary)


def _describe(feature: Feature, picture: Picture) -> np.ndarray:
    grid = np.atleast_3d(np.asarray(feature.describe(picture), np.float32))
    if grid.ndim != 3 or grid.size == 0 or not np.isfinite(grid).all():
        raise ValueError(
            f"{feature!r} must describe {picture.name} by finite (rows, columns, D) values"
        )
    return grid


def _learn_words(grids: Iterable[np.ndarray], words: int, rng: np.random.Generator) -> np.ndarray:
    samples = [rng.choice(g.reshape(-1, g.shape[2]), SAMPLES_PER_WORD * words) for g in grids]
    return kmeans(np.concatenate(samples), words, rng)


def _count_words(grid: np.ndarray, centres: np.ndarray, words: int, graph: Graph) -> torch.Tensor:
    word = nearest(grid.reshape(-1, grid.shape[2]), centres).reshape(grid.shape[:2])
    cells = graph.index * words + stretch(word, graph.index.shape)
    return torch.from_numpy(
        np.bincount(cells.ravel(), minlength=len(graph) * words).reshape(-1, words)
    )
