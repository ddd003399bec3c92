"""Which pages of a TIFF file hold its image, its masks and the names of its bands."""

import struct
from contextlib import suppress
from itertools import takewhile
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from tifffile import PHOTOMETRIC, TiffFile, TiffFileError, TiffPage

from dpyseg.preprocessing.images.arrays import has_bands_last
from dpyseg.preprocessing.images.raster import ImageError, check_single

GDAL_METADATA = 42112
BAND_AXES = "CSE"  # tifffile's letters for channel, sample and wavelength
REFUSED_AXES = {"T": "time series", "Z": "volume"}


class Plane(NamedTuple):
    """Where a page is, so that it can be opened again without those before it."""

    offset: int
    place: tuple[int, ...]
    skipped: int = 0  #: planes between that page and this, if the file lists only the first

    @classmethod
    def of(cls, page: TiffPage) -> Plane:
        return cls(page.offset, page.treeindex)

    def page(self, file: TiffFile) -> TiffPage:
        file.filehandle.seek(self.offset)
        return TiffPage(file, self.place)


class Pages(NamedTuple):
    planes: tuple[Plane, ...]
    #: What each plane is. tifffile writes an (H, W, B) array as a page for each row.
    each: Literal["image", "channel", "row"]
    mask: Plane | None


def find_pages(file: TiffFile, frame: int | None) -> Pages:
    """Those of the file's one image, or the page at which a PIL image stands.

    Pillow opens every file at frame 0, so that frame means the first page only in a series of them.
    """
    families = [_with_sub_pages(page.aspage()) for page in file.pages]
    pages = [families[frame][0]] if frame else _image_pages(families)
    first = pages[0]
    count = 1 if frame else _plane_count(file, pages)
    if count > 1:
        first_will_do = frame == 0 and count == len(pages) and _largest(pages)[0] is families[0][0]
        if stack := _stack(file, pages, count, first_will_do):
            masks = [page for family in families for page in family if _is_mask(page)]
            return stack._replace(mask=_finest(masks))
        check_single(1 if first_will_do else count)
    return Pages((Plane.of(first),), "image", _finest(_masks(first, families)))


def band_names(file: TiffFile, page: TiffPage, count: int) -> tuple[str, ...]:
    """From GDAL's, OME's or ImageJ's metadata. Any that cannot be read is ignored."""
    with suppress(ElementTree.ParseError):
        if text := page.tags.valueof(GDAL_METADATA):
            items = ElementTree.fromstring(text).iterfind("Item[@role='description']")
            if named := {item.get("sample"): item.text or "" for item in items}:
                return tuple(named.get(str(band), "") for band in range(count))
        if text := file.ome_metadata:
            channels = ElementTree.fromstring(text).findall("{*}Image/{*}Pixels/{*}Channel")
            return tuple(own.get("Name", "") for own in channels) * (len(channels) == count)
    labels = (file.imagej_metadata or {}).get("Labels")
    if isinstance(labels, list) and len(labels) == count:
        return tuple(str(label).partition("\n")[0] for label in labels)
    return ()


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


def _finest(masks: list[TiffPage]) -> Plane | None:
    """A pyramid has a mask for each of its levels."""
    return Plane.of(_largest(masks)[0]) if masks else None


def _image_pages(families: list[list[TiffPage]]) -> list[TiffPage]:
    """The pages that are neither masks nor smaller copies, wherever in the file they are."""
    pictures = [[page for page in family if not _is_mask(page)] for family in families]
    pages = [page for family in pictures for page in _largest(family)]
    pages = [page for page in pages if not page.is_reduced] or _largest(pages)
    if not pages:
        raise ImageError("the TIFF file is truncated or damaged")
    return pages


def _plane_count(file: TiffFile, pages: list[TiffPage]) -> int:
    count = max(len(pages), pages[0].imagedepth)
    # These may list only the first page of a large stack.
    if file.is_imagej or (file.is_shaped and '"truncated"' in pages[0].description):
        count = max(count, file.series[0].size // pages[0].size)
    return count


def _stack(file: TiffFile, pages: list[TiffPage], count: int, first_will_do: bool) -> Pages | None:
    """The pages as one image, if the metadata says that they are."""
    first = pages[0]
    series = next((s for s in file.series if s.keyframe.offset == first.offset), file.series[0])
    sizes = [(a, n) for a, n in zip(series.axes, series.shape, strict=True) if n > 1 or a in "YX"]
    axes, shape = "".join(axis for axis, _ in sizes), tuple(size for _, size in sizes)
    if first_will_do and "C" not in axes:
        return None
    for axis, kind in REFUSED_AXES.items():
        if axis in axes or (axis == "Z" and first.imagedepth > 1):
            raise ImageError(
                f"it is a {kind} of {count} pages, and only a single image can be segmented: "
                "save the one you want on its own, with its channels"
            )
    if series.is_multifile or series.size != count * first.size:
        return None
    planes = tuple(
        [Plane.of(first)._replace(skipped=number) for number in range(count)]
        if series.is_truncated
        else [Plane(page.offset, page.treeindex) for page in series.pages if page is not None]
    )
    if axes == "QYX" and series.kind == "shaped":  # an array, whose axes were not named
        axes = "YXC" if has_bands_last(shape) else "CYX"
    if len(planes) == count == shape[0]:
        if axes[0] in BAND_AXES and axes[1:] == first.axes:
            return Pages(planes, "channel", None)
        if axes[:-1] == "YX" and axes[-1] in BAND_AXES and first.samplesperpixel == 1:
            return Pages(planes, "row", None)
    return None
