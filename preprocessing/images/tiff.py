"""TIFF files: which page is the image, what its bands mean, and where it has no data."""

import math
import struct
from itertools import takewhile
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile, TiffFileError, TiffPage

from dpyseg.preprocessing.images.enlarging import stretch
from dpyseg.preprocessing.images.levels import alpha_to_bytes, rescaled
from dpyseg.preprocessing.images.raster import (
    ImageError,
    Raster,
    check_single,
    check_size,
    too_many_bands,
    unsupported,
)

#: The colour spaces that can be read, each with its name and its number of bands.
SPACES: dict[int, tuple[str, int]] = {
    PHOTOMETRIC.MINISWHITE: ("grey", 1),
    PHOTOMETRIC.MINISBLACK: ("grey", 1),
    PHOTOMETRIC.RGB: ("RGB", 3),
    PHOTOMETRIC.PALETTE: ("palette", 1),
    PHOTOMETRIC.SEPARATED: ("CMYK", 4),
    PHOTOMETRIC.YCBCR: ("YCbCr", 3),
    PHOTOMETRIC.CIELAB: ("Lab", 3),
    PHOTOMETRIC.ICCLAB: ("Lab", 3),
}
ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
GDAL_NODATA = 42113


def decode_tiff(path: Path, frame: int | None = None) -> Raster:
    """The file's one image, or the page at which a PIL image stands.

    Pillow opens every file at frame 0, so that frame means the first page only in a series of them.
    """
    with TiffFile(path) as file:
        families = [_with_sub_pages(page.aspage()) for page in file.pages]
        page = families[frame][0] if frame else _image_page(file, families, frame == 0)
        space, bands = _colour_space(page)
        samples = _ycbcr_as_rgb(page, path) if space == "YCbCr" else _samples(page)
        colours, alpha = samples[..., :bands], samples[..., bands:]
        known = _unmasked(page, _masks(page, families)) & ~_nodata(page, colours)
        if space in ("palette", "CMYK", "Lab"):
            samples = _as_rgb(page, space, colours)
            if alpha.size:
                samples = np.dstack([samples, alpha_to_bytes(_filling_type(page, alpha))])
        else:
            samples = _filling_type(page, samples)
        return Raster(
            samples,
            None if known.all() else known,
            inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
            premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        ).upright(page.tags.valueof("Orientation"))


def _with_sub_pages(page: TiffPage) -> list[TiffPage]:
    try:
        return [page, *(each.aspage() for each in page.pages or ())]
    except TiffFileError, IndexError, struct.error:  # editors copy the tag without its pages
        return [page]


def _is_mask(page: TiffPage) -> bool:
    return page.is_mask or page.photometric == PHOTOMETRIC.MASK


def _masks(page: TiffPage, families: list[list[TiffPage]]) -> list[TiffPage]:
    """All the masks in a file of one image. In a series, those in or just after the page."""
    if sum(not (_is_mask(first) or first.is_reduced) for first, *_ in families) > 1:
        own = next(index for index, family in enumerate(families) if page in family)
        following = takewhile(lambda family: _is_mask(family[0]), families[own + 1 :])
        families = [families[own], *following]
    return [each for family in families for each in family if _is_mask(each)]


def _largest(pages: list[TiffPage]) -> list[TiffPage]:
    areas = [page.imagelength * page.imagewidth for page in pages]
    most = max(areas, default=0)
    return [page for page, area in zip(pages, areas, strict=True) if area == most]


