"""The work that `discover` does on one image. Any process can do it, and do it again."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from dpyseg.api.discover.cache import NamedImage, SceneCache
from dpyseg.api.discover.methods import Methods
from dpyseg.api.files.hashes import digest_of, unchanged
from dpyseg.api.files.image_results import ImageResult
from dpyseg.api.files.sources import choice_of
from dpyseg.api.labeller import Classified
from dpyseg.api.segmentation_fit import Collection
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.minibatch.likeness import likeness
from dpyseg.inference.minibatch.local_step import ImageStatistics, first_regions, local_statistics
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import ImageError, Picture, Scene, read_image
from dpyseg.preprocessing.vocabulary import Descriptors, describe, sample_descriptors


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """An image's categories, in a few kilobytes."""

    categories: np.ndarray  #: (N,): the id of each superpixel
    cover: dict[int, list[float]]  #: by id, its share of the image and an interval
    typicality: dict[int, float]  #: by id, high where it is large here, and like its usual self


def seed_of(seed: int, digest: str, epoch: int | None = None) -> int:
    """The seed of one visit to one image, whichever process makes it."""
    return int(hashlib.sha256(f"{seed} {digest} {epoch}".encode()).hexdigest()[:15], 16)


def identify(item: NamedImage) -> str:
    return digest_of(item.source)


def sample(methods: Methods, images: int, seed: int, item: NamedImage) -> Descriptors:
    rng = np.random.default_rng(seed_of(seed, item.digest))
    with unchanged(item.source, item.digest):
        picture = Picture.read(item.source, methods.working_size)
    return sample_descriptors(methods.features, describe(methods.features, picture), images, rng)


def prepare(scenes: SceneCache, item: NamedImage) -> None:
    scenes(item)


def survey(scenes: SceneCache, model: HierarchicalModel, seed: int, item: NamedImage) -> Tensor:
    return first_regions(model, scenes(item), seed_of(seed, item.digest))


def visit(
    scenes: SceneCache,
    model: HierarchicalModel,
    shared: SharedFactors,
    seed: int,
    epoch: int,
    item: NamedImage,
) -> ImageStatistics:
    return local_statistics(model, shared, scenes(item), seed_of(seed, item.digest, epoch))


def enlarged(scene: Scene, grid: np.ndarray, item: NamedImage) -> np.ndarray:
    """Ids at the input's size. The cache holds no pixels, so a large image is read again."""
    if scene.size == scene.graph.index.shape:
        return scene.enlarged(grid)
    with unchanged(item.source, item.digest):
        rgb = read_image(item.source)
    if rgb.shape[:2] != scene.size:
        raise ImageError(f"{item.name}: it changed while it was in use")
    return scene.enlarged(grid, rgb)


def labelled(found: Classified, typicality: np.ndarray) -> LabelledImage:
    """Given the (C,) typicality of the classes."""
    present = np.unique(found.classes)
    typical = dict(zip(found.ids[present].tolist(), typicality[present].tolist(), strict=True))
    return LabelledImage(found.ids[found.classes].astype(np.uint16), found.cover, typical)


def label(
    scenes: SceneCache,
    collection: Collection,
    prior: SharedFactors,
    record: dict[str, Any] | None,
    item: NamedImage,
) -> tuple[LabelledImage, ImageResult | None]:
    """An image's categories and, given the start of its `record`, its label file.

    The record carries the categories, so that a later run need not fit the image again.
    """
    data, result = scenes(item), None
    if item.assignments:
        categories = np.frombuffer(bytes.fromhex(item.assignments), np.uint8)
    else:
        categories = collection.fit_data(data).class_probs()[0].argmax(1).astype(np.uint8)
    found = collection.classified(data, categories)
    if record and not item.assignments:
        own: dict[str, Any] = {"digest": item.digest, "assignments": categories.tobytes().hex()}
        own |= choice_of(item.source)
        labels = enlarged(data[0], found.grid, item)
        result = ImageResult.of(
            item.name, {"labels": labels}, own | found.entry() | record, item.source
        )
    areas, image = data[0].graph.areas, structure_of(collection.model, data).images[0]
    shares = np.bincount(categories, areas / areas.sum(), len(prior.appearance))
    each = likeness(image, categories, collection.shared, prior) * np.minimum(shares, 0.2) ** 0.25
    return labelled(
        found, np.array([each[collection.ids == id_].max() for id_ in found.ids])
    ), result
