"""What `teach` returns."""

from dataclasses import dataclass, replace

import numpy as np

from dpyseg.analysis.report import Report
from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.discover.result import Discovery
from dpyseg.api.teach.classes import Classes
from dpyseg.api.teach.regions import RegionCache
from dpyseg.preprocessing import Scene


@dataclass(frozen=True, eq=False, repr=False)
class Teaching(Discovery[Classes]):
    """The taught classes, and where they occur in a collection's images."""

    scenes: RegionCache
    #: The names of a few unmarked images, the one that is most worth marking first.
    worth_marking: list[str]

    def labels(self, image: int | str) -> np.ndarray:
        """(H, W): the marker's id for each pixel of an image, given by number or by name."""
        labels = super().labels(image)
        item = self.items[self.names.index(image) if isinstance(image, str) else image]
        return self.scenes.with_marks(labels, item)

    def _scene(self, item: NamedImage) -> Scene:
        return self.scenes(item).scene

    def _report(self) -> Report:
        return replace(
            super()._report(),
            kind="classes",
            colours=self.scenes.legend.colours(),
            marked=sum(item.markers is not None for item in self.items),
            worth_marking=self._shown(map(self.names.index, self.worth_marking)),
        )

    def __repr__(self) -> str:
        return f"Teaching({len(self.collection.ids)} classes in {len(self.items)} images)"
