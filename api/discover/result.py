"""What `discover` returns."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dpyseg.analysis.report import Category, ReportImage, report
from dpyseg.api.discover import tasks
from dpyseg.api.discover.cache import NamedImage, SceneCache
from dpyseg.api.files.folder import REPORT
from dpyseg.api.files.hashes import unchanged
from dpyseg.api.files.seals import sealed
from dpyseg.api.files.writing import atomically
from dpyseg.api.segmentation_fit import Collection
from dpyseg.preprocessing import ImageError, Picture
from dpyseg.preprocessing.images.reading import name_of

TYPICAL_REGIONS, OVERLAYS = 6, 60  # in the report


@dataclass(frozen=True, eq=False, repr=False)
class Discovery:
    """The categories of a collection, and where they occur in its images."""

    collection: Collection  #: labels new images with the same ids
    items: list[NamedImage]  #: the images that could be read
    labelled: list[tasks.LabelledImage]
    errors: dict[str, str]  #: by name, why each other image could not
    history: tuple[float, ...]  #: each minibatch's estimate of the whole collection's ELBO
    scenes: SceneCache

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    @cached_property
    def shares(self) -> dict[int, float]:
        """For each category that occurs, its mean share of an image, from the largest down."""
        means = sum(image.shares.astype(float) for image in self.labelled) / len(self.labelled)
        return {int(k): float(means[k]) for k in np.argsort(-means, kind="stable") if means[k] > 0}  # type: ignore[index]

    def labels(self, image: int | str) -> np.ndarray:
        """(H, W): the category of each pixel of an image, given by number or by name."""
        if isinstance(image, str) and image not in self.names:
            raise KeyError(f"no image is called {image!r}; the first is {self.names[0]!r}")
        number = self.names.index(image) if isinstance(image, str) else image
        item = self.items[number]
        return tasks.painted(self.scenes(item)[0], self.labelled[number].categories, item)

    def save(self, path: str | os.PathLike) -> None:
        """Save the collection, for `dpyseg.load`."""
        self.collection.save(path)

    def summary(self) -> dict[str, Any]:
        """Plain values: each category's share, each image's input and shares, and the history."""
        images: dict[str, Any] = {name: {"error": message} for name, message in self.errors.items()}
        for item, image in zip(self.items, self.labelled, strict=True):
            shares = {k: round(float(image.shares[k]), 4) for k in self.shares if image.shares[k]}
            images[item.name] = {"input": name_of(item.source), "shares": shares}
        found = {"shares": self.shares, "history": self.history, "images": images}
        return {"holds": "categories", **found}

    def write_report(self, path: str | os.PathLike) -> None:
        """One HTML page: each category with its typical regions, and overlays of some images."""
        with atomically(Path(path)) as file:
            file.write(sealed(self.report(), REPORT))

    def report(self) -> bytes:
        """The page that `write_report` writes."""
        typicality = np.stack([image.typicality for image in self.labelled], 1)
        categories = []
        for k, share in self.shares.items():
            occurs = int((typicality[k] > 0).sum())
            best = np.argsort(-typicality[k], kind="stable")[: min(TYPICAL_REGIONS, occurs)]
            categories.append(Category(k, share, occurs, self._shown(best)))
        gallery = np.unique(np.linspace(0, len(self.items) - 1, OVERLAYS).round().astype(int))
        page = report(categories, self._shown(gallery), len(self.items), self.errors.values())
        return page.encode(errors="replace")

    def _shown(self, numbers: np.ndarray) -> Iterator[ReportImage]:
        """These images, without any that have since been deleted or changed."""
        for number, item in ((number, self.items[number]) for number in numbers):
            with suppress(ImageError, MemoryError):
                with unchanged(item.source, item.digest):
                    rgb = Picture.read(item.source).rgb
                categories = self.scenes(item)[0].graph.spread(self.labelled[number].categories)
                yield ReportImage(item.name, rgb, categories)

    def __repr__(self) -> str:
        return f"Discovery({len(self.shares)} categories in {len(self.items)} images)"
