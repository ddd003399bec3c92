"""From values of any type and range to bytes."""

import numpy as np

from dpyseg.preprocessing.images.outliers import picture_extremes
from dpyseg.preprocessing.images.raster import ImageError

DEPTHS = (10, 12, 14, 16)  # the bits that scanners and cameras fill


def to_bytes(
    pixels: np.ndarray, mask: np.ndarray | None = None, inverted: bool = False
) -> np.ndarray:
    """(H, W, channels) uint8, in a range that is inferred from the values inside the mask."""
    if pixels.dtype == np.uint8:
        return 255 - pixels if inverted else pixels
    shown = pixels if mask is None else pixels[mask]
    least, most = picture_extremes(pixels, mask, shown, *_extremes(shown))
    black, white = _range(least, most)
    if 1.5 < most < 64 and (shown % 1).any():  # standardised, and not a very dark 0-255
        white = most
    elif inverted:  # 12 bits may have been subtracted from 4095 or from 65535
        mirror = black + white
        white, black = (mirror - end for end in _range(mirror - most, mirror - least))
    return _scaled(pixels, *((white, black) if inverted else (black, white)), np.uint8)


def alpha_to_bytes(alpha: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Unlike colours, opacities that hardly vary are not stretched."""
    return alpha if alpha.dtype == np.uint8 else _scaled(alpha, 0, _opaque(alpha, mask), np.uint8)


def unpremultiplied(colours: np.ndarray, alpha: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """The colours as they were before they were multiplied by their (H, W, 1) alpha."""
    opacity = alpha.astype(np.float32) / _opaque(alpha, mask)
    gain = 1 / np.where(opacity > 0, opacity, 1)
    straight = colours * gain
    if colours.dtype.kind == "f":
        return straight
    # Rounding can take a faint pixel past white, where it would suggest a deeper range.
    white = min(_white(float((straight - gain).max())), np.iinfo(colours.dtype).max)
    return np.rint(straight).clip(None, white).astype(colours.dtype)


def rescaled(samples: np.ndarray, white: int) -> np.ndarray:
    """Values from 0 to a declared `white`, spread over the whole of 8 or 16 bits."""
    return _scaled(samples, 0, white, np.uint8 if white < 256 else np.uint16)


def _scaled(pixels: np.ndarray, black: float, white: float, dtype: type[np.integer]) -> np.ndarray:
    result, top = np.empty(pixels.shape, dtype), np.iinfo(dtype).max
    rows = max(2**20 // pixels[0].size, 1)  # in strips, to keep a large image's memory down
    for first in range(0, len(pixels), rows):
        strip = np.nan_to_num(pixels[first : first + rows].astype(float))
        strip = strip.clip(min(black, white), max(black, white))
        result[first : first + rows] = np.rint((strip - black) * (top / (white - black)))
    return result


def _extremes(values: np.ndarray) -> tuple[float, float]:
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise ImageError("some pixels are NaN or infinite")
    return least, most


def _opaque(alpha: np.ndarray, mask: np.ndarray | None) -> float:
    if alpha.dtype == np.uint8:
        return 255
    return _white(_extremes(alpha if mask is None else alpha[mask])[1])


def _white(most: float) -> float:
    """The type does not give it: 12 bits come in 16, and floats in 0-1 or 0-255."""
    scales = [(1.5, 1.0), (300.0, 255.0), *((2.0**bits - 1,) * 2 for bits in DEPTHS)]
    return max(next((scale for limit, scale in scales if most <= limit), most), most)


def _range(least: float, most: float) -> tuple[float, float]:
    """Black and white."""
    black, white = min(least, 0.0), _white(most)
    if 0 < most - least < (white - black) / 64:  # measurements, which a byte would flatten
        return least, most
    return black, white
