"""The one place where files, arrays, tensors and PIL images become RGB pixels."""

import os
from dataclasses import dataclass

import numpy as np
from PIL import Image, UnidentifiedImageError
from torch import Tensor

from dpyseg.preprocessing.images.decoding import ImageError as ImageError
from dpyseg.preprocessing.images.decoding import check_size, decode_file, decode_image

DEPTHS = (8, 10, 12, 14, 16)  # the bits that scanners and cameras fill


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
    """Read an image. Pixels that are fully transparent, or False in `mask`, are left out."""
    if isinstance(source, Pixels) and mask is None:
        return source
    if not isinstance(source, ImageSource):
        raise TypeError(f"expected one path, array, tensor or PIL image, not {type(source)}")
    try:
        if isinstance(source, np.ma.MaskedArray) and mask is None:
            mask = np.atleast_3d(np.ma.getmaskarray(source)).sum(2) == 0
        return Pixels(*_flattened(_channels_last(_decoded(source)), mask), name_of(source))
    except UnidentifiedImageError as error:
        cause = "not an image in a known format, or truncated"
        raise ImageError(f"{name_of(source)}: {cause}") from error
    except MemoryError:
        raise
    except Exception as error:  # each decoder reports a damaged file in its own way
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        if not (isinstance(error, ImageError) or getattr(error, "errno", None)):
            cause = f"it is truncated or damaged ({cause})"
        raise ImageError(f"{name_of(source)}: {cause}") from error


def _decoded(source: ImageSource) -> np.ndarray:
    if isinstance(source, str | os.PathLike):
        return decode_file(source)
    if isinstance(source, Image.Image):
        return decode_image(source)
    if isinstance(source, Pixels):
        return (
            source.rgb
            if source.mask is None
            else np.dstack([source.rgb, source.mask * np.uint8(255)])
        )
    if isinstance(source, Tensor):
        if source.ndim not in (2, 3):
            raise ImageError(f"expected shape (H, W) or (1 to 4, H, W), not {tuple(source.shape)}")
        tensor = source.detach().cpu()
        tensor = tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
        source = (
            tensor.permute(1, 2, 0) if tensor.ndim == 3 and len(tensor) <= 4 else tensor
        ).numpy()
    check_size(*_channels_last(source).shape[:2])
    return np.array(source)  # the caller may change theirs while a result still needs it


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
    pixels: np.ndarray, given: np.ndarray | Tensor | None
) -> tuple[np.ndarray, np.ndarray | None]:
    mask = None
    if given is not None:
        mask = np.asarray(given.cpu() if isinstance(given, Tensor) else given) != 0
        if mask.shape != pixels.shape[:2]:
            raise ImageError(f"mask must have the shape {pixels.shape[:2]}, not {mask.shape}")
    translucent = pixels.shape[2] % 2 == 0
    if translucent:
        mask = (pixels[..., -1] != 0) & (True if mask is None else mask)
    if mask is not None and not mask.any():
        raise ImageError("every pixel is transparent or masked")
    mask = None if mask is None or mask.all() else mask
    rgb = _to_bytes(pixels[..., : pixels.shape[2] - translucent], mask)
    rgb = np.ascontiguousarray(rgb if rgb.shape[2] == 3 else rgb.repeat(3, 2))
    if translucent or mask is not None:
        alpha = _to_bytes(pixels[..., -1:], mask)[..., 0] if translucent else np.uint8(255)
        opacity = Image.fromarray(alpha * (True if mask is None else mask))
        white = Image.new("RGB", opacity.size, "white")
        white.paste(Image.fromarray(rgb), mask=opacity)
        rgb = np.asarray(white)
    return rgb, mask


def _to_bytes(pixels: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    shown = pixels if mask is None else pixels[mask]
    least, most = float(shown.min()), float(shown.max())
    if not np.isfinite([least, most]).all():
        raise ImageError("some pixels are NaN or infinite")
    black, white = _range(least, most)
    if 1.5 < most < 64 and (shown % 1).any():  # standardised, and not a very dark 0-255
        white = most
    result = np.empty(pixels.shape, np.uint8)
    rows = max(2**20 // pixels[0].size, 1)  # in strips, to keep a large image's memory down
    for first in range(0, len(pixels), rows):
        strip = np.nan_to_num(pixels[first : first + rows].astype(float)).clip(black, white)
        result[first : first + rows] = np.rint((strip - black) * (255 / (white - black)))
    return result


def _range(least: float, most: float) -> tuple[float, float]:
    """Black and white. The type does not give them: 12 bits come in 16, floats in 0-1 or 0-255."""
    scales = [(1.5, 1.0), (300.0, 255.0), *((2.0**bits - 1,) * 2 for bits in DEPTHS[1:])]
    white = max(next((scale for limit, scale in scales if most <= limit), most), most)
    black = min(least, 0.0)
    if 0 < most - least < (white - black) / 64:  # measurements, which a byte would flatten
        return least, most
    return black, white
