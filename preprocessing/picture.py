"""An image at the size at which it is worked on, and the maps derived from it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from dpyseg.preprocessing.network import EMBEDDING_STRIDE, trained_network
from dpyseg.preprocessing.reading import ImageSource, name_of, read_image

WORKING_PIXELS = 481 * 321  # the scale at which the contour network was trained


@dataclass(frozen=True, eq=False)
class Picture:
    """What features and superpixel methods see of an image."""

    rgb: np.ndarray  #: (h, w, 3) uint8, at the working size
    size: tuple[int, int]  #: height and width of the input
    name: str = "image"

    @classmethod
    def read(cls, source: ImageSource) -> "Picture":
        """Read an image, and shrink it to about `WORKING_PIXELS` if it is larger."""
        rgb = read_image(source)
        height, width = rgb.shape[:2]
        zoom = min(1.0, (WORKING_PIXELS / (height * width)) ** 0.5)
        working = (max(1, round(width * zoom)), max(1, round(height * zoom)))
        shrunk = Image.fromarray(rgb).resize(working, Image.Resampling.LANCZOS, reducing_gap=3)
        return cls(np.array(shrunk), (height, width), name_of(source))

    @property
    def contours(self) -> np.ndarray:
        """(h, w): the predicted share of people who would draw a boundary at each pixel."""
        return self._network_maps[0]

    @property
    def embedding(self) -> np.ndarray:
        """(h/4, w/4, 12): vectors that lie close together within a segment."""
        return self._network_maps[1]

    @cached_property
    def _network_maps(self) -> tuple[np.ndarray, np.ndarray]:
        height, width = self.rgb.shape[:2]
        padded = np.pad(self.rgb, ((0, -height % 32), (0, -width % 32), (0, 0)), "reflect")
        with torch.no_grad():
            images = torch.from_numpy(padded)[None].permute(0, 3, 1, 2).float() / 255
            logits, embedding = trained_network()(images)
        rows, columns = -(-height // EMBEDDING_STRIDE), -(-width // EMBEDDING_STRIDE)
        return (
            F.sigmoid(logits[0, :height, :width]).numpy(),
            embedding[0, :, :rows, :columns].permute(1, 2, 0).numpy(),
        )


def stretch(grid: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resample a grid of ids to `shape`, taking the nearest cell for each pixel."""
    for axis in (1, 0):
        old, new = grid.shape[axis], shape[axis]
        grid = grid.take((2 * np.arange(new) + 1) * old // (2 * new), axis)
    return grid
