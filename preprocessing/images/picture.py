"""An image at the size at which it is worked on, and the maps derived from it."""

from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image
from skimage.color import rgb2lab
from torch import Tensor

from dpyseg.preprocessing.contours.maps import GUIDE_PATCHES, Maps, predict
from dpyseg.preprocessing.contours.model_files import weights_digest
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL, patch_features
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import bounds, filled, stretch
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels
from dpyseg.preprocessing.images.shrinking import shrunk_shape, working_bands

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
    spectral: bool = False  #: it is neither grey nor colour, so `rgb` only shows it
    #: (B,): what was subtracted from `bands`. It is 0 unless float32 would flatten a band.
    offsets: np.ndarray | float = 0.0
    _bands: np.ndarray | None = field(default=None, repr=False)  # None if `rgb` says everything
    _is_grey: bool = field(default=False, repr=False)
    _patches: dict[tuple[str, int], Tensor] = field(default_factory=dict, init=False, repr=False)
    _maps: dict[int, Maps] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(cls, source: ImageSource, pixels: int | None = WORKING_PIXELS) -> Picture:
        """Read an image, and shrink it to about so many pixels if it is larger. None keeps all."""
        whole = read_pixels(source)
        window = bounds(whole.mask)
        image, inside = Image.fromarray(whole.rgb[window]), None
        height, width = shrunk_shape((image.height, image.width), pixels)
        mask = None if whole.mask is None or whole.mask[window].all() else whole.mask[window]
        if mask is not None:
            alpha = Image.fromarray(mask * np.uint8(255))
            image.putalpha(alpha)
            inside = (
                np.asarray(alpha.convert("F").resize((width, height), Image.Resampling.BOX)) > 0
            )
        rgb = np.array(image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=3))
        if inside is not None:  # filled from inside, the mask's edge is no contour
            rgb = filled(rgb[..., :3], rgb[..., 3] >= min(128, rgb[..., 3].max()))
        size = whole.rgb.shape[0], whole.rgb.shape[1]
        picture = cls(np.ascontiguousarray(rgb), size, whole.name, whole.mask, inside)
        if whole.samples is None:
            return replace(picture, _is_grey=len(whole.band_names) == 1)
        # At once, since waiting until they are needed would keep the full-size values alive.
        bands, offsets = working_bands(whole.samples[window], mask, (height, width))
        return replace(picture, spectral=whole.spectral, offsets=offsets, _bands=bands)

    @property
    def bands(self) -> np.ndarray:
        """(h, w, B) float32: the measurements in the file's units, finite, and filled as `rgb` is.

        8-bit grey has one band, and 8-bit colour three. Both are those of `rgb`.
        """
        if self._bands is not None:
            return self._bands
        return self.rgb[..., : 1 if self._is_grey else 3].astype(np.float32)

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
