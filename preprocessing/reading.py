"""The one place where files, arrays and PIL images become RGB pixels."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

ImageSource = str | os.PathLike | np.ndarray | Image.Image


class ImageError(ValueError):
    """An image that cannot be used. The message names it and the cause."""


def name_of(source: ImageSource) -> str:
    """How messages refer to an image."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "image"


def read_image(source: ImageSource) -> np.ndarray:
    """Return an upright (H, W, 3) uint8 image. Transparent pixels are shown over white."""
    try:
        if isinstance(source, str | os.PathLike):
            if Path(source).stat().st_size == 0:
                raise ValueError("the file is empty")
            with Image.open(source) as image:
                return _to_rgb(_decode(image))
        return _to_rgb(_decode(source) if isinstance(source, Image.Image) else np.asarray(source))
    except UnidentifiedImageError as error:
        raise ImageError(f"{name_of(source)}: not an image in a known format") from error
    # Pillow reports some damaged PNG files as SyntaxError.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"{name_of(source)}: {cause}") from error


def _decode(image: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith(("I", "F")):  # `convert` would clip deep grey to white
        return np.asarray(upright)
    return np.asarray(upright.convert("RGBA" if upright.has_transparency_data else "RGB"))


def _to_rgb(pixels: np.ndarray) -> np.ndarray:
    channels = pixels.shape[2] if pixels.ndim == 3 else 1
    if pixels.ndim not in (2, 3) or channels > 4 or pixels.size == 0:
        raise ValueError(f"expected shape (H, W) or (H, W, 1 to 4), not {pixels.shape}")
    pixels = _to_bytes(pixels.reshape(*pixels.shape[:2], channels))
    if channels == 3:
        return pixels
    image = Image.fromarray(pixels[..., 0] if channels == 1 else pixels).convert("RGBA")
    white = Image.new("RGBA", image.size, "white")
    return np.asarray(Image.alpha_composite(white, image).convert("RGB"))


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind not in "buif":
        raise ValueError(f"pixels must be numbers, not {pixels.dtype}")
    if not np.isfinite(pixels).all():
        raise ValueError("some pixels are NaN or infinite")
    # The type does not give the range: 12 bits come stored in 16, and floats in 0-1 or 0-255.
    low, high = min(float(pixels.min()), 0.0), float(pixels.max())
    white = max(high, 1.0) if high < 2 else 2.0 ** max(8, int(np.ceil(np.log2(high + 1)))) - 1
    return np.rint((pixels.astype(np.float32) - low) * (255 / (white - low))).astype(np.uint8)
