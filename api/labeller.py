"""What discovered categories and taught classes have in common: they label new images."""

from __future__ import annotations  # Sphinx would evaluate `pd`, which only type checkers import

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from dpyseg.analysis.cover import Cover, cover_table
from dpyseg.preprocessing import Scene
from dpyseg.preprocessing.exclusion import lazy_property
from dpyseg.preprocessing.images.reading import ImageSource, Pixels, read_pixels
from dpyseg.preprocessing.superpixels.smoothing import smoothed

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Classified:
    """One image's classes. They are numbered from 0 here, and `ids` has what users see."""

    scene: Scene
    ids: np.ndarray  #: (C,)
    classes: np.ndarray  #: (N,) of each superpixel
    areas: np.ndarray  #: (M,) of the regions
    log_odds: np.ndarray  #: (M, C) of each region's class, tempered so that errors are as likely
    smooth: bool = True
    specks: np.ndarray | None = None  #: as in `Cover.of`

    @lazy_property
    def grid(self) -> np.ndarray:
        """(h, w) ids at the working size."""
        graph, ids = self.scene.graph, self.ids[self.classes]
        return smoothed(graph, ids) if self.smooth else graph.spread(ids)

    @lazy_property
    def cover(self) -> dict[int, list[float]]:
        """By id, the share and its interval."""
        numbers = np.where(self.grid < 0, -1, np.searchsorted(self.ids, self.grid))
        return Cover.of(numbers, self.areas, self.log_odds, self.specks).by_id(self.ids)

    def entry(self) -> dict[str, Any]:
        """For the summary: the classes in the image, their shares, and each class's interval."""
        present = np.flatnonzero(np.bincount(self.grid[self.grid >= 0])).tolist()
        shares = {str(id_): self.cover[id_][0] for id_ in present}
        intervals = {str(id_): row[1:] for id_, row in self.cover.items()}
        return {"categories": present, "shares": shares, "intervals": intervals}


class Labeller(ABC):
    """Gives the same ids to the same kinds of region in any image."""

    @property
    @abstractmethod
    def classes(self) -> dict[int, str]:
        """The name of each id that has one."""

    def label(self, image: ImageSource, mask: np.ndarray | None = None) -> np.ndarray:
        """(H, W): the id of each pixel of an image, or `NO_SEGMENT` where it is masked."""
        found = self.classify(pixels := read_pixels(image, mask))
        return found.scene.enlarged(found.grid, pixels.rgb)

    def cover(self, image: ImageSource, mask: np.ndarray | None = None) -> pd.DataFrame:
        """A row for each class: its `share` of an image, and a 90% interval, `low` to `high`."""
        found = self.classify(read_pixels(image, mask))
        return cover_table({"": found.cover}, self.classes).drop(columns="image")

    @abstractmethod
    def classify(self, pixels: Pixels) -> Classified:
        """All that `label` and `cover` work from."""

    @abstractmethod
    def save(self, path: str | os.PathLike) -> None:
        """Write one file, which `dpyseg.load` and ``dpyseg label`` read."""
