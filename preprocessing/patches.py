"""Small patches of brightness as descriptors of texture, with no filters in between."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter

from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.features import Feature
from dpyseg.preprocessing.filters import brightness
from dpyseg.preprocessing.images.picture import Picture

SIDE = 5  # samples along a patch
BLUR = 0.4  # in steps, so that samples which skip pixels do not alias
FAINT_CONTRAST = 2 / 255  # fainter patches stay faint, or a flat area's noise would be a texture
MAX_STEP = 16


@dataclass(frozen=True)
class Patches(Feature):
    """The 5 by 5 patch around a pixel, with its mean and most of its contrast taken out.

    Its histogram is called ``patches``, or for example ``patches_2`` if `step` is 2.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> from dpyseg.preprocessing import Patches, TextureWatershed
    >>> images = [skimage.data.brick()[:96, :96], skimage.data.grass()[:96, :96]]
    >>> scales = [Patches(), Patches(step=2)]
    >>> data = dpyseg.preprocess(images, superpixels=TextureWatershed(), features=scales)
    >>> list(data[0].counts)
    ['patches', 'patches_2']
    """

    words: int | tuple[int, ...] = 64
    step: int = 1  #: the pixels between a patch's samples, and between one patch and the next

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("step", self.step, MAX_STEP)

    @property
    def name(self) -> str:
        return super().name + (f"_{self.step}" if self.step > 1 else "")

    def describe(self, picture: Picture) -> np.ndarray:
        plane, step = brightness(picture.rgb), self.step
        if step > 1:
            first = [min((step - 1) // 2, length - 1) for length in plane.shape]
            plane = gaussian_filter(plane, BLUR * step)[first[0] :: step, first[1] :: step]
        plane = np.pad(plane, [(0, max(SIDE - length, 0)) for length in plane.shape], "edge")
        windows = sliding_window_view(plane, (SIDE, SIDE))
        # The rim borrows whole patches. Mirrored ones would turn stripes into a new texture there.
        rows, columns = ((np.arange(n) - SIDE // 2).clip(0, n - SIDE) for n in plane.shape)
        patches = windows[np.ix_(rows, columns)].reshape(*plane.shape, SIDE**2)
        patches -= np.einsum("hwd->hw", patches)[..., None] / SIDE**2
        contrast = np.sqrt(np.einsum("hwd,hwd->hw", patches, patches)) / SIDE
        patches /= contrast[..., None] + FAINT_CONTRAST
        return patches
