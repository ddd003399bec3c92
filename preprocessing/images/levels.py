"""From values of any type and range to bytes."""

import numpy as np

from dpyseg.preprocessing.images.outliers import picture_extremes
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.stores import strips

DEPTHS = (10, 12, 14, 16)  # the bits that scanners and cameras fill


def to_bytes(
    pixels: np.ndarray, mask: np.ndarray | None = None, inverted: bool = False
) -> np.ndarray:
    """(H, W, channels) uint8, in a range that is inferred from the values inside the mask."""
    return between(pixels, *black_and_white(pixels, mask, inverted))


def between(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    """Bytes, given the range from `black_and_white`."""
    if pixels.dtype == np.uint8 and {black, white} == {0, 255}:
        return 255 - pixels if black else pixels
    return _scaled(pixels, black, white, np.uint8)


def black_and_white(
    pixels: np.ndarray, mask: np.ndarray | None, inverted: bool
) -> tuple[float, float]:
    """The values that become 0 and 255."""
    if pixels.dtype == np.uint8:
        return (255, 0) if inverted else (0, 255)
    shown = pixels if mask is None else pixels[mask]
    least, most = picture_extremes(pixels, mask, shown, *extremes(shown))
    black, white = _range(least, most)
    if 1.5 < most < 64 and (shown % 1).any():  # standardised, and not a very dark 0-255
        white = most
    elif inverted:  # 12 bits may have been subtracted from 4095 or from 65535
        mirror = black + white
        white, black = (mirror - end for end in _range(mirror - most, mirror - least))
    return (white, black) if inverted else (black, white)


def alpha_to_bytes(alpha: np.ndarray) -> np.ndarray:
    """Unlike colours, opacities that hardly vary are not stretched."""
    return between(alpha, 0, opaque_value(alpha, None))


def unpremultiplied(colours: np.ndarray, alpha: np.ndarray, opaque: float | None) -> np.ndarray:
    """The colours as they were before they were multiplied by their (H, W, 1) alpha."""
    opacity = alpha.astype(np.float32) / (opaque or opaque_value(alpha, None))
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
    for rows in strips(pixels):
        strip = np.nan_to_num(pixels[rows].astype(float))
        strip = strip.clip(min(black, white), max(black, white))
        result[rows] = np.rint((strip - black) * (top / (white - black)))
    return result


def extremes(values: np.ndarray) -> tuple[float, float]:
    least, most = float(values.min()), float(values.max())
    if not np.isfinite([least, most]).all():
        raise ImageError("some pixels are NaN or infinite")
    return least, most


def opaque_value(alpha: np.ndarray, mask: np.ndarray | None) -> float:
    if alpha.dtype == np.uint8:
        return 255
    return _white(extremes(alpha if mask is None else alpha[mask])[1])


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