def _image_page(file: TiffFile, families: list[list[TiffPage]], first_will_do: bool) -> TiffPage:
    """The one page that is neither a mask nor a smaller copy, wherever in the file it is."""
    pictures = [[page for page in family if not _is_mask(page)] for family in families]
    pages = [page for family in pictures for page in _largest(family)]
    pages = [page for page in pages if not page.is_reduced] or _largest(pages)
    if not pages:
        raise ImageError("the TIFF file is truncated or damaged")
    count = max(len(pages), pages[0].imagedepth)
    if file.is_imagej:  # which lists only the first page of a large stack
        count = max(count, file.series[0].size // pages[0].size)
    if count > 1:
        sizes = dict(zip(file.series[0].axes, file.series[0].shape, strict=True))
        if sizes.get("C", 1) > 1:
            raise too_many_bands(sizes["C"], f"a stack of {count} pages")
    if not (first_will_do and count == len(pages) and _largest(pages)[0] is families[0][0]):
        check_single(count)
    return pages[0]


def _colour_space(page: TiffPage) -> tuple[str, int]:
    """The name of the space, and how many bands it takes. Only alpha may follow those."""
    if page.photometric not in SPACES:
        raise unsupported(f"a TIFF in the colour space {_name(page.photometric)}")
    space, bands = SPACES[page.photometric]
    alpha = bool(page.extrasamples) and page.extrasamples[-1] in ALPHAS
    found = page.samplesperpixel - alpha
    if space == "grey" and found == 3 and not set(page.extrasamples[:2]) & set(ALPHAS):
        return "RGB", 3  # GDAL declares colour of more than 8 bits so
    if space == "YCbCr" and found == 1:
        return "grey", 1
    if space == "CMYK" and page.tags.valueof("InkSet", 1) != 1:
        raise unsupported("a TIFF with inks other than CMYK")
    if found > bands:
        raise too_many_bands(page.samplesperpixel, f"{space}, and extra bands that are not alpha")
    if found < bands:
        raise unsupported(f"a {space} TIFF with {found} of its {bands} bands")
    return space, bands


def _name(code: int) -> str:
    return getattr(code, "name", str(code))


def _check_readable(page: TiffPage) -> None:
    check_size(page.imagelength, page.imagewidth)
    if page.compression not in TIFF.DECOMPRESSORS:
        raise unsupported(f"the TIFF compression {_name(page.compression)}")
    if page.dtype is None or page.dtype.kind == "c":
        kind = "complex" if page.sampleformat in (5, 6) else f"{page.bitspersample}-bit"
        raise unsupported(f"a TIFF with {kind} samples")
    if np.add(page.dataoffsets, page.databytecounts).max(initial=0) > page.parent.filehandle.size:
        raise ImageError("the TIFF file is truncated")


def _samples(page: TiffPage) -> np.ndarray:
    """(H, W, bands), as they are stored."""
    _check_readable(page)
    try:
        samples = page.asarray()
    except NotImplementedError as error:
        raise unsupported(f"this kind of TIFF ({error})") from error
    samples = np.moveaxis(samples, 0, -1) if page.axes[0] == "S" else samples
    return samples.reshape(page.imagelength, page.imagewidth, -1)


def _filling_type(page: TiffPage, samples: np.ndarray) -> np.ndarray:
    """Bytes are taken to run to 255, so samples of fewer bits are scaled up."""
    bits = page.bitspersample
    if isinstance(bits, int) and bits < 8 and samples.dtype.kind in "bu":
        return rescaled(samples, 2**bits - 1)
    return samples


def _ycbcr_as_rgb(page: TiffPage, path: Path) -> np.ndarray:
    if page.samplesperpixel == 3 and page.compression == COMPRESSION.JPEG:
        samples = _samples(page)
        if page.axes[-1] == "S":  # the JPEG decoder has converted these, but cannot convert planes
            return samples
        size = page.imagewidth, page.imagelength
        return np.asarray(Image.frombytes("YCbCr", size, samples.tobytes()).convert("RGB"))
    _check_readable(page)
    if page.samplesperpixel != 3 or page.bitspersample != 8:
        raise unsupported("a YCbCr TIFF with alpha or with more than 8 bits")
    # libtiff knows the subsampling and the coefficients. It is given a copy in which this page
    # comes first and has no orientation, since it cannot reach every page and only half turns one.
    content, layout = bytearray(path.read_bytes()), page.parent.tiff
    struct.pack_into(layout.offsetformat, content, layout.offsetsize, page.offset)
    if (tag := page.tags.get("Orientation")) is not None:
        struct.pack_into(f"{layout.byteorder}H", content, tag.valueoffset, 1)
    return imagecodecs.tiff_decode(content, index=0, asrgb=True)[..., :3]


def _as_rgb(page: TiffPage, space: str, colours: np.ndarray) -> np.ndarray:
    """(H, W, 3) uint8 from a palette's indices, CMYK or Lab."""
    if space == "palette":
        if page.colormap is None:
            raise ImageError("the TIFF file has lost its palette")
        # The table should have 16 bits, but some programs fill only the low 8.
        table = page.colormap.T >> (8 if page.colormap.max() > 255 else 0)
        return table.astype(np.uint8)[colours[..., 0].astype(np.uint16)]
    if colours.dtype.kind == "f" or page.bitspersample not in (8, 16):
        raise unsupported(f"a {space} TIFF of other than 8- or 16-bit integers")
    high_bytes = (colours >> (page.bitspersample - 8)).astype(np.uint8)
    if page.photometric == PHOTOMETRIC.ICCLAB:  # Pillow takes a and b with a sign, as in CIELAB
        high_bytes[..., 1:] ^= 128
    size = page.imagewidth, page.imagelength
    return np.asarray(Image.frombytes(space.upper(), size, high_bytes.tobytes()).convert("RGB"))


def _unmasked(page: TiffPage, masks: list[TiffPage]) -> np.ndarray:
    """(H, W), or a scalar if there is no mask. A pyramid has one for each of its levels."""
    if not masks:
        return np.array(True)
    return stretch(_samples(_largest(masks)[0])[..., 0] != 0, (page.imagelength, page.imagewidth))


def _nodata(page: TiffPage, colours: np.ndarray) -> np.ndarray:
    """(H, W), or a scalar if the file declares no such value."""
    try:  # tifffile's own `nodata` is 0 both when there is none and when it cannot be parsed
        value = float(str(page.tags.valueof(GDAL_NODATA)).replace(",", "."))
    except ValueError:
        if not page.is_geotiff:
            return np.array(False)
        value = math.nan
    if abs(value) > 1e38:  # the end of a float's range, which programs round as they write it
        matches = colours >= np.float64(1e38) if value > 0 else colours <= np.float64(-1e38)
    else:
        matches = colours == value
    missing = np.isnan(colours)
    usable = ~(matches | missing)
    least, most = (float(end(colours, where=usable, initial=0)) for end in (np.min, np.max))
    # With nodata 0, pure red is still a colour. But -9999 in any one band spoils the pixel.
    could_be_colour = colours.dtype == np.uint8 or 2 * least <= value <= 2 * most
    return missing.any(2) | (matches.all(2) if could_be_colour else matches.any(2))
