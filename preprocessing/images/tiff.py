"""TIFF files as stores: what their bands mean, and where they have no data."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from dpyseg.preprocessing.images.levels import alpha_to_bytes, rescaled
from dpyseg.preprocessing.images.nodata import known_in
from dpyseg.preprocessing.images.raster import (
    FLIPPED_COLUMNS,
    FLIPPED_ROWS,
    TRANSPOSED,
    ImageError,
    Raster,
    check_size,
    common_mask,
    too_many_bands,
    unsupported,
)
from dpyseg.preprocessing.images.stores import Header, cut
from dpyseg.preprocessing.images.tiff_pages import Pages, band_names, find_pages
from dpyseg.preprocessing.images.tiff_tiles import check_readable, chunk_of, read_page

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
FIRST_BAND = np.zeros(1, int)


@dataclass(frozen=True, eq=False)
class TiffStore:
    """A file's header. The file is open only while it is read, so this can be pickled."""

    path: Path
    header: Header
    pages: Pages
    orientation: object
    #: The colour space of values that are converted as they are read, or "" if they are not.
    converted: str

    @classmethod
    def open(cls, path: Path, frame: int | None = None) -> TiffStore:
        """The file's one image, or the page at which a PIL image stands."""
        with TiffFile(path) as file:
            pages = find_pages(file, frame)
            page = pages.planes[0].page(file)
            space, alphas = _colour_space(page) if pages.each == "image" else ("", ())
            check_readable(page)
            shape, chunk = (page.imagelength, page.imagewidth), chunk_of(page)
            count = len(pages.planes) * page.samplesperpixel
            if pages.each == "row":
                count, shape = page.imagewidth, (len(pages.planes), page.imagelength)
                chunk = 1, page.imagelength
            becomes_rgb = space not in ("", "grey", "RGB")
            if becomes_rgb:
                count, alphas = 3 + len(alphas), (3,) * len(alphas)
            converted = space if becomes_rgb or _is_shallow(page) else ""
            orientation = page.tags.valueof("Orientation")
            header = Header(
                shape[::-1] if orientation in TRANSPOSED else shape,
                count,
                is_colour=space not in ("", "grey"),
                alphas=alphas,
                names=() if becomes_rgb else band_names(file, page, count),
                nodata=None if converted else _nodata(page),
                inverted=page.photometric == PHOTOMETRIC.MINISWHITE,
                premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
                chunk=chunk[::-1] if orientation in TRANSPOSED else chunk,
            )
        return cls(path.absolute(), header, pages, orientation, converted)

    def read(self, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray) -> Raster:
        height, width = shape = self.header.shape
        rows = height - 1 - rows if self.orientation in FLIPPED_ROWS else rows
        columns = width - 1 - columns if self.orientation in FLIPPED_COLUMNS else columns
        if transposed := self.orientation in TRANSPOSED:
            rows, columns, shape = columns, rows, (width, height)
        with TiffFile(self.path) as file:
            raster = self._stored(file, rows, columns, bands)
            if self.pages.mask:
                unmasked = _unmasked(self.pages.mask.page(file), shape, rows, columns)
                raster = Raster(raster.samples, common_mask(raster.known, unmasked))
        return raster.upright(TRANSPOSED[0] if transposed else None)

    def _stored(
        self, file: TiffFile, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray
    ) -> Raster:
        planes = self.pages.planes
        if self.pages.each == "row":
            lines = [
                read_page(plane.page(file), columns, bands, FIRST_BAND, plane.skipped)[..., 0]
                for plane in (planes[row] for row in rows)
            ]
            return Raster(np.stack(lines))
        if self.converted:
            raster = self._converted(planes[0].page(file), rows, columns)
            return Raster(raster.samples[..., bands], raster.known)
        own_planes, own_bands = np.divmod(bands, self.header.count // len(planes))
        parts = [
            read_page(plane.page(file), rows, columns, own_bands[own_planes == n], plane.skipped)
            for n, plane in enumerate(planes)
            if n in own_planes
        ]
        return Raster(parts[0] if len(parts) == 1 else np.dstack(parts))

    def _converted(self, page: TiffPage, rows: np.ndarray, columns: np.ndarray) -> Raster:
        """All the bands. The nodata value is one of the values before they are converted."""
        space = self.converted
        if space == "YCbCr":
            samples = _ycbcr_as_rgb(page, self.path, rows, columns)
        else:
            samples = read_page(page, rows, columns, np.arange(page.samplesperpixel))
        colours, alpha = np.split(samples, [samples.shape[2] - len(self.header.alphas)], 2)
        known = known_in(colours, _nodata(page))
        if space not in ("palette", "CMYK", "Lab"):
            return Raster(_filling_type(page, samples), known)
        samples = _as_rgb(page, space, colours)
        if alpha.size:
            samples = np.dstack([samples, alpha_to_bytes(_filling_type(page, alpha))])
        return Raster(samples, known)


def decode_tiff(path: Path) -> Raster:
    """All of a file that must be grey or colour, such as a mask or labels."""
    store = TiffStore.open(path)
    header = store.header
    if not header.is_plain:
        raise too_many_bands(header.count, "a TIFF that is neither grey nor colour")
    check_size(*header.shape)
    raster = store.read(*map(np.arange, (*header.shape, header.count)))
    colours = raster.samples[..., : header.count - len(header.alphas)]
    known = common_mask(raster.known, known_in(colours, header.nodata))
    return Raster(raster.samples, known, header.inverted, header.premultiplied)


def _colour_space(page: TiffPage) -> tuple[str, tuple[int, ...]]:
    """The name of the space of the first bands, and which of the further bands are alpha."""
    if page.photometric not in SPACES:
        name = getattr(page.photometric, "name", page.photometric)
        raise unsupported(f"a TIFF in the colour space {name}")
    (space, bands), count = SPACES[page.photometric], page.samplesperpixel
    extras = enumerate(page.extrasamples, count - len(page.extrasamples))
    tagged = [band for band, kind in extras if kind in ALPHAS]
    found = count - (count - 1 in tagged)
    if space == "grey" and found == 3 and tagged in ([], [3]):
        space, bands = "RGB", 3  # GDAL declares colour of more than 8 bits so
    if space == "YCbCr" and found == 1:
        space, bands = "grey", 1
    if space == "CMYK" and page.tags.valueof("InkSet", 1) != 1:
        raise unsupported("a TIFF with inks other than CMYK")
    if found > bands and space not in ("grey", "RGB"):
        raise unsupported(f"a {space} TIFF with further bands that are not alpha")
    if found < bands:
        raise unsupported(f"a {space} TIFF with {found} of its {bands} bands")
    return space, tuple(band for band in tagged if band >= bands)


def _is_shallow(page: TiffPage) -> bool:
    return isinstance(page.bitspersample, int) and page.bitspersample < 8


def _filling_type(page: TiffPage, samples: np.ndarray) -> np.ndarray:
    """Bytes are taken to run to 255, so samples of fewer bits are scaled up."""
    if _is_shallow(page) and samples.dtype.kind in "bu":
        return rescaled(samples, 2**page.bitspersample - 1)
    return samples


def _ycbcr_as_rgb(page: TiffPage, path: Path, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if page.samplesperpixel == 3 and page.compression == COMPRESSION.JPEG:
        samples = read_page(page, rows, columns, np.arange(3))
        if page.axes[-1] == "S":  # the JPEG decoder has converted these, but cannot convert planes
            return samples
        size = len(columns), len(rows)
        return np.asarray(Image.frombytes("YCbCr", size, samples.tobytes()).convert("RGB"))
    check_size(page.imagelength, page.imagewidth)
    if page.samplesperpixel != 3 or page.bitspersample != 8:
        raise unsupported("a YCbCr TIFF with alpha or with more than 8 bits")
    # libtiff knows the subsampling and the coefficients. It is given a copy in which this page
    # comes first and has no orientation, since it cannot reach every page and only half turns one.
    content, layout = bytearray(path.read_bytes()), page.parent.tiff
    struct.pack_into(layout.offsetformat, content, layout.offsetsize, page.offset)
    if (tag := page.tags.get("Orientation")) is not None:
        struct.pack_into(f"{layout.byteorder}H", content, tag.valueoffset, 1)
    return cut(imagecodecs.tiff_decode(content, index=0, asrgb=True), rows, columns, np.arange(3))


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
    size = colours.shape[1], colours.shape[0]
    return np.asarray(Image.frombytes(space.upper(), size, high_bytes.tobytes()).convert("RGB"))


def _unmasked(
    mask: TiffPage, shape: tuple[int, int], rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """For some pixels of an image of `shape`, whose mask may be smaller than that."""
    rows = (2 * rows + 1) * mask.imagelength // (2 * shape[0])
    columns = (2 * columns + 1) * mask.imagewidth // (2 * shape[1])
    return read_page(mask, rows, columns, FIRST_BAND)[..., 0] != 0


def _nodata(page: TiffPage) -> float | None:
    try:  # tifffile's own `nodata` is 0 both when there is none and when it cannot be parsed
        return float(str(page.tags.valueof(GDAL_NODATA)).replace(",", "."))
    except ValueError:
        return math.nan if page.is_geotiff else None
