"""An image at the size at which it is worked on, and the maps derived from it."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from PIL import Image
from torch import Tensor

from dpyseg.preprocessing.network import GUIDE_PATCHES, Maps, predict
from dpyseg.preprocessing.reading import ImageSource, name_of, read_image
from dpyseg.preprocessing.transformer import DEFAULT_MODEL, patch_features

WORKING_PIXELS = 481 * 321  # the scale at which the contour network was trained


@dataclass(frozen=True, eq=False)
class Picture:
    """What features and superpixel methods see of an image."""

    rgb: np.ndarray  #: (h, w, 3) uint8, at the working size
    size: tuple[int, int]  #: height and width of the input
    name: str = "image"
    _patches: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, source: ImageSource) -> "Picture":
        """Read an image, and shrink it to about `WORKING_PIXELS` if it is larger."""
        rgb = read_image(source)
        height, width = rgb.shape[:2]
        zoom = min(1.0, (WORKING_PIXELS / (height * width)) ** 0.5)
        working = (max(1, round(width * zoom)), max(1, round(height * zoom)))
        shrunk = Image.fromarray(rgb).resize(working, Image.Resampling.LANCZOS, reducing_gap=3)
        return cls(np.array(shrunk), (height, width), name_of(source))

    def maps(self, pretrained: bool = False) -> Maps:
        """What the contour network sees, alone or with the help of DINOv2-small."""
        return self._guided_maps if pretrained else self._own_maps

    @property
    def contours(self) -> np.ndarray:
        return self.maps().contours

    @property
    def embedding(self) -> np.ndarray:
        return self.maps().embedding

    def patch_features(self, model: str, patches: int) -> Tensor:
        """(D, rows, columns) from a pretrained transformer, worked out once."""
        if (model, patches) not in self._patches:
            self._patches[model, patches] = patch_features(self.rgb, model, patches)
        return self._patches[model, patches]

    @cached_property
    def _own_maps(self) -> Maps:
        return predict(self.rgb)

    @cached_property
    def _guided_maps(self) -> Maps:
        return predict(self.rgb, self.patch_features(DEFAULT_MODEL, GUIDE_PATCHES))


def stretch(grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a grid of ids to `shape`, taking the nearest cell for each pixel."""
    for axis in (1, 0):
        old, new = grid.shape[axis], shape[axis]
        grid = grid.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return grid
