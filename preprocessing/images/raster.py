"""What every decoder returns, and how it refuses a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from PIL import UnidentifiedImageError

MAX_PIXELS = 170_000_000
MAX_BANDS = 1024
MAX_VALUES = 10**9  # pixels times bands, in memory at once
#: What each EXIF orientation needs, in this order. The first of these needs nothing else.
TRANSPOSED, FLIPPED_ROWS, FLIPPED_COLUMNS = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)


class ImageError(ValueError):
    """An image that cannot be used. The message names it and the cause."""


@dataclass(frozen=True, eq=False)
class Raster:
    """An image's values at their full depth, and what its file says about them."""

    samples: np.ndarray  #: (H, W, bands). From `decode_file`, grey or RGB and then any alpha
    known: np.ndarray | None = None  #: (H, W), False where there is no data
    inverted: bool = False  #: the least value is white
    premultiplied: bool = False  #: the colours have been multiplied by alpha
    is_grey: bool = False  #: red, green and blue are copies of the file's one band
    gain: float = 1  #: by which the file's values have been multiplied, to fill their type

    def upright(self, orientation: object) -> Raster:
        """Undo an EXIF orientation. A value that is not one changes nothing."""

        def turned(grid: np.ndarray) -> np.ndarray:
            grid = grid.swapaxes(0, 1) if orientation in TRANSPOSED else grid
            grid = grid[::-1] if orientation in FLIPPED_ROWS else grid
            return grid[:, ::-1] if orientation in FLIPPED_COLUMNS else grid

        known = None if self.known is None else turned(self.known)
        return replace(self, samples=turned(self.samples), known=known)


def common_mask(*masks: np.ndarray | None) -> np.ndarray | None:
    """Where all of them are True. None stands for a mask that is True everywhere."""
    given = [mask for mask in masks if mask is not None]
    mask = np.ascontiguousarray(reduce(np.logical_and, given)) if given else None
    return None if mask is None or mask.all() else mask


def check_bands(count: int) -> None:
    if count > MAX_BANDS:
        raise ImageError(
            f"{count:,} bands are over the limit of {MAX_BANDS:,}: "
            "choose some with --bands or dpyseg.Bands"
        )


def check_size(height: int, width: int, bands: int = 1) -> None:
    if height * width > MAX_PIXELS:
        raise ImageError(f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if height * width * bands > MAX_VALUES:
        raise ImageError(
            f"{width}×{height} with {bands} bands is over the limit of {MAX_VALUES // 10**6:,} "
            "million values: use fewer bands, or a part of the image"
        )


def check_single(pages: int) -> None:
    if pages > 1:
        raise ImageError(f"it has {pages} pages or frames: save the one you want on its own")


def unsupported(kind: str) -> ImageError:
    """The refusal of a sound file that the libraries do not convert."""
    return ImageError(f"{kind} is not supported: convert it to a grey or RGB PNG or TIFF")


def too_many_bands(count: int, layout: str) -> ImageError:
    return ImageError(
        f"it has {count} channels ({layout}), where only grey or RGB can be used: "
        "save one band, or three as RGB"
    )


@contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Turn whatever goes wrong while a file is read into one line that begins with its name."""
    try:
        yield
    except UnidentifiedImageError as error:
        raise ImageError(f"{name}: not an image in a known format, or truncated") from error
    except MemoryError:
        raise
    except Exception as error:  # each decoder reports a damaged file in its own way
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        if not (isinstance(error, ImageError) or getattr(error, "errno", None)):
            cause = f"it is truncated or damaged ({cause})"
        raise ImageError(f"{name}: {cause}") from error
