"""From images to the data that models observe."""

from collections.abc import Iterable, Sequence

import numpy as np

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.data import Data, Scene
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.features import Feature
from dpyseg.preprocessing.images.picture import WORKING_PIXELS, Picture
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels
from dpyseg.preprocessing.marks import Marks
from dpyseg.preprocessing.pretrained import with_pretrained
from dpyseg.preprocessing.superpixels.base import Superpixels
from dpyseg.preprocessing.superpixels.watershed import Watershed
from dpyseg.preprocessing.vocabulary import (
    EXAMPLE_IMAGES,
    MOST_WORKING,
    Descriptors,
    Vocabulary,
    check_lengths,
    check_methods,
    describe,
    sample_descriptors,
)


def preprocess(
    images: ImageSource | Iterable[ImageSource],
    *,
    mask: np.ndarray | None = None,
    superpixels: Superpixels = Watershed(),
    features: Sequence[Feature] | None = None,
    pretrained: bool | str = False,
    vocabulary: Vocabulary | None = None,
    working_size: int | None = None,
    seed: int = 0,
) -> Data:
    """Cut images into superpixels and count words in each, with one vocabulary for all.

    Parameters
    ----------
    images
        A path, an array, a tensor or a PIL image, or several of them.
    mask
        (H, W), for every image. Where it is False, or an image is fully transparent, there are no
        superpixels.
    superpixels
        The method that makes the superpixels.
    features
        Each gives a histogram or, like ``Mean(Colour())``, real values. The default is
        ``superpixels.features``.
    pretrained
        True lets DINOv2-small guide the contour network, and adds its words. The name or folder of
        another vision transformer adds that one's words.
    vocabulary
        The `vocabulary` of earlier data, to count the same words. It replaces the three above.
    working_size
        The pixels to which a larger image is shrunk, up to 1,024². The default is the vocabulary's,
        or about 481 × 321.
    seed
        Seeds the k-means that finds the words.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> data = dpyseg.preprocess([skimage.data.coffee(), skimage.data.chelsea()])
    >>> len(data), list(data[0].counts)
    (2, ['colour', 'texture', 'embedding'])
    """
    check_methods(superpixels, features)
    sources = [images] if isinstance(images, ImageSource) else images
    if working_size is None:
        working_size = vocabulary.working_size if vocabulary else WORKING_PIXELS
    check_count("working_size", working_size, MOST_WORKING, least=64)
    pictures = [Picture.read(read_pixels(source, mask), working_size) for source in sources]
    if not pictures:
        raise ValueError("preprocess needs at least one image")
    if vocabulary is not None:
        return Data([scene_of(vocabulary, picture) for picture in pictures], vocabulary)
    return counted(pictures, superpixels, features, pretrained, seed, None, working_size)


def counted(
    pictures: Sequence[Picture],
    superpixels: Superpixels,
    features: Sequence[Feature] | None,
    pretrained: bool | str,
    seed: int,
    marks: Marks | None = None,
    working_size: int = WORKING_PIXELS,
) -> Data:
    """The data of some pictures, in words that are learned from them."""
    features = superpixels.features if features is None else features
    superpixels, features = with_pretrained(superpixels, features, pretrained)
    rng = np.random.default_rng(seed)
    examples = pictures[:: -(-len(pictures) // EXAMPLE_IMAGES)]
    described = {picture: describe(features, picture) for picture in examples}
    for picture, grids in described.items():
        check_lengths(described[examples[0]], grids, picture.name)
    samples = [
        sample_descriptors(features, grids, len(examples), rng) for grids in described.values()
    ]
    vocabulary = Vocabulary.learn(superpixels, features, samples, rng, working_size)
    scenes = [scene_of(vocabulary, p, described.pop(p, None), marks) for p in pictures]
    return Data(scenes, vocabulary)


@exclusive()
def scene_of(
    vocabulary: Vocabulary,
    picture: Picture,
    grids: Descriptors | None = None,
    marks: Marks | None = None,
) -> Scene:
    """No superpixel has `marks` of two ids. `grids` saves describing the picture again."""
    graph = picture.masked(vocabulary.superpixels(picture))
    grids = grids or describe(vocabulary.features, picture)
    check_lengths(vocabulary.centres, grids, picture.name)
    graph, grids = vocabulary.cut(graph, grids)
    graph = marks.parting(graph) if marks else graph
    counts, values = vocabulary.count(graph, grids), vocabulary.average(graph, grids)
    return Scene(graph, counts, picture.size, picture.rgb, picture.mask, values)
