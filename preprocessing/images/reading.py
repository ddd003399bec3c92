"""The one place where files, arrays, tensors and PIL images become RGB pixels."""

import os
from dataclasses import dataclass
from functools import reduce

import numpy as np
from PIL import Image
from torch import Tensor

from dpyseg.preprocessing.images.decoding import decode_file
from dpyseg.preprocessing.images.levels import alpha_to_bytes, to_bytes, unpremultiplied
from dpyseg.preprocessing.images.opened import decode_opened
from dpyseg.preprocessing.images.raster import ImageError as ImageError
from dpyseg.preprocessing.images.raster import Raster, check_size, errors_named


@dataclass(frozen=True, eq=False)
class Pixels:
    """An image that has been read."""

    rgb: np.ndarray  #: (H, W, 3) uint8, upright, and white outside the mask
    mask: np.ndarray | None  #: (H, W), False where there is nothing to segment
    name: str


ImageSource = str | os.PathLike | np.ndarray | Image.Image | Tensor | Pixels


def name_of(source: ImageSource) -> str:
    """How messages refer to an image."""
    if isinstance(source, Pixels):
        return source.name
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "image"


def read_image(source: ImageSource) -> np.ndarray:
    """Return an upright (H, W, 3) uint8 image. Transparent pixels are shown over white.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> dpyseg.preprocessing.read_image(skimage.data.camera() / 255).shape
    (512, 512, 3)
    """
    return read_pixels(source).rgb


def read_pixels(source: ImageSource, mask: np.ndarray | Tensor | None = None) -> Pixels:
    """Read an image. Pixels that are transparent, nodata or False in `mask` are left out."""
    if isinstance(source, Pixels) and mask is None:
        return source
    if not isinstance(source, ImageSource):
        raise TypeError(f"expected one path, array, tensor or PIL image, not {type(source)}")
    with errors_named(name_of(source)):
        return Pixels(*_flattened(_decoded(source), mask), name_of(source))


def _decoded(source: ImageSource) -> Raster:
    if isinstance(source, str | os.PathLike):
        return decode_file(source)
    if isinstance(source, Image.Image):
        return decode_opened(source)
    if isinstance(source, Pixels):
        return Raster(source.rgb, source.mask)
    if isinstance(source, Tensor):
        if source.ndim not in (2, 3):
            raise ImageError(f"expected shape (H, W) or (1 to 4, H, W), not {tuple(source.shape)}")
        tensor = source.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        source = (
            tensor.permute(1, 2, 0) if tensor.ndim == 3 and len(tensor) <= 4 else tensor
        ).numpy()
    check_size(*_channels_last(source).shape[:2])
    known = None
    if isinstance(source, np.ma.MaskedArray):
        known = np.atleast_3d(np.ma.getmaskarray(source)).sum(2) == 0
    # A copy, because the caller may change theirs while a result still needs it.
    return Raster(np.atleast_3d(np.array(source)), known)


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3 and pixels.shape[2] > 4:
        raise ImageError(
            f"the shape {pixels.shape} is ambiguous: it could be a stack of images, or have its "
            "channels first. Give (H, W) or (H, W, 1 to 4)"
        )
    if pixels.ndim not in (2, 3) or pixels.size == 0:
        raise ImageError(f"expected shape (H, W) or (H, W, 1 to 4), not {pixels.shape}")
    if pixels.dtype.kind not in "buif":
        raise ImageError(f"pixels must be numbers, not {pixels.dtype}")
    return np.atleast_3d(pixels)


def _flattened(
    raster: Raster, given: np.ndarray | Tensor | None
) -> tuple[np.ndarray, np.ndarray | None]:
    samples = _channels_last(raster.samples)
    bands = 3 if samples.shape[2] > 2 else 1
    colours, alpha = samples[..., :bands], samples[..., bands:]
    masks = [] if raster.known is None else [raster.known]
    if given is not None:
        masks.append(np.asarray(given.cpu() if isinstance(given, Tensor) else given) != 0)
        if masks[-1].shape != samples.shape[:2]:
            raise ImageError(f"mask must have the shape {samples.shape[:2]}, not {masks[-1].shape}")
    if alpha.size:
        masks.append(alpha[..., 0] != 0)
    mask = np.ascontiguousarray(reduce(np.logical_and, masks)) if masks else None
    if mask is not None and not mask.any():
        raise ImageError("every pixel is transparent or masked")
    mask = None if mask is None or mask.all() else mask
    if raster.premultiplied:
        colours = unpremultiplied(colours, alpha, mask)
    rgb = to_bytes(colours, mask, raster.inverted)
    rgb = np.ascontiguousarray(rgb if bands == 3 else rgb.repeat(3, 2))
    if alpha.size or mask is not None:
        opacity = alpha_to_bytes(alpha, mask)[..., 0] if alpha.size else np.uint8(255)
        white = Image.new("RGB", (rgb.shape[1], rgb.shape[0]), "white")
        cover = Image.fromarray(opacity * (True if mask is None else mask))
        white.paste(Image.fromarray(rgb), mask=cover)
        rgb = np.asarray(white)
    return rgb, mask
