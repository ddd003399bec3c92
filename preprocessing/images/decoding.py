"""Image files to upright rasters. Pillow decodes all but TIFFs and colour of more than 8 bits."""

import io
import os
import struct
from functools import cache
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from dpyseg.preprocessing.images import metadata
from dpyseg.preprocessing.images.deep import (
    CODESTREAM_START,
    decode_deep,
    decode_jpeg2000_bands,
    decode_shallow_ids,
    jpeg2000_shape,
)
from dpyseg.preprocessing.images.raster import ImageError as ImageError
from dpyseg.preprocessing.images.raster import (
    Raster,
    check_single,
    check_size,
    too_many_bands,
    unsupported,
)
from dpyseg.preprocessing.images.tiff import decode_tiff

# Pillow knows more, but hands some of those to other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000", "TIFF")
_SUFFIXES = "avif bmp gif heic heif hif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
_REFUSED_SUFFIXES = "jxl pam pfm"  # found too, so that each gets a line that names its kind
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in f"{_SUFFIXES} {_REFUSED_SUFFIXES}".split())
TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
JPEG2000_STARTS = (b"\0\0\0\x0cjP  ", CODESTREAM_START)
UNSUPPORTED_STARTS = {
    b"P7\n": "PAM (P7)",
    b"PF\n": "colour PFM",
    b"\xff\x0a": "JPEG XL",
    b"\0\0\0\x0cJXL ": "JPEG XL",
}
#: A phone keeps previews, depth maps and second views in these, beside the primary image.
FORMATS_WITH_A_PRIMARY_IMAGE = ("MPO", "HEIF")


def decode_file(path: str | os.PathLike, as_ids: bool = False, many_bands: bool = False) -> Raster:
    """Decode a file, whose content tells its format.

    With `as_ids`, as for a label PNG, grey stays one channel and a palette's indices are kept.
    With `many_bands`, a JPEG 2000 may have more than four. Such a TIFF needs a `TiffStore`.
    """
    path = Path(path)
    start = _start_of(path)
    if not start:
        raise ImageError("the file is empty")
    if start.startswith(TIFF_STARTS):
        return decode_tiff(path)
    try:
        image = open_image(path)
    except UnidentifiedImageError:
        if start.startswith(JPEG2000_STARTS):
            content = path.read_bytes()
            if (bands := jpeg2000_shape(content)[2]) > 4:
                if many_bands:
                    return decode_jpeg2000_bands(content)
                raise too_many_bands(bands, "the bands of a JPEG 2000") from None
        _refuse_by_kind(path, start)
        raise
    try:
        return _decode_and_close(image, path, as_ids)
    except (ValueError, SyntaxError) as error:
        if image.format != "PNG" or isinstance(error, ImageError):
            raise
    # A PNG's metadata can also follow its pixels.
    return _decode_and_close(_open_without_metadata(path), path, as_ids)


def is_tiff(path: Path) -> bool:
    return _start_of(path).startswith(TIFF_STARTS)


def open_image(path: str | os.PathLike) -> ImageFile.ImageFile:
    """Read the header only. Metadata that would prevent it is left out."""
    start = _start_of(Path(path))
    try:
        return _open(os.fspath(path), start)
    except OSError, ValueError:
        if not metadata.can_strip(start):
            raise
    return _open_without_metadata(Path(path))


def decode_image(image: Image.Image, as_ids: bool = False) -> Raster:
    check_size(image.height, image.width)
    image.load()  # some formats turn themselves as they load, and then drop the tag
    orientation, known, is_grey = orientation_of(image), None, False
    # `convert` would clip deep grey to white.
    if image.mode.startswith(("I", "F")) or (as_ids and image.mode == "L"):
        if "transparency" in image.info:
            known = np.asarray(image) != image.info["transparency"]
    elif not (as_ids and image.mode == "P"):
        is_grey = image.mode in ("1", "L", "LA")
        mode = "RGBA" if image.has_transparency_data else "RGB"
        image = image if image.mode == mode else image.convert(mode)
    return Raster(np.atleast_3d(np.asarray(image)), known, is_grey=is_grey).upright(orientation)


def _decode_and_close(image: ImageFile.ImageFile, path: Path, as_ids: bool) -> Raster:
    with image:
        check_size(image.height, image.width)
        if image.format not in FORMATS_WITH_A_PRIMARY_IMAGE:
            check_single(getattr(image, "n_frames", 1))
        deep = decode_shallow_ids(image, path) if as_ids else None
        deep = deep or decode_deep(image, path)
        return decode_image(image, as_ids) if deep is None else deep.upright(orientation_of(image))


def orientation_of(image: Image.Image) -> object:
    try:
        # The base class's method, because a PNG's own would decode the pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except MemoryError:
        raise
    except Exception:  # bad EXIF fails in many ways, and the pixels are still sound
        return None


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(16)


def _open(source: str | io.BytesIO, start: bytes) -> ImageFile.ImageFile:
    """`Image.open` without its limit on pixels, whose warning only a global filter can silence."""
    for name in _formats():
        factory, accepts = Image.OPEN[name]
        if accepts and accepts(start) is True:
            if isinstance(source, io.BytesIO):
                source.seek(0)
            try:
                return factory(source, "")  # type: ignore[arg-type]
            except SyntaxError, LookupError, TypeError, struct.error:
                continue  # that is how a plugin declines a file
            except (RuntimeError, Image.DecompressionBombError) as error:
                raise OSError(str(error)) from error
    raise UnidentifiedImageError("not an image in a known format")


def _open_without_metadata(path: Path) -> ImageFile.ImageFile:
    content, exif = metadata.without_metadata(path.read_bytes())
    image = _open(io.BytesIO(content), content[:16])
    if exif:
        image.info["exif"] = exif
    return image


@cache
def _formats() -> list[str]:
    import pillow_heif

    pillow_heif.register_heif_opener()
    Image.init()
    return [name for name in FORMATS if name in Image.OPEN]


def _refuse_by_kind(path: Path, start: bytes) -> None:
    """Pillow does not say why it declines a file. Name the sound kinds that it is known to."""
    for signature, kind in UNSUPPORTED_STARTS.items():
        if start.startswith(signature):
            raise unsupported(kind)
    if start.startswith(metadata.JPEG_START):
        for marker, segment in metadata.jpeg_segments(path.read_bytes()):
            begins_frame = marker in (0xC0, 0xC1, 0xC2, 0xC3) and len(segment) > 4
            if begins_frame and segment[4] != 8:
                raise unsupported(f"{segment[4]}-bit JPEG")
