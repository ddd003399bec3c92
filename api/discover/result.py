"""What `discover` returns."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dpyseg.analysis.cover import cover_table
from dpyseg.analysis.report import Report, ReportClass, ReportImage, report
from dpyseg.api.discover import tasks
from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.files.folder import REPORT
from dpyseg.api.files.hashes import unchanged
from dpyseg.api.files.seals import sealed
from dpyseg.api.files.sources import choice_of
from dpyseg.api.files.writing import atomically
from dpyseg.api.labeller import Labeller
from dpyseg.api.segmentation_fit import Collection
from dpyseg.preprocessing import ImageError, Picture, Scene
from dpyseg.preprocessing.images.enlarging import stretch
from dpyseg.preprocessing.images.reading import name_of
from dpyseg.preprocessing.superpixels.smoothing import smoothed

if TYPE_CHECKING:
    import pandas as pd

TYPICAL_REGIONS, OVERLAYS = 6, 60  # in the report


@dataclass(frozen=True, eq=False, repr=False)
class Discovery[L: Labeller = Collection]:
    """The categories of a collection, and where they occur in its images."""

    collection: L  #: labels new images with the same ids
    items: list[NamedImage]  #: the images that could be read
    labelled: list[tasks.LabelledImage]
    errors: dict[str, str]  #: by name, why each other image could not
    history: tuple[float, ...]  #: each minibatch's estimate of the whole collection's ELBO
    scenes: Callable[[NamedImage], Any]  #: the cache of the preprocessed images

    @property
    def names(self) -> list[str]:
        return [item.name for item in self.items]

    @cached_property
    def shares(self) -> dict[int, float]:
        """For each category that occurs, its mean share of an image, from the largest down."""
        sums: dict[int, float] = defaultdict(float)
        for image in self.labelled:
            for id_, (share, *_) in image.cover.items():
                sums[id_] += share
        whole = sum(sums.values())  # the number of images, but for rounding
        return {
            k: sums[k] / whole for k in sorted(sums, key=lambda k: (-sums[k], k)) if sums[k] > 0
        }

    @cached_property
    def cover(self) -> pd.DataFrame:
        """A row for each image and class: its `share`, and a 90% interval, `low` to `high`."""
        images = {item.name: own.cover for item, own in zip(self.items, self.labelled, strict=True)}
        return cover_table(images, self.collection.classes)

    def labels(self, image: int | str) -> np.ndarray:
        """(H, W): the category of each pixel of an image, given by number or by name."""
        if isinstance(image, str) and image not in self.names:
            raise KeyError(f"no image is called {image!r}; the first is {self.names[0]!r}")
        number = self.names.index(image) if isinstance(image, str) else image
        return tasks.enlarged(*self._grid(number), self.items[number])

    def save(self, path: str | os.PathLike) -> None:
        """Save the collection, for `dpyseg.load`."""
        self.collection.save(path)

    def summary(self) -> dict[str, Any]:
        """Plain values: each category's share, each image's input and shares, and the history."""
        images: dict[str, Any] = {name: {"error": message} for name, message in self.errors.items()}
        for item, image in zip(self.items, self.labelled, strict=True):
            shares = {k: row[0] for k, row in image.cover.items() if row[0]}
            images[item.name] = {"input": name_of(item.source), "shares": shares}
            images[item.name] |= choice_of(item.source)
        found = {"shares": self.shares, "history": self.history, "images": images}
        return {"holds": "categories", **found}

    def write_report(self, path: str | os.PathLike) -> None:
        """One HTML page: the cover, each category's typical regions, and some of the images."""
        with atomically(Path(path)) as file:
            file.write(sealed(self.report(), REPORT))

    def report(self) -> bytes:
        """The page that `write_report` writes."""
        return report(self._report()).encode(errors="replace")

    def _report(self) -> Report:
        classes, names = [], self.collection.classes
        for id_ in dict.fromkeys([*self.shares, *names]):
            typicality = np.array([image.typicality.get(id_, 0.0) for image in self.labelled])
            occurs = sum(image.cover.get(id_, [0])[0] > 0 for image in self.labelled)
            best = np.argsort(-typicality, kind="stable")[: min(TYPICAL_REGIONS, occurs)]
            name, share = names.get(id_) or f"category {id_}", self.shares.get(id_, 0.0)
            classes.append(ReportClass(id_, name, share, occurs, self._shown(best)))
        gallery = np.unique(np.linspace(0, len(self.items) - 1, OVERLAYS).round().astype(int))
        return Report(
            "categories", classes, self._shown(gallery), len(self.items), self.errors.values()
        )

    def _grid(self, number: int) -> tuple[Scene, np.ndarray]:
        """An image's scene, and its ids at the working size."""
        scene = self._scene(self.items[number])
        return scene, smoothed(scene.graph, self.labelled[number].categories)

    def _scene(self, item: NamedImage) -> Scene:
        return self.scenes(item)[0]

    def _shown(self, numbers: Iterable[int]) -> Iterator[ReportImage]:
        """These images, without any that have since been deleted or changed."""
        for number, item in ((number, self.items[number]) for number in numbers):
            with suppress(ImageError, MemoryError):
                with unchanged(item.source, item.digest):
                    rgb = Picture.read(item.source).rgb
                grid = stretch(self._grid(number)[1], rgb.shape)
                yield ReportImage(item.name, rgb, grid, self.labelled[number].cover)

    def __repr__(self) -> str:
        return f"Discovery({len(self.shares)} categories in {len(self.items)} images)"
