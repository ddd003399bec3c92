"""The fit of a segmentation model, and the categories that it carries to new images."""

import os
import re
import time
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from dpyseg.analysis.arviz_export import check_export, to_arviz
from dpyseg.analysis.diagnosis import diagnose
from dpyseg.analysis.findings import Diagnosis
from dpyseg.analysis.held_out import held_out_score
from dpyseg.analysis.modes import alternatives, other_modes
from dpyseg.analysis.tables import fit_table
from dpyseg.api.files.archive import write_archive
from dpyseg.api.files.damage import Arrays, require, require_taken, require_types
from dpyseg.api.files.declarations import to_json, vocabulary_parts
from dpyseg.api.files.names import Names, category_names
from dpyseg.api.files.saved_categories import blocks_of, shared_arrays, shared_from
from dpyseg.api.files.saved_fits import save_fit
from dpyseg.api.labeller import Classified, Labeller
from dpyseg.guides.segmentation import Guide
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.inference.intervals import intervals
from dpyseg.inference.minibatch.likeness import (
    CONTENT_TEMPERATURE,
    categories_in_use,
    tempered_log_odds,
)
from dpyseg.inference.minibatch.local_step import check_shareable, fit_locally
from dpyseg.inference.options import Options
from dpyseg.inference.record import Fit
from dpyseg.inference.routes import site_routes
from dpyseg.inference.solve import recorded, solve
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.isolation import isolated, seeded, single_threaded
from dpyseg.models.tracing.reading import structure_of
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing import Data, Vocabulary, preprocess
from dpyseg.preprocessing.checks import check_seed, make_plain
from dpyseg.preprocessing.exclusion import lazy_property, public
from dpyseg.preprocessing.images.reading import ImageSource, Pixels
from dpyseg.preprocessing.superpixels.merging import connected_segments

MOST_PIECES = 64  # of an image, whose categories are doubted one by one
_NAMING = {"names": list[tuple[int, str]], "smooth": bool}


class SegmentationFit(Fit):
    """A fit of `DPY`, `HPY`, `MultiImageDPY`, or a Pyro program of your own."""

    def _repr_html_(self) -> str:
        """With the fitted value or the interval of each setting that is not fixed."""
        settings = {}
        if isinstance(self.guide, Guide):
            learned = {name: x for name, x in self.params.items() if "." not in name}
            settings = {name: f"{x.item():.3g}" for name, x in learned.items() if x.numel() == 1}
            for name, (low, high) in self.intervals(0.9).items():
                settings[name] = f"{low:.3g} to {high:.3g} (90%)"
        return fit_table(self, settings)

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
    def routes(self) -> dict[str, str]:
        """How each latent site, added term and parameter was fitted, by its name.

        The routes are "conjugate", "natural gradient", "summed out", "gradient", "Newton",
        "prior", "fixed term", "Adam" and, after a fallback, "stock optimiser". The observed
        borders are a fixed term.
        """
        with isolated():
            structure = structure_of(self.model, self.data)
        routes = site_routes(structure, self.guide, self.options)
        return {re.sub(r"^dpyseg\d+:", "", name): route for name, route in routes.items()}

    @public
    def intervals(self, level: float = 0.9) -> dict[str, tuple[float, float]]:
        """The central posterior interval of each setting that has a hyperprior.

        For a discount or a concentration, prefer it to draws from the guide. They hold the regions
        at their fitted labels, which favours a small discount, and this does not.
        """
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, not {level!r}")
        if not isinstance(self.guide, Guide):
            raise ValueError("intervals need one of dpyseg's guides: use sample() with any other")
        with isolated(self.options.seed):
            return intervals(self.guide, self.data, self.responsibilities, level)

    @lazy_property
    def collection(self) -> Collection:
        """The categories of a fit of `HPY` or `MultiImageDPY`, to label new images with."""
        structure = check_shareable(self.model, self.data)
        if self.data.vocabulary is None:
            raise ValueError("these counts have no vocabulary with which to read a new image")
        assert isinstance(self.model, HierarchicalModel)
        shared = SharedFactors.of(structure, self.params)
        return Collection(self.model, self.data.vocabulary, shared, self.options.seed)

    @public
    def held_out_score(self, histogram: str, seed: int = 0) -> float:
        return held_out_score(self, histogram, seed)

    @public
    def diagnose(self, seed: int = 0) -> Diagnosis:
        check_seed(seed)
        return diagnose(self, self._modes, seed)

    @public
    def to_arviz(self, draws: int = 100, seed: int = 0) -> Any:
        check_export(draws, seed)
        return to_arviz([self, *alternatives(self, self._modes)], draws, seed)

    @lazy_property
    def _modes(self) -> list[Self]:
        return other_modes(self)

    def save(self, path: str | os.PathLike) -> None:
        save_fit(self, path)


