"""The work that `discover` does on one image. Any process can do it, and do it again."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from dpyseg.api.discover.cache import NamedImage, SceneCache
from dpyseg.api.files.hashes import digest_of
from dpyseg.api.files.writing import label_record, write_labels
from dpyseg.api.segmentation_fit import Collection
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.minibatch.local_step import ImageStatistics, first_regions, local_statistics
from dpyseg.inference.search.grouping import Evidence
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Feature, Picture, Scene, read_image
from dpyseg.preprocessing.images.reading import ImageSource
from dpyseg.preprocessing.vocabulary import Descriptors, describe, sample_descriptors


@dataclass(frozen=True, eq=False)
class LabelledImage:
    """An image's categories, in a few hundred bytes."""

    categories: np.ndarray  #: (N,) of each superpixel
    shares: np.ndarray  #: (K,) of the image's area
    typicality: np.ndarray  #: (K,) high where a category is large here, and like its usual self


def seed_of(seed: int, digest: str, epoch: int | None = None) -> int:
    """The seed of one visit to one image, whichever process makes it."""
    return int(hashlib.sha256(f"{seed} {digest} {epoch}".encode()).hexdigest()[:15], 16)


def identify(named: tuple[str, ImageSource]) -> NamedImage:
    return NamedImage(*named, digest_of(named[1]))


def sample(features: Sequence[Feature], images: int, seed: int, item: NamedImage) -> Descriptors:
    rng = np.random.default_rng(seed_of(seed, item.digest))
    return sample_descriptors(features, describe(features, Picture.read(item.source)), images, rng)


def prepare(scenes: SceneCache, item: NamedImage) -> NamedImage:
    scenes(item)
    return item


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


def painted(scene: Scene, categories: np.ndarray, item: NamedImage) -> np.ndarray:
    """At the input's size. The cache holds no pixels, so a large image is read again."""
    shrunk = scene.size != scene.graph.index.shape
    return scene.paint(categories, read_image(item.source) if shrunk else None)


def label(
    scenes: SceneCache, collection: Collection, folder: Path | None, run: str, item: NamedImage
) -> LabelledImage:
    """A label file carries its categories, and a hash of its image and its `run`, to resume by."""
    data, key = scenes(item), f"{run} {item.digest}"
    record = (folder and label_record(folder / f"{item.name}.png")) or {}
    if record.get("key") == key:
        categories = np.frombuffer(bytes.fromhex(record["categories"]), np.uint8)
    else:
        categories = collection.fit_data(data).class_probs()[0].argmax(1).astype(np.uint8)
        if folder:
            text = json.dumps({"key": key, "categories": categories.tobytes().hex()})
            write_labels(folder / f"{item.name}.png", painted(data[0], categories, item), text)
    words, areas = collection.shared.words.numpy(), data[0].graph.areas
    shares = np.bincount(categories, areas / areas.sum(), len(words))
    evidence = Evidence.of(structure_of(collection.model, data).images[0])
    counts = np.eye(len(words))[categories].T @ evidence.counts
    # The Bhattacharyya coefficient between a category's words here and in the whole collection.
    here = counts / counts.sum(1, keepdims=True).clip(1e-12)
    likeness = np.sqrt(here * words / words.sum(1, keepdims=True)).sum(1)
    typicality = likeness * np.minimum(shares, 0.2) ** 0.25
    return LabelledImage(categories, shares.astype(np.float32), typicality.astype(np.float32))
