"""`segment`: from an image to its segments."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal, overload

import numpy as np
import torch

from dpyseg.api.files.markers import Legend, MarkerSource
from dpyseg.api.presets import Preset, chosen_preset
from dpyseg.api.segmentation import Segmentation
from dpyseg.api.single_image import segment_whole
from dpyseg.api.tiling.grid import needs_tiles
from dpyseg.api.tiling.result import TiledSegmentation, needs_one_fit
from dpyseg.api.tiling.run import Resources, TileRun
from dpyseg.inference.record import FitWarning
from dpyseg.models import Model
from dpyseg.preprocessing import Superpixels
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.images.reading import ImageSource
from dpyseg.preprocessing.images.windows import open_scene
from dpyseg.preprocessing.marks import Marks


@overload
def segment(
    image: ImageSource,
    *,
    mask: np.ndarray | None = None,
    markers: MarkerSource | None = None,
    exhaustive: bool = False,
    preset: Literal["photo"] | None = None,
    detail: float | None = None,
    model: Model | None = None,
    superpixels: Superpixels | None = None,
    working_size: None = None,
    smallest: int | None = None,
    pretrained: bool | str = False,
    device: str | torch.device | None = None,
    seed: int = 0,
    client: Any = None,
    jobs: int = 1,
    progress: bool = False,
    cache: str | os.PathLike | None = None,
) -> Segmentation: ...
@overload
def segment(
    image: ImageSource,
    *,
    mask: np.ndarray | None = None,
    markers: MarkerSource | None = None,
    exhaustive: bool = False,
    preset: Preset | str | None = None,
    detail: float | None = None,
    model: Model | None = None,
    superpixels: Superpixels | None = None,
    working_size: int | Literal["full"] | None = None,
    smallest: int | None = None,
    pretrained: bool | str = False,
    device: str | torch.device | None = None,
    seed: int = 0,
    client: Any = None,
    jobs: int = 1,
    progress: bool = False,
    cache: str | os.PathLike | None = None,
) -> Segmentation | TiledSegmentation: ...
def segment(
    image: ImageSource,
    *,
    mask: np.ndarray | None = None,
    markers: MarkerSource | None = None,
    exhaustive: bool = False,
    preset: Preset | str | None = None,
    detail: float | None = None,
    model: Model | None = None,
    superpixels: Superpixels | None = None,
    working_size: int | Literal["full"] | None = None,
    smallest: int | None = None,
    pretrained: bool | str = False,
    device: str | torch.device | None = None,
    seed: int = 0,
    client: Any = None,
    jobs: int = 1,
    progress: bool = False,
    cache: str | os.PathLike | None = None,
) -> Segmentation | TiledSegmentation:
    """Segment one image. The number of segments is inferred.

    Parameters
    ----------
    image
        A path, an array, a PIL image, a tensor with its channels first, or `Bands`. It is not
        modified.
    mask
        (H, W). Pixels where it is False, like fully transparent ones, get `NO_SEGMENT` and affect
        nothing.
    markers
        (H, W) whole numbers that are 0 where there is no mark, or a marker file. Pixels with the
        same id lie in one segment, which takes that id, and pixels with different ids do not.
    exhaustive
        Whether the markers name everything, so that no unmarked thing gets a segment of its own.
    preset
        ``"photo"``, ``"bands"``, ``"texture"`` or a `Preset`. The default is the first for grey and
        colour, and the second for any other image.
    detail
        From about 0.2 (coarse) to 3 (fine). The default is the model's, which is 0.7 for ``DPY()``.
    model, superpixels, working_size, smallest
        In place of the preset's: the declaration to fit, the method that makes its superpixels, the
        pixels to which the image is shrunk or ``"full"``, and the fewest pixels in a segment.
    pretrained
        True lets DINOv2-small guide the contour network, and adds its words. The name or folder of
        another vision transformer adds that one's words.
    device
        Where to fit.
    seed
        The same seed gives the same labels.
    client, jobs, progress
        For the tiles of a large scene: a Dask client or a scheduler's address, or else the number
        of local processes, and whether to show a progress bar.
    cache
        A folder that keeps a large scene's finished tiles, so that the same call resumes.

    Returns
    -------
    Segmentation or TiledSegmentation
        The latter if the working size is over the preset's `tiled_above`, which is 1,024² pixels.
        By default that happens only to images that are neither grey nor colour.

    Raises
    ------
    ImageError
        If the image or the markers cannot be read, or do not suit each other.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> result = dpyseg.segment(skimage.data.coffee())
    >>> result.labels.shape, result.sample(3).shape
    ((400, 600), (3, 400, 600))
    """
    check_seed(seed)
    check_count("jobs", jobs, 1024)
    scene = open_scene(image, mask)
    sizes = {"working_size": working_size, "smallest": smallest}
    chosen = chosen_preset(
        preset, scene.spectral, model=model, detail=detail, superpixels=superpixels, **sizes
    )
    ids = None if markers is None else Legend.of([markers]).read(markers)
    if needs_tiles(scene.shape, chosen):
        if exhaustive:
            raise ValueError(f"{scene.name}: {needs_one_fit('exhaustive', chosen.tiled_above)}")
        resources = Resources(
            client, int(jobs), progress, Path(cache).absolute() if cache else None
        )
        run = TileRun.of(image, scene, chosen, ids, resources, pretrained, device, seed)
        result = TiledSegmentation(run)
        for note in result.notes:
            warnings.warn(note, FitWarning, stacklevel=2)
        return result
    pixels = scene.whole()
    del scene  # with the values of a decoded file
    marks = None if ids is None else Marks.on(pixels, ids)
    marks = marks if marks and marks.pixels.any() else None
    if exhaustive and not marks:
        raise ValueError(f"{pixels.name}: exhaustive needs markers, with at least one mark")
    return segment_whole(pixels, chosen, marks, exhaustive, pretrained, device, seed)
