"""Image files to upright arrays. Pillow and tifffile do the decoding."""

import os
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

MAX_PIXELS = 170_000_000
# Pillow knows more, but hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000", "TIFF")
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


class ImageError(ValueError):
    """An image that cannot be used. The message names it and the cause."""


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ImageError(f"{width}×{height} is over the limit of {MAX_PIXELS // 10**6} megapixels")


def decode_file(path: str | os.PathLike) -> np.ndarray:
    """(H, W) or (H, W, channels), in the file's own type. Its content tells its format."""
    with Path(path).open("rb") as file:
        start = file.read(4)
    if not start:
        raise ImageError("the file is empty")
    if start in TIFF_STARTS:
        return _decode_tiff(path)
    with open_image(path) as image:
        if image.format != "MPO":  # a phone's JPEG, with a preview or a depth map behind it
            _check_single(getattr(image, "n_frames", 1))
        return decode_image(image)


def open_image(path: str | os.PathLike) -> Image.Image:
    """Read the header only."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return Image.open(path, formats=_formats())
    except Image.DecompressionBombError as error:
        raise ImageError(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels") from error


def decode_image(image: Image.Image) -> np.ndarray:
    check_size(image.height, image.width)
    image.load()  # some formats turn themselves as they load, and then drop the tag
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if not image.mode.startswith(("I", "F")):  # `convert` would clip deep grey to white
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return _upright(np.asarray(image), orientation)


@cache
def _formats() -> list[str]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _decode_tiff(path: str | os.PathLike) -> np.ndarray:
    from tifffile import PHOTOMETRIC, TiffFile

    with TiffFile(path) as file:
        pages = [p.aspage() for p in file.pages]
        pages = [page for page in pages if not (page.is_reduced or page.is_mask)] or pages
        if not pages:
            raise ImageError("the TIFF file is truncated or damaged")
        _check_single(max(len(pages), pages[0].imagedepth))
        page = pages[0]
        check_size(page.imagelength, page.imagewidth)
        if page.photometric > PHOTOMETRIC.RGB:  # a palette, CMYK or another space of colours
            with open_image(path) as image:
                return decode_image(image)
        colours = 3 if page.photometric == PHOTOMETRIC.RGB or page.samplesperpixel == 3 else 1
        alpha = bool(page.extrasamples and page.extrasamples[0])
        if page.samplesperpixel > colours + 1:
            raise ImageError(f"it has {page.samplesperpixel} channels: pick one or three")
        ends = np.add(page.dataoffsets, page.databytecounts)
        if ends.max(initial=0) > file.filehandle.size:
            raise ImageError("the TIFF file is truncated")
        pixels = np.atleast_3d(
            np.moveaxis(page.asarray(), 0, -1) if page.axes[0] == "S" else page.asarray()
        )
        pixels = pixels[..., : colours + alpha]
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            grey = pixels[..., 0]
            whole = grey.dtype.kind != "f"
            pixels[..., 0] = (2**page.bitspersample - 1 if whole else grey.max()) - grey
        return _upright(pixels, page.tags.valueof("Orientation"))


def _check_single(pages: int) -> None:
    if pages > 1:
        raise ImageError(f"it has {pages} pages or frames: save the one you want on its own")


def _upright(pixels: np.ndarray, orientation: object) -> np.ndarray:
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    return pixels[
        :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1
    ]
