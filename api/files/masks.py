"""Reading masks as paint programs save them."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from dpyseg.preprocessing.images.decoding import decode_file, open_image
from dpyseg.preprocessing.images.levels import to_bytes
from dpyseg.preprocessing.images.raster import ImageError, errors_named

LOSSY_FORMATS = ("JPEG", "MPO", "WEBP", "AVIF", "HEIF")


def read_mask(path: Path) -> np.ndarray:
    """(H, W), upright: True where the file is not transparent or, if none of it is, not black."""
    with errors_named(str(path)):
        raster = decode_file(path)
        samples, shown = raster.samples, raster.known
        bands = 3 if samples.shape[2] > 2 else 1
        if samples.shape[2] > bands:
            shown = (samples[..., bands] != 0) & (True if shown is None else shown)
        if shown is not None and not shown.all():
            return shown
        colours = samples[..., :bands]
        colours = to_bytes(colours, inverted=True) if raster.inverted else colours
        # Channel by channel, this is many times as quick as `max` along so short an axis.
        brightness = colours[..., 0]
        for band in range(1, bands):
            brightness = np.maximum(brightness, colours[..., band])
        # Lossy compression leaves specks in the black around each shape.
        inside = brightness > (brightness.max() / 2 if _is_lossy(path) else 0)
        if inside.all() and (colours != colours[0, 0]).any():
            raise ImageError("it would mask nothing: make what is left out black or transparent")
        return inside


def _is_lossy(path: Path) -> bool:
    with suppress(OSError, ValueError, SyntaxError), open_image(path) as image:
        return image.format in LOSSY_FORMATS
    return False
