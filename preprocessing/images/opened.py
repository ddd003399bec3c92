"""PIL images. One that is still its file is read from the file, which can hold more.

Pillow keeps the top byte of deep colour, opens a TIFF at its thumbnail, and drops nodata values and
extra bands.
"""

import os
from pathlib import Path

from PIL import Image, ImageFile

from dpyseg.preprocessing.images.arrays import DecodedStore
from dpyseg.preprocessing.images.decoding import (
    decode_file,
    decode_image,
    open_image,
    orientation_of,
)
from dpyseg.preprocessing.images.deep import DECODERS
from dpyseg.preprocessing.images.raster import check_size
from dpyseg.preprocessing.images.stores import Store
from dpyseg.preprocessing.images.tiff import TiffStore


def store_of_opened(image: Image.Image) -> Store:
    """The same values whether or not the image has been loaded. Changes made to it are kept."""
    check_size(image.height, image.width)
    if isinstance(image, ImageFile.ImageFile) and image.format in ("TIFF", *DECODERS):
        path = Path(os.fsdecode(image.filename))
        if os.path.isfile(path) and _is_unchanged(image, path):
            if image.format == "TIFF":
                return TiffStore.open(path, image.tell())
            return DecodedStore(decode_file(path))
    return DecodedStore(decode_image(image))


def _is_unchanged(image: ImageFile.ImageFile, path: Path) -> bool:
    """Whether the image is what Pillow makes of the file, at a frame that can be read from it."""
    try:
        with open_image(path) as fresh:
            if fresh.format == "TIFF":
                fresh.seek(image.tell())
            elif fresh.format == "HEIF":  # which opens at its primary image
                if fresh.tell() != image.tell():
                    return False
            elif getattr(fresh, "n_frames", 1) > 1:
                return False
            # Pillow cannot load every sound file of these formats, and a failure spoils the image.
            if image.format in ("TIFF", "PNG") and image.tile:
                same_file = image.fp is None or os.path.samestat(
                    os.fstat(image.fp.fileno()), path.stat()
                )
                same_palette = _palette(image) == _palette(fresh)
                return same_file and same_palette and _header(image) == _header(fresh)
            image.load()
            fresh.load()
            return (
                _header(image) == _header(fresh)
                and image.getpalette(None) == fresh.getpalette(None)
                and image.tobytes() == fresh.tobytes()
            )
    except MemoryError:
        raise
    except Exception:  # the file has been replaced or damaged since, which fails in many ways
        return False


def _header(image: ImageFile.ImageFile) -> tuple[object, ...]:
    # A PNG's EXIF can follow its pixels, and Pillow would remember that it had found none.
    exif_is_unread = image.format == "PNG" and image.tile and "exif" not in image.info
    orientation = None if exif_is_unread else orientation_of(image)
    return image.format, image.mode, image.size, image.info.get("transparency"), orientation


def _palette(image: Image.Image) -> object:
    """`getpalette` would load the image, whereas `putpalette` need not."""
    return image.palette and image.palette.getdata()
