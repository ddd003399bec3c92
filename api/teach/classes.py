"""Taught classes, which label new images."""

import os
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch.nn import functional as F

from dpyseg.api.files.archive import write_archive
from dpyseg.api.files.damage import (
    FLOATS,
    INTEGERS,
    POSITIVE,
    Arrays,
    require,
    require_taken,
    require_types,
    take,
)
from dpyseg.api.files.declarations import to_json, vocabulary_parts
from dpyseg.api.files.names import MAX_ID
from dpyseg.api.labeller import Classified, Labeller
from dpyseg.api.teach.regions import Regions
from dpyseg.inference.classes import ClassFactors, LookSpace
from dpyseg.models import TaughtClasses
from dpyseg.models.isolation import single_threaded
from dpyseg.preprocessing import Vocabulary
from dpyseg.preprocessing.checks import check_seed
from dpyseg.preprocessing.images.reading import Pixels

SURE = 30.0  # the log odds against any other class, in a region that is marked


@dataclass(frozen=True, eq=False)
class Classes(Labeller):
    """What `teach` has learned: a model, its vocabulary, and the posterior of its classes."""

    model: TaughtClasses
    vocabulary: Vocabulary
    ids: np.ndarray  #: (C,) the markers' ids, sorted
    names: tuple[str, ...]  #: of each of those
    space: LookSpace = field(repr=False)
    factors: ClassFactors = field(repr=False)
    #: (V,): the class that alone has each word of the first histogram, or -1.
    telling: torch.Tensor = field(repr=False)
    seed: int = 0

    @property
    def classes(self) -> dict[int, str]:
        return dict(zip(self.ids.tolist(), self.names, strict=True))

    def classify(self, pixels: Pixels) -> Classified:
        with single_threaded():
            found = Regions.found(pixels, None, self.vocabulary, self.model.regions, self.seed)
            return self.classified(found)[0]

    def classified(self, found: Regions) -> tuple[Classified, np.ndarray]:
        """The classes of some regions, and (C,) how large and typical each is at its best here."""
        regions = found.numbered(self.ids)
        looks, marked = self.space.looks(self.model, regions), regions.classes >= 0
        log_odds = self.factors.log_joint(looks, self.model.spread).log_softmax(1)
        log_odds = log_odds / self.model.temperature
        log_odds[marked] = -SURE
        log_odds[marked, regions.classes[marked]] = 0
        best = log_odds.argmax(1)
        likeness = torch.exp(-(looks - self.factors.means[best]).square().sum(1)).clamp(min=1e-6)
        scores = likeness * regions.shares.clamp(max=0.2).sqrt()
        typicality = torch.zeros(len(self.ids)).scatter_reduce(0, best, scores, "amax")
        owners = found.of_superpixels
        areas = np.bincount(owners, found.scene.graph.areas)
        specks = torch.zeros(len(self.ids), len(self.ids))
        if len(self.telling):
            words = regions.shares[:, None] * next(iter(regions.counts.values())).square()
            owners_of_words = F.one_hot(self.telling + 1, len(self.ids) + 1)[:, 1:].float()
            specks.index_add_(0, best, words @ owners_of_words).fill_diagonal_(0)
        classes = best.numpy()[owners]
        classified = Classified(
            found.scene, self.ids, classes, areas, log_odds.numpy(), specks=specks.numpy()
        )
        return classified, typicality.numpy()

    def save(self, path: str | os.PathLike) -> None:
        header, arrays = vocabulary_parts(self.vocabulary)
        header |= {"kind": "classes", "model": to_json(self.model), "seed": int(self.seed)}
        arrays |= {
            "ids": self.ids,
            "telling": self.telling,
            **vars(self.space),
            **vars(self.factors),
        }
        write_archive(path, header | {"names": self.names}, arrays)

    @classmethod
    def from_archive(
        cls, header: dict[str, Any], arrays: Arrays, model: Any, vocabulary: Vocabulary
    ) -> Self:
        """The reverse of `save`, given the parts that may be a user's own."""
        check_seed(header["seed"])
        require(isinstance(model, TaughtClasses), "its model is not one of taught classes")
        require_types({"names": header["names"]}, {"names": list[str]})
        ids = take(arrays, "ids", INTEGERS, [len(header["names"])], 1, MAX_ID).astype(int)
        require(len(ids) > 0 and (np.diff(ids) > 0).all(), "its ids are not in order")
        columns = sum(sum(vocabulary.columns(kind).values()) for kind in ("counts", "values"))
        centre = take(arrays, "centre", FLOATS, [columns * (2 if model.context else 1)])
        axes = take(arrays, "axes", FLOATS, [len(centre), None])
        concentration = take(arrays, "concentration", FLOATS, [len(ids)], POSITIVE)
        means = take(arrays, "means", FLOATS, [len(ids), axes.shape[1]])
        words = next(iter(vocabulary.columns("counts").values()), 0)
        telling = torch.from_numpy(take(arrays, "telling", ["int64"], [words], -1, len(ids) - 1))
        require_taken(arrays)
        parts = [torch.from_numpy(x).float() for x in (centre, axes, concentration, means)]
        space, factors = LookSpace(*parts[:2]), ClassFactors(*parts[2:])
        return cls(
            model, vocabulary, ids, tuple(header["names"]), space, factors, telling, header["seed"]
        )
