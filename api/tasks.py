"""The work that `discover` does on one image. Any process can do it, and do it again."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from dpyseg.collection import Collection, digest_of, seed_of
from dpyseg.files import label_record, write_labels
from dpyseg.inference.categories import Shared
from dpyseg.inference.grouping import Evidence
from dpyseg.inference.local import Statistics, first_regions, local_statistics
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.reading import structure_of
from dpyseg.preprocessing import Feature, ImageError, Picture, Scene, read_image
from dpyseg.preprocessing.reading import ImageSource
from dpyseg.preprocessing.vocabulary import Descriptors, describe, sample_descriptors
from dpyseg.workspace import Item, Scenes


@dataclass(frozen=True, eq=False)
class Labelled:
    """An image's categories, in a few hundred bytes."""

    categories: np.ndarray  #: (N,) of each superpixel
    shares: np.ndarray  #: (K,) of the image's area
    typicality: np.ndarray  #: (K,) high where a category is large here, and like its usual self


def identify(named: tuple[str, ImageSource]) -> Item | ImageError:
    try:
        return Item(*named, digest_of(named[1]))
    except ImageError as error:
        return error


def sample(
    features: Sequence[Feature], images: int, seed: int, item: Item
) -> Descriptors | ImageError:
    try:
        grids = describe(features, Picture.read(item.source))
    except ImageError as error:
        return error
    return sample_descriptors(
        features, grids, images, np.random.default_rng(seed_of(seed, item.digest))
    )


def prepare(scenes: Scenes, item: Item) -> ImageError | None:
    try:
        scenes(item)
    except ImageError as error:
        return error
    return None


def survey(scenes: Scenes, model: HierarchicalModel, seed: int, item: Item) -> Tensor:
    return first_regions(model, scenes(item), seed_of(seed, item.digest))


def visit(
    scenes: Scenes, model: HierarchicalModel, shared: Shared, seed: int, epoch: int, item: Item
) -> Statistics:
    return local_statistics(model, shared, scenes(item), seed_of(seed, item.digest, epoch))


def painted(scene: Scene, categories: np.ndarray, item: Item) -> np.ndarray:
    """At the input's size. The cache holds no pixels, so a large image is read again."""
    shrunk = scene.size != scene.graph.index.shape
    return scene.paint(categories, read_image(item.source) if shrunk else None)


def label(
    scenes: Scenes, collection: Collection, folder: Path | None, run: str, item: Item
) -> Labelled:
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
    counts = (
        np.eye(len(words))[categories].T
        @ Evidence.of(structure_of(collection.model, data).images[0]).counts
    )
    # The Bhattacharyya coefficient between a category's words here and in the whole collection.
    likeness = np.sqrt(
        counts / counts.sum(1, keepdims=True).clip(1e-12) * words / words.sum(1, keepdims=True)
    ).sum(1)
    return Labelled(
        categories,
        shares.astype(np.float32),
        (likeness * np.minimum(shares, 0.2) ** 0.25).astype(np.float32),
    )
