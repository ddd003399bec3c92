"""The fit of a segmentation model, and the categories that it carries to new images."""

import os
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch

from dpyseg.analysis.arviz_export import to_arviz
from dpyseg.analysis.diagnosis import Diagnosis, diagnose
from dpyseg.analysis.held_out import held_out_score
from dpyseg.analysis.tables import fit_table
from dpyseg.api.files.archive import write_archive
from dpyseg.api.files.damage import (
    FLOATS,
    POSITIVE,
    Arrays,
    require,
    require_taken,
    take,
)
from dpyseg.api.files.declarations import to_json, vocabulary_parts
from dpyseg.api.files.saved_fits import save_fit
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.minibatch.local_step import check_shareable, fit_locally
from dpyseg.inference.options import Options
from dpyseg.inference.record import Fit
from dpyseg.inference.solve import recorded, solve
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.isolation import seeded, single_threaded
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing import Data, Vocabulary, preprocess
from dpyseg.preprocessing.checks import check_seed, make_plain
from dpyseg.preprocessing.exclusion import lazy_property, public
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels


class SegmentationFit(Fit):
    """A fit of `DPY`, `HPY`, `MultiImageDPY`, or a Pyro program of your own."""

    _repr_html_ = fit_table

    @classmethod
    def _optimise(cls, model: Program, data: Data, options: Options) -> Self:
        return solve(cls, model, data, options)

    @lazy_property
    def assignments(self) -> list[np.ndarray]:
        """For each image, (N,): the likeliest region of each superpixel."""
        if not self.responsibilities:
            raise ValueError("this model has no discrete site called 'labels'")
        return [probs.argmax(1) for probs in self.responsibilities]

    @lazy_property
    def labels(self) -> list[np.ndarray]:
        """For each image, (H, W): the likeliest region of each pixel. A region may be in pieces."""
        return [self.data[n].paint(own) for n, own in enumerate(self.assignments)]

    @lazy_property
    def categories(self) -> list[np.ndarray]:
        """For each image, (H, W): the likeliest category of each pixel, in shared ids."""
        if not self.category_probs:
            raise ValueError("this model has no categories: fit HPY or MultiImageDPY")
        return [self.data[n].paint(probs.argmax(1)) for n, probs in enumerate(self.class_probs())]

    @lazy_property
    def collection(self) -> "Collection":
        """The categories of a fit of `HPY` or `MultiImageDPY`, to label new images with."""
        structure = check_shareable(self.model, self.data)
        if self.data.vocabulary is None:
            raise ValueError("these counts have no vocabulary with which to read a new image")
        assert isinstance(self.model, HierarchicalModel)
        shared = SharedFactors.of(structure, lambda site: self.params[f"{site.name}.concentration"])
        return Collection(self.model, self.data.vocabulary, shared, self.options.seed)

    @public
    def held_out_score(self, histogram: str, seed: int = 0) -> float:
        return held_out_score(self, histogram, seed)

    @public
    def diagnose(self, seed: int = 0) -> Diagnosis:
        return diagnose(self.restarts, seed)

    @public
    def to_arviz(self, draws: int = 100, seed: int = 0) -> Any:
        return to_arviz(self.restarts, draws, seed)

    def save(self, path: str | os.PathLike) -> None:
        save_fit(self, path)


@dataclass(frozen=True, eq=False)
class Collection:
    """What images share: a model, its vocabulary, and the posterior of its categories."""

    model: HierarchicalModel
    vocabulary: Vocabulary
    shared: SharedFactors = field(repr=False)
    seed: int = 0

    def __post_init__(self) -> None:
        make_plain(self)

    def label(self, image: ImageSource, mask: np.ndarray | None = None) -> np.ndarray:
        """(H, W): the category of each pixel of an image, in this collection's ids."""
        pixels = read_pixels(image, mask)
        fit = self.fit(pixels)
        return fit.data[0].paint(fit.class_probs()[0].argmax(1), pixels.rgb)

    def fit(self, image: ImageSource) -> SegmentationFit:
        """Fit one image's regions with the categories held as they are."""
        with single_threaded():
            return self.fit_data(preprocess(image, vocabulary=self.vocabulary))

    @public
    def fit_data(self, data: Data) -> SegmentationFit:
        """As `fit`, for one image that is already preprocessed."""
        started, run = time.perf_counter(), fit_locally(self.model, self.shared, data, self.seed)
        with seeded(self.seed):
            fit = recorded(SegmentationFit, run, [run], Options(seed=self.seed))
        return replace(fit, seconds=time.perf_counter() - started)

    def save(self, path: str | os.PathLike) -> None:
        """Write one file, which `dpyseg.load` reads."""
        header, arrays = vocabulary_parts(self.vocabulary)
        header |= {"kind": "collection", "model": to_json(self.model), "seed": int(self.seed)}
        arrays |= {"words": self.shared.words, "sticks": self.shared.sticks}
        write_archive(path, header | {"sizes": self.shared.sizes}, arrays)

    @classmethod
    def from_archive(
        cls, header: dict[str, Any], arrays: Arrays, model: Any, vocabulary: Vocabulary
    ) -> Self:
        """The reverse of `save`, given the parts that may be a user's own."""
        check_seed(header["seed"])
        count, names = model.category_truncation, model.histograms or vocabulary.centres
        sizes = tuple(len(vocabulary.centres[name]) for name in names)
        require(list(sizes) == header["sizes"], "its histograms are not those of its model")
        words = take(arrays, "words", FLOATS, [None, sum(sizes)], POSITIVE)
        require(len(words) == count, f"it has {len(words)} categories, unlike this model")
        sticks = take(arrays, "sticks", FLOATS, [count - 1, 2], POSITIVE)
        require_taken(arrays)
        shared = SharedFactors(torch.tensor(words).double(), torch.tensor(sticks).double(), sizes)
        return cls(model, vocabulary, shared, header["seed"])
