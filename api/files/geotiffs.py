"""Writing labels and maps as GeoTIFFs that lie where their image does."""

import os
from pathlib import Path

import numpy as np

from dpyseg.analysis.label_files import MARK, NO_SEGMENT_IN_16_BITS, stored_ids
from dpyseg.api.files.georeferencing import (
    Georeferencing,
    georeferencing_of,
    quiet_rasterio,
    require_rasterio,
)
from dpyseg.api.files.sources import files_of_source
from dpyseg.api.files.writing import atomically
from dpyseg.preprocessing.images.bands import Bands
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.raster import ImageError, errors_named
from dpyseg.preprocessing.images.reading import name_of, open_assembly


def save_geotiff(
    path: str | os.PathLike, labels: np.ndarray, like: str | os.PathLike | Bands
) -> None:
    """Write labels as a GeoTIFF with an image's georeferencing. It needs the extra ``geo``.

    Parameters
    ----------
    path
        The file to write or replace.
    labels
        (H, W) ids, upright and at the image's size, as dpyseg gives them. `NO_SEGMENT` becomes
        nodata, which is 65535 in 16 bits or, if the ids need 32, -1. Floats, such as a map of
        uncertainty, are kept as they are, with NaN for nodata.
    like
        The georeferenced file, or the `Bands`, that the labels are of.

    Examples
    --------
    >>> import dpyseg, numpy as np, rasterio
    >>> grid = {"crs": "EPSG:32622", "transform": rasterio.Affine(30, 0, 600_000, 0, -30, 0)}
    >>> with rasterio.open("scene.tif", "w", "GTiff", 60, 40, 1, dtype="uint8", **grid) as scene:
    ...     scene.write(np.tile(np.uint8([50, 200]).repeat(30), (40, 1)), 1)
    >>> dpyseg.save_geotiff("labels.tif", dpyseg.segment("scene.tif").labels, like="scene.tif")
    >>> with rasterio.open("labels.tif") as saved:
    ...     saved.bounds.right, saved.nodata
    (601800.0, 65535.0)
    """
    require_rasterio("save_geotiff")
    path, values = Path(path), np.asarray(labels)
    if values.ndim != 2 or values.dtype.kind not in "buif":
        raise ValueError(f"labels must be (H, W) ids, not {values.dtype} of shape {values.shape}")
    if (place := georeferencing_of(like)) is None:
        open_assembly(like)  # which gives the cause, if the image cannot be read at all
        raise ImageError(f"{name_of(like)}: it has no georeferencing: give a GeoTIFF's path")
    if path.exists() and any(map(path.samefile, files_of_source(like))):
        raise ValueError(f"{path} is the image itself: choose another path")
    if values.dtype.kind == "f":
        values = values.astype(np.promote_types(values.dtype, np.float32))
    else:
        values = stored_ids(values)
    with errors_named(name_of(like)):
        content = geotiff(values, place)
    with atomically(path) as file:
        file.write(content)


def geotiff(values: np.ndarray, place: Georeferencing, known: np.ndarray | None = None) -> bytes:
    """Of upright `stored_ids`, floats, or bytes. Those have no value to spare, and need `known`."""
    values = place.stored(values)
    nodata = {"uint8": None, "uint16": NO_SEGMENT_IN_16_BITS, "int32": NO_SEGMENT}
    profile = {"height": place.shape[0], "width": place.shape[1], "count": 1, "dtype": values.dtype}
    profile |= {"crs": place.crs, "transform": place.transform, "rpcs": place.rpcs}
    profile |= {"tiled": True, "compress": "deflate", "bigtiff": "if_safer"}
    with quiet_rasterio() as rasterio, rasterio.MemoryFile() as memory:
        with memory.open("GTiff", nodata=nodata.get(values.dtype.name, np.nan), **profile) as file:
            file.update_tags(AREA_OR_POINT=place.area_or_point, TIFFTAG_IMAGEDESCRIPTION=MARK)
            if place.gcps:
                file.gcps = place.gcps, place.crs or rasterio.CRS()
            file.write(values, 1)
            if known is not None and not known.all():
                file.write_mask(place.stored(known))
        return bytes(memory.read())
