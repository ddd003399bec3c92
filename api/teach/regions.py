"""An image's regions and their looks, which is all that teaching needs of it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.api.discover.cache import NamedImage, cached
from dpyseg.api.files.archive import nested, scene_arrays, scene_from, tensors, under
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.hashes import unchanged
from dpyseg.api.files.markers import Legend
from dpyseg.api.marking import Marking
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.inference.classes import ImageRegions
from dpyseg.inference.options import Options
from dpyseg.inference.search.starts import best_start
from dpyseg.models import DPY
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Data, ImageError, Picture, Scene, Vocabulary
from dpyseg.preprocessing.images.reading import Pixels, read_pixels
from dpyseg.preprocessing.marks import Marks
from dpyseg.preprocessing.palette import palette_words
from dpyseg.preprocessing.pipeline import scene_of
from dpyseg.preprocessing.superpixels.merging import SMALL_SHARE, by_area, connected_segments

STEPS = 4  # from the best partition, which further ones hardly change
ALIKE = 0.5  # the Bhattacharyya coefficient above which two histograms are of one thing


@dataclass(frozen=True, eq=False)
class Regions:
    """The connected regions of one image."""

    scene: Scene  #: its only value is each superpixel's region
    looks: ImageRegions  #: its `classes` are the ids that are marked, less 1

    @classmethod
    def found(
        cls, pixels: Pixels, marks: Marks | None, vocabulary: Vocabulary, model: DPY, seed: int
    ) -> Self:
        """Fit the model of one image, from a single start."""
        scene = scene_of(vocabulary, Picture.read(pixels, vocabulary.working_size), marks=marks)
        data, graph = Data([scene]), scene.graph
        weights = {
            name: x for name, x in dict(model.feature_weights).items() if name in scene.counts
        }
        names = model.histograms or [*scene.counts] or None
        model = replace(model, histograms=names, feature_weights=weights)
        marking = Marking.of(marks, graph, exhaustive=False) if marks else None
        model = marking.declared(model) if marking else model
        with isolated(seed):
            image = structure_of(model, data).images[0]
            start = best_start(image, graph, np.random.default_rng(seed))
        fit = SegmentationFit.solve(model, data, Options(steps=STEPS, init=start, seed=seed))
        marked = marks.of_superpixels(graph) if marks else np.zeros(len(graph), int)
        regions = _pieces(scene, fit.assignments[0], marked)
        ids = np.zeros(regions.max() + 1, int)
        np.maximum.at(ids, regions, marked)
        light = replace(scene, counts={}, values={"region": torch.from_numpy(regions)})
        return cls(light, _pooled(scene, torch.from_numpy(regions), torch.from_numpy(ids - 1)))

    @property
    def of_superpixels(self) -> np.ndarray:
        return self.scene.values["region"][:, 0].long().numpy()

    def numbered(self, ids: np.ndarray) -> ImageRegions:
        """The looks, with each marked id as its place among the sorted `ids`."""
        own = self.looks.classes
        places = torch.searchsorted(torch.from_numpy(ids), own + 1)
        return self.looks._replace(classes=torch.where(own < 0, -1, places))


def _pieces(scene: Scene, regions: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """(N,): connected pieces, so that a class in two places is two examples of it.

    A small one with no mark joins a large neighbour whose first histogram, usually of colour, is
    like its own. It is a sliver, set apart only by features that reach across an edge nearby.
    """
    # There may be far more small things than a fit has regions.
    words = palette_words(scene.counts, len(scene))
    pieces = connected_segments(scene.graph, regions * (words.max() + 1) + words, 0)
    if not scene.counts:
        return pieces
    own = _pooled(scene, torch.from_numpy(pieces), torch.empty(0))
    roots, large = next(iter(own.counts.values())).numpy(), own.shares.numpy() >= SMALL_SHARE
    likeness = np.zeros((len(large), len(large)))
    edges = scene.graph.edges[np.equal(*words[scene.graph.edges.T])]
    for here, there in (ends := pieces[edges.T], ends[::-1]):
        likeness[here, there] = (roots[here] * roots[there]).sum(1) * large[there]
    joins = ~large & (likeness.max(1) > ALIKE) & (np.bincount(pieces, marked) == 0)
    owners = np.where(joins, likeness.argmax(1), np.arange(len(large)))
    return by_area(np.unique(owners, return_inverse=True)[1][pieces], scene.graph.areas)


def _pooled(scene: Scene, regions: Tensor, classes: Tensor) -> ImageRegions:
    members = F.one_hot(regions.long()).T.float()
    areas = members * torch.from_numpy(scene.graph.areas)
    return ImageRegions(
        {name: F.normalize(members @ x, 1).sqrt() for name, x in scene.counts.items()},
        {name: F.normalize(areas, 1) @ x for name, x in scene.values.items()},
        areas.sum(1) / areas.sum(),
        classes,
    )


@dataclass(frozen=True, eq=False)
class RegionCache:
    """Regions, cached by content, marks and settings. New marks leave other images as they are."""

    folder: Path
    vocabulary: Vocabulary
    model: DPY
    legend: Legend
    seed: int

    def __call__(self, item: NamedImage) -> Regions:
        def make() -> dict[str, Any]:
            with unchanged(item.source, item.digest):
                pixels = read_pixels(item.source)
            marks = None if item.markers is None else Marks.on(pixels, self.marked_ids(item))
            found = Regions.found(pixels, marks, self.vocabulary, self.model, self.seed)
            counts, values, shares, classes = found.looks
            arrays = nested("scene", scene_arrays(found.scene)) | nested("counts", counts)
            return arrays | nested("values", values) | {"shares": shares, "classes": classes}

        name = f"{item.digest}{item.markers_digest[:32]}.npz"
        arrays = cached(self.folder / item.digest[:2] / name, make)
        counts, values = (tensors(under(kind, arrays)) for kind in ("counts", "values"))
        shares, classes = (torch.from_numpy(arrays[name]) for name in ("shares", "classes"))
        return Regions(
            scene_from(under("scene", arrays)), ImageRegions(counts, values, shares, classes)
        )

    def with_marks(self, labels: np.ndarray, item: NamedImage) -> np.ndarray:
        """In place: each marked pixel of (H, W) labels gets its own id."""
        if item.markers is not None:
            ids = self.marked_ids(item)
            np.copyto(labels, ids, where=(ids > 0) & (labels >= 0))
        return labels

    def marked_ids(self, item: NamedImage) -> np.ndarray:
        """(H, W): the image's marks, as they were when the run began."""
        ids = self.legend.read(item.markers)
        if digest_of_ids(ids) != item.markers_digest:
            raise ImageError(f"{item.name}: its markers changed while they were in use")
        return ids


def digest_of_ids(ids: np.ndarray) -> str:
    marked = np.flatnonzero(ids)
    return fingerprint((ids.shape, marked, ids.ravel()[marked]))
