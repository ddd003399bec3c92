"""An image at the size at which it is worked on, and the maps derived from it."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from skimage.color import rgb2lab
from torch import Tensor

from dpyseg.preprocessing.contours.model_files import weights_digest
from dpyseg.preprocessing.contours.network import GUIDE_PATCHES, Maps, predict
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL, patch_features
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import bounds, filled, stretch
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels

WORKING_PIXELS = 481 * 321  # the scale at which the contour network was trained


@dataclass(frozen=True, eq=False)
class Picture:
    """What features and superpixel methods see of an image."""

    rgb: np.ndarray  #: (h, w, 3) uint8, at the working size
    size: tuple[int, int]  #: height and width of the input
    name: str = "image"
    #: At the input's size, False where there is nothing to segment. `rgb` spans its bounds.
    mask: np.ndarray | None = None
    inside: np.ndarray | None = None  #: (h, w): that mask at the working size
    _patches: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False, repr=False)
    _maps: dict[int, Maps] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, source: ImageSource) -> Picture:
        """Read an image, and shrink it to about `WORKING_PIXELS` if it is larger."""
        pixels = read_pixels(source)
        window = bounds(pixels.mask)
        image, inside = Image.fromarray(pixels.rgb[window]), None
        zoom = min(1.0, (WORKING_PIXELS / (image.height * image.width)) ** 0.5)
        width, height = (min(max(1, round(n * zoom)), WORKING_PIXELS) for n in image.size)
        if pixels.mask is not None and not pixels.mask[window].all():
            alpha = Image.fromarray(pixels.mask[window] * np.uint8(255))
            image.putalpha(alpha)
            inside = (
                np.asarray(alpha.convert("F").resize((width, height), Image.Resampling.BOX)) > 0
            )
        rgb = np.array(image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3))
        if inside is not None:  # filled from inside, the mask's edge is no contour
            rgb = filled(rgb[..., :3], rgb[..., 3] >= min(128, rgb[..., 3].max()))
        size = pixels.rgb.shape[0], pixels.rgb.shape[1]
        return cls(np.ascontiguousarray(rgb), size, pixels.name, pixels.mask, inside)

    def masked(self, graph: Graph) -> Graph:
        """What the mask leaves of some superpixels."""
        if self.inside is None:
            return graph
        try:
            return graph.within(stretch(self.inside, graph.index.shape))
        except ValueError as error:
            raise ImageError(f"{self.name}: its mask is in too many pieces: {error}") from error

    @property
    def lab(self) -> np.ndarray:
        """(h, w, 3): the colours in CIELAB."""
        return rgb2lab(self.rgb.astype(np.float32) / 255)

    def maps(self, pretrained: bool = False, patches: int = GUIDE_PATCHES) -> Maps:
        """What the contour network sees, alone or with the help of DINOv2-small."""
        if (key := patches if pretrained else 0) not in self._maps:
            tokens = self.patch_features(DEFAULT_MODEL, patches) if pretrained else None
            self._maps[key] = predict(self.rgb, tokens)
        return self._maps[key]

    @property
    def contours(self) -> np.ndarray:
        return self.maps().contours

    @property
    def embedding(self) -> np.ndarray:
        return self.maps().embedding

    def patch_features(self, model: str, patches: int) -> Tensor:
        """(D, rows, columns) from a pretrained transformer, worked out once."""
        key = weights_digest(model), patches
        if key not in self._patches:
            self._patches[key] = patch_features(self.rgb, model, patches)
        return self._patches[key]
