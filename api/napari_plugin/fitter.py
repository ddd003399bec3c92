"""The plugin's calls to dpyseg. They run off the GUI thread, and touch no layer or widget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from dpyseg.api.segmentation import Segmentation
    from dpyseg.api.selection import Selection

Point = tuple[float, float]


@dataclass(frozen=True)
class Settings:
    """The options of `segment`. The default of `detail` is repeated, as reading it needs torch."""

    detail: float = 0.7
    pretrained: bool = False
    exhaustive: bool = False


@dataclass(frozen=True)
class Prompt:
    """What has been said about one object, in rows and columns whose pixels' centres are whole."""

    inside: tuple[Point, ...] = ()
    outside: tuple[Point, ...] = ()
    box: tuple[Point, Point] | None = None  #: its top left and bottom right corners


class Segments(NamedTuple):
    result: Segmentation
    labels: np.ndarray  #: (H, W), with 0 where there is no segment


class Object(NamedTuple):
    result: Selection
    mask: np.ndarray  #: (H, W) of 0 and 1
    next_click: tuple[int, int]


class Fitter:
    """Fits one image, and keeps what makes each click after the first quick."""

    def __init__(self, pixels: Any) -> None:
        self._pixels = pixels  # perhaps lazy, and then read here and not by the window
        self._prepared: dict[bool, Segmentation] = {}  # by `pretrained`

    def segment(self, marks: np.ndarray | None, settings: Settings) -> Segments:
        # Importing torch takes seconds, which neither napari's start nor its window should pay.
        from dpyseg.api.segmenting import segment

        marked = marks is not None and bool(marks.any())
        result = segment(
            np.asarray(self._pixels),
            markers=marks if marked else None,
            exhaustive=settings.exhaustive and marked,
            detail=settings.detail,
            pretrained=settings.pretrained,
        )
        earlier = self._prepared.setdefault(settings.pretrained, result)
        if not np.array_equal(np.asarray(earlier.rgb), np.asarray(result.rgb)):
            self._prepared = {settings.pretrained: result}  # the pixels were changed in place
        # napari shows 0 as nothing. Markers' ids start at 1 already, and must stay as they are.
        labels = result.labels.astype(np.int32)
        return Segments(result, labels.clip(min=0) if marked else labels + 1)

    def select(self, prompt: Prompt, settings: Settings) -> Object:
        if settings.pretrained not in self._prepared:
            self.segment(None, settings)
        # `select` counts a box from the corner of the first pixel, and napari from its centre.
        box = None if prompt.box is None else (np.ravel(prompt.box) + 0.5).tolist()
        inside, outside = np.rint(prompt.inside), np.rint(prompt.outside)  # for plainer messages
        result = self._prepared[settings.pretrained].select(inside, outside, box)
        return Object(result, result.mask.astype(np.uint8), result.next_click)


def uncertainty_of(found: Segments | Object) -> np.ndarray:
    """(H, W): the chance of being wrong, which for an object's mask is at most a half."""
    if isinstance(found, Segments):
        return found.result.uncertainty
    return np.minimum(found.result.probability, 1 - found.result.probability)
