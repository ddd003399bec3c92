"""`learn`, which refits a model's hyperparameters to labelled images."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dpyseg.analysis.label_files import Label, Labelling, Truth, read_truth
from dpyseg.analysis.metrics import Overlaps, Scores
from dpyseg.api.files.sources import path_of
from dpyseg.api.segmentation import segments_of
from dpyseg.inference.learning.evidence import learn_evidence
from dpyseg.inference.learning.examples import Example
from dpyseg.inference.learning.priors import learn_priors
from dpyseg.models import DPY, Model
from dpyseg.models.isolation import isolated, serial_blas, single_threaded
from dpyseg.preprocessing import NO_SEGMENT, Data, Superpixels, Watershed, preprocess
from dpyseg.preprocessing.checks import check_seed
from dpyseg.preprocessing.exclusion import public
from dpyseg.preprocessing.images.reading import ImageSource, Pixels, read_pixels

VI_WEIGHT = 0.25  # a bit of variation of information costs as much as this much covering


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """A preprocessed image, and how each person's segments lie over its superpixels."""

    data: Data
    people: Sequence[Overlaps]

    @classmethod
    def of(cls, data: Data, people: Sequence[Labelling]) -> LabelledImage:
        if not people:
            return cls(data, [])
        index = data[0].place(data[0].graph.index, NO_SEGMENT)
        return cls(data, [Overlaps.of(index[at], ids[at]) for ids, at in people])

    def scores(self, segments: np.ndarray) -> list[Scores]:
        """Of (N,) segments, against each person."""
        return [person.agreement(segments) for person in self.people]

    def loss(self, regions: np.ndarray) -> float:
        scores = self.scores(segments_of(self.data[0], regions))
        return float(np.mean([VI_WEIGHT * own.vi - own.covering for own in scores]))

    def example(self) -> Example:
        labels = [person.majority(len(self.data[0])) for person in self.people]
        return Example(self.data, np.stack(labels), self.loss)


@public
def learn(
    images: Iterable[ImageSource],
    truths: Iterable[Truth],
    *,
    model: Model = DPY(),
    superpixels: Superpixels = Watershed(),
    pretrained: bool | str = False,
    void: Sequence[Label] = (),
    seed: int = 0,
) -> Model:
    """Refit a model's sticks, kernel, feature weights and borders to labelled images.

    Parameters
    ----------
    images
        Paths, arrays, PIL images or tensors. About ten will do.
    truths
        For each image, its segments at the same size: an (H, W) array of ids, or a label PNG or
        ``.npy`` file. Several people's are a (P, H, W) array, a list, or a BSDS ``.mat`` file.
    model
        The declaration to start from. Its other settings, and any that is `Learned` or has a
        hyperprior, stay as they are.
    superpixels, pretrained
        As in `segment`, which should then be given the same.
    void
        The ids, or (R, G, B) colours in a PNG, of pixels that are not labelled. `NO_SEGMENT`, NaN
        and transparent pixels never are.
    seed
        The same seed gives the same model.

    Returns
    -------
    Model
        A declaration of the same class, for `segment` and `save_model`.

    Raises
    ------
    ValueError
        Before any work, if the images and truths differ in number or size, or one cannot be read.

    Examples
    --------
    >>> import dpyseg, numpy as np, skimage.data
    >>> truth = np.tri(128, dtype=int)
    >>> image = np.where(truth, skimage.data.brick()[:128, :128], skimage.data.grass()[:128, :128])
    >>> model = dpyseg.learn([image], [truth])
    >>> dpyseg.segment(image, model=model).labels.shape
    (128, 128)
    """
    if not isinstance(model, Model):
        raise TypeError(f"learn takes a model such as DPY(), not {type(model).__name__}")
    return refit(model, labelled_images(images, truths, superpixels, pretrained, void, seed), seed)


def labelled_images(
    images: Iterable[ImageSource],
    truths: Iterable[Truth],
    superpixels: Superpixels,
    pretrained: bool | str,
    void: Sequence[Label],
    seed: int,
) -> list[LabelledImage]:
    """Each image has words of its own, as it has in `segment`."""
    check_seed(seed)
    if isinstance(images, ImageSource) or isinstance(truths, str | os.PathLike):
        raise TypeError("learn takes a list of images and a list of truths, even if there is one")
    images, truths = list(images), list(truths)
    if not images or len(images) != len(truths):
        raise ValueError(
            "learn needs one or more images and a truth for each, "
            f"not {len(images)} images and {len(truths)} truths"
        )
    pairs = list(enumerate(zip(images, truths, strict=True)))
    for number, pair in pairs:  # all are checked first, and read again, as they may be large
        _read(number, *pair, void)
    labelled = []
    for number, pair in pairs:
        pixels, people = _read(number, *pair, void)
        with serial_blas():
            data = preprocess(pixels, superpixels=superpixels, pretrained=pretrained, seed=seed)
        labelled.append(LabelledImage.of(data, people))
    return labelled


def refit(model: Model, labelled: Sequence[LabelledImage], seed: int) -> Model:
    """The priors come first, since the weight that evidence needs depends on them."""
    examples = [image.example() for image in labelled]
    with single_threaded(), isolated(seed):
        return learn_evidence(learn_priors(model, examples, seed), examples, seed)


def _read(
    number: int, image: ImageSource, truth: Truth, void: Sequence[Label]
) -> tuple[Pixels, list[Labelling]]:
    """An image, and the people who labelled any of it."""
    pixels = read_pixels(image)
    name = pixels.name if path_of(image) else f"image {number}"
    return pixels, read_people(name, pixels.rgb.shape[:2], pixels.mask, truth, void)


def read_people(
    name: str, shape: tuple[int, ...], mask: np.ndarray | None, truth: Truth, void: Sequence[Label]
) -> list[Labelling]:
    """The people who labelled any of an image that has this name, shape and mask."""
    own, people = f"its truth {truth}" if isinstance(truth, str | os.PathLike) else "its truth", []
    for ids, labelled in read_truth(truth, void):
        if ids.shape != shape:
            raise ValueError(f"{name} has shape {shape}, and {own} {ids.shape}")
        labelled = labelled if mask is None else labelled & mask
        people += [Labelling(ids, labelled)] if labelled.any() else []
    if not people:
        raise ValueError(f"{name}: {own} labels none of its pixels")
    return people