@dataclass(frozen=True, eq=False)
class Collection(Labeller):
    """What images share: a model, its vocabulary, and the posterior of its categories."""

    model: HierarchicalModel
    vocabulary: Vocabulary
    shared: SharedFactors = field(repr=False)
    seed: int = 0
    #: Pairs of a category and its name. Those with the same name are one, with the lowest id.
    names: tuple[tuple[int, str], ...] = ()
    smooth: bool = field(default=True, repr=False)  #: whether borders with no contour are rounded

    def __post_init__(self) -> None:
        make_plain(self)

    @property
    def classes(self) -> dict[int, str]:
        return {int(self.ids[category]): name for category, name in self.names}

    @lazy_property
    def ids(self) -> np.ndarray:
        """(K,): the id that each category has in labels."""
        ids, lowest = np.arange(len(self.shared.appearance)), dict[str, int]()
        for category, name in sorted(self.names):
            ids[category] = lowest.setdefault(name, category)
        return ids

    def named(self, names: Names) -> Self:
        """The same categories with names, such as ``{0: "sky", 3: "sky", 1: "tree"}``, or a file's.

        Categories that get the same name are merged. Earlier names stay unless they are replaced.
        """
        given = category_names(
            names, int(categories_in_use(self.model, self.shared).max(initial=0)) + 1
        )
        own = {k: given[id_] for k, id_ in enumerate(self.ids.tolist()) if id_ in given}
        return replace(self, names=tuple(sorted((dict(self.names) | own | given).items())))

    def classify(self, pixels: Pixels) -> Classified:
        with single_threaded():
            data = preprocess(pixels, vocabulary=self.vocabulary)
            return self.classified(data, self.fit_data(data).class_probs()[0].argmax(1))

    def classified(self, data: Data, categories: np.ndarray) -> Classified:
        """Given the (N,) categories that a fit has found."""
        graph, image = data[0].graph, structure_of(self.model, data).images[0]
        pieces = connected_segments(graph, categories, 0, MOST_PIECES)
        log_odds = tempered_log_odds(image, pieces, self.shared)
        if "content" in self.model.observed(data):
            log_odds = log_odds / CONTENT_TEMPERATURE
        used = np.union1d(categories, categories_in_use(self.model, self.shared))
        ids = np.unique(self.ids[used])
        merged = [log_odds[:, used[self.ids[used] == id_]].logsumexp(1) for id_ in ids]
        classes, areas = (
            np.searchsorted(ids, self.ids[categories]),
            np.bincount(pieces, graph.areas),
        )
        return Classified(data[0], ids, classes, areas, np.stack(merged, 1), self.smooth)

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
        header, arrays = vocabulary_parts(self.vocabulary)
        header |= {"kind": "collection", "model": to_json(self.model), "seed": int(self.seed)}
        header |= {"names": self.names, "smooth": self.smooth}
        arrays |= shared_arrays(self.shared)
        write_archive(path, header | {"sizes": self.shared.blocks.sizes}, arrays)

    @classmethod
    def from_archive(
        cls, header: dict[str, Any], arrays: Arrays, model: Any, vocabulary: Vocabulary
    ) -> Self:
        """The reverse of `save`, given the parts that may be a user's own."""
        check_seed(header["seed"])
        blocks = blocks_of(model, vocabulary)
        require(list(blocks.sizes) == header["sizes"], "its histograms are not those of its model")
        shared = shared_from(arrays, blocks, model.category_truncation)
        require_taken(arrays)
        require_types({name: header[name] for name in _NAMING}, _NAMING)
        collection = cls(model, vocabulary, shared, header["seed"], smooth=header["smooth"])
        return collection.named(dict(header["names"])) if header["names"] else collection
