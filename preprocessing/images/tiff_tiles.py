"""Any part of a TIFF page, for which only the tiles or strips that hold it are decoded."""

from itertools import pairwise, product

import numpy as np
from tifffile import TIFF, TiffPage

from dpyseg.preprocessing.images.raster import ImageError, unsupported
from dpyseg.preprocessing.images.stores import cut


def check_readable(page: TiffPage) -> None:
    if page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise unsupported(f"the TIFF compression {name}")
    if page.dtype is None or page.dtype.kind == "c":
        kind = "complex" if page.sampleformat in (5, 6) else f"{page.bitspersample}-bit"
        raise unsupported(f"a TIFF with {kind} samples")
    if np.add(page.dataoffsets, page.databytecounts).max(initial=0) > page.parent.filehandle.size:
        raise ImageError("the TIFF file is truncated")


def chunk_of(page: TiffPage) -> tuple[int, int]:
    """The height and width of the least part that can be read."""
    if page.is_final:
        return 1, page.imagewidth
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return page.rowsperstrip, page.imagewidth


def read_page(
    page: TiffPage, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray, skipped: int = 0
) -> np.ndarray:
    """(rows, columns, bands) as they are stored. Each axis's indices ascend or descend."""
    check_readable(page)
    sizes = page.imagelength, page.imagewidth, page.samplesperpixel
    is_whole = all(len(x) >= size for x, size in zip((rows, columns, bands), sizes, strict=True))
    try:
        if is_whole and not skipped:
            return cut(_interleaved(page.asarray(squeeze=False)), rows, columns, bands)
        if not page.is_final:
            return _from_chunks(page, rows, columns, bands)
    except NotImplementedError as error:
        raise unsupported(f"this kind of TIFF ({error})") from error
    assert page.dtype is not None
    stored = page.dtype.newbyteorder(page.parent.byteorder)
    start = page.dataoffsets[0] + skipped * page.nbytes
    mapped = np.asarray(page.parent.filehandle.memmap_array(stored, page.shaped, start))
    return cut(_interleaved(mapped), rows, columns, bands).astype(page.dtype)


def _interleaved(shaped: np.ndarray) -> np.ndarray:
    """A view as (H, W, bands) of tifffile's (planes, depth, H, W, interleaved bands)."""
    return shaped[0, 0] if len(shaped) == 1 else np.moveaxis(shaped[:, 0, :, :, 0], 0, -1)


def _from_chunks(
    page: TiffPage, rows: np.ndarray, columns: np.ndarray, bands: np.ndarray
) -> np.ndarray:
    height, width = chunk_of(page)
    depth = page.shaped[-1]  # the bands in each chunk
    down, across = -(-page.imagelength // height), -(-page.imagewidth // width)
    result = np.full((len(rows), len(columns), len(bands)), page.fillvalue, page.dtype)
    groups = product(_by_chunk(bands, depth), _by_chunk(rows, height), _by_chunk(columns, width))
    for (plane, own_bands), (row, own_rows), (column, own_columns) in groups:
        index = (plane * down + row) * across + column
        if page.dataoffsets[index] and page.databytecounts[index]:  # a sparse file omits some
            page.parent.filehandle.seek(page.dataoffsets[index])
            content = page.parent.filehandle.read(page.databytecounts[index])
            chunk = page.decode(
                content, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader
            )[0]
            assert chunk is not None
            result[own_rows, own_columns, own_bands] = cut(
                chunk[0],
                rows[own_rows] % height,
                columns[own_columns] % width,
                bands[own_bands] % depth,
            )
    return result


def _by_chunk(indices: np.ndarray, size: int) -> list[tuple[int, slice]]:
    """The chunks along one axis that hold any of the indices, and which those are."""
    chunks = indices // size
    edges = [0, *(np.flatnonzero(np.diff(chunks)) + 1), len(indices)]
    return [(int(chunks[start]), slice(start, stop)) for start, stop in pairwise(edges)]
