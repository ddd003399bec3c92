"""Files of which Pillow loses a part: all but 8 bits of a colour, or a BMP's alpha."""

import re
import struct
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageFile

from dpyseg.preprocessing.images.levels import rescaled
from dpyseg.preprocessing.images.metadata import without_metadata
from dpyseg.preprocessing.images.raster import ImageError, Raster, check_bands, check_size

CODESTREAM_START = b"\xff\x4f\xff\x51"  # of JPEG 2000, which gives the bands and depth after it
HEADER_BYTES = 2**16
#: What a stored 1 becomes in a byte, for each of Pillow's layouts.
SHALLOW_GREY_STEPS = {"1": 255, "L;2": 85, "L;4": 17}


def decode_deep(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    """The file's values at their full depth, or None if Pillow would lose nothing."""
    return DECODERS[image.format](image, path) if image.format in DECODERS else None


def decode_shallow_ids(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    """The values of a grey PNG of under 8 bits, which decoders scale up to a byte, or else None."""
    layout = _png_layout(image) if image.format == "PNG" else ""
    if layout not in SHALLOW_GREY_STEPS:
        return None
    samples = _png_samples(image, path)
    known = samples[..., 1] != 0 if samples.shape[2] == 2 else None
    return Raster(samples[..., :1] // SHALLOW_GREY_STEPS[layout], known)


def _png_layout(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)  # if it is interlaced


def _png(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    layout = _png_layout(image)
    deep_colour = layout.endswith(";16B") and not image.mode.startswith("I")
    # Pillow scales 2- and 4-bit grey up to a byte, but not the value that is transparent.
    if not (deep_colour or (layout in ("L;2", "L;4") and "transparency" in image.info)):
        return None
    return Raster(_png_samples(image, path))


def _png_samples(image: ImageFile.ImageFile, path: Path) -> np.ndarray:
    content, exif = without_metadata(path.read_bytes())  # libpng would complain of odd profiles
    if exif:  # Pillow finds EXIF that follows the pixels only by decoding them
        image.info["exif"] = exif
    return np.atleast_3d(imagecodecs.png_decode(content))


def _jpeg2000(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    content = path.read_bytes()
    signed, last_bit = divmod(content[content.index(CODESTREAM_START) + 42], 128)
    bits = last_bit + 1
    pillow_is_exact = not signed and (bits == 8 or (image.mode == "I;16" and bits <= 16))
    if pillow_is_exact and 8 < bits < 16:  # it shifts the values up to the top of their type
        return Raster(np.atleast_3d(np.asarray(image)), gain=2 ** (16 - bits))
    if pillow_is_exact or image.mode in ("P", "PA", "CMYK"):
        return None
    try:
        samples = np.atleast_3d(imagecodecs.jpeg2k_decode(content))
    except NotImplementedError:  # only Pillow reads bands that differ in size or depth
        return None
    if signed or bits > 16:
        return Raster(samples)
    gain = 65535 / (2**bits - 1) if bits > 8 else 1
    return Raster(rescaled(samples, 2**bits - 1), gain=gain)


def jpeg2000_shape(content: bytes) -> tuple[int, int, int]:
    """Height, width and bands, which are 0 if the file ends before them."""
    header = content.partition(CODESTREAM_START)[2][:38].ljust(38, b"\0")
    right, bottom, left, top, bands = struct.unpack(">4x4I16xH", header)
    return bottom - top, right - left, bands


def decode_jpeg2000_bands(content: bytes) -> Raster:
    """A file with more than four bands, which Pillow declines."""
    shape = jpeg2000_shape(content)
    check_bands(shape[2])
    check_size(*shape)
    return Raster(imagecodecs.jpeg2k_decode(content, planar=False))


def _pnm(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    codec, _, offset, arguments = image.tile[0]
    if image.mode != "RGB" or codec == "raw" or not isinstance(arguments, tuple):
        return None
    white, count = arguments[-1], image.height * image.width * 3
    if white < 256:
        return None
    body = path.read_bytes()[offset:]
    if codec == "ppm_plain":
        values = np.array(re.sub(rb"#[^\r\n]*", b"", body).split()[:count], np.uint16)
    else:
        values = np.frombuffer(body, ">u2", min(count, len(body) // 2))
    if len(values) < count:
        raise ImageError("the file is truncated")
    return Raster(rescaled(values.reshape(image.height, image.width, 3), white))


def _heif(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    import pillow_heif

    if image.info.get("bit_depth", 8) <= 8:
        return None
    content, _ = without_metadata(path.read_bytes())
    file = pillow_heif.open_heif(content, convert_hdr_to_8bit=False)
    primary = file[file.primary_index]
    return Raster(np.atleast_3d(np.array(primary)), premultiplied=primary.premultiplied_alpha)


def _avif(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    content, _ = without_metadata(path.read_bytes())
    settings = re.search(rb"av1C..(.)", content[:HEADER_BYTES], re.DOTALL)
    if not (settings and ord(settings[1]) & 0x40):  # the flag for more than 8 bits
        return None
    return Raster(np.atleast_3d(imagecodecs.avif_decode(content)))


def _bmp(image: ImageFile.ImageFile, path: Path) -> Raster | None:
    """Pillow heeds the alpha mask of a version 4 or 5 header only if colour masks are in use too.

    A 40-byte header has no such mask, and leaves the fourth byte undefined.
    """
    _, _, offset, layout = image.tile[0]
    if not isinstance(layout, tuple) or layout[0] != "BGRX":
        return None
    content = path.read_bytes()
    (header_size,) = struct.unpack_from("<I", content, 14)
    if header_size not in (108, 124) or content[66:70] != b"\0\0\0\xff":
        return None
    samples = np.asarray(
        Image.frombytes("RGBA", image.size, content[offset:], "raw", "BGRA", *layout[1:])
    )
    return Raster(samples) if samples[..., 3].any() else None  # some writers leave it all 0


DECODERS = {
    "PNG": _png,
    "JPEG2000": _jpeg2000,
    "PPM": _pnm,
    "HEIF": _heif,
    "AVIF": _avif,
    "BMP": _bmp,
}
