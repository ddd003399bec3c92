"""Where an image lies on the Earth, as GDAL reads it.

rasterio is an extra, so it is imported only once a file's header has shown that it is needed.
"""

import hashlib
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import TiffFile

from dpyseg.api.files.sources import files_of_source
from dpyseg.preprocessing.images.decoding import JPEG2000_STARTS, is_tiff
from dpyseg.preprocessing.images.raster import ImageError, Raster, errors_named
from dpyseg.preprocessing.images.reading import ImageSource, name_of, open_assembly

INSTALL = "pip install '.[geo]'"
WGS84 = "EPSG:4326"  # whose longitude comes first in rasterio
#: ModelTiepoint, ModelTransformation and RPCCoefficient.
TIFF_TAGS = (33922, 34264, 50844)
#: How a GeoJP2 and a GMLJP2 box begin.
JPEG2000_BOXES = (b"uuid\xb1\x4b\xf8\xbd", b"gml.data")
HEADER_BYTES = 2**16
MOST_SHIFT = 0.5  # in pixels, between the corners of files that are one scene


@dataclass(frozen=True, eq=False)
class Georeferencing:
    """It places the pixels in the order in which they are stored. GDAL heeds no orientation."""

    shape: tuple[int, int]  #: height and width, as stored
    orientation: int  #: the file's tag, by which dpyseg turns its pixels upright
    crs: Any  #: of the transform or the control points, if it is known
    transform: Any
    gcps: list[Any]  #: ground control points, if there is no transform
    rpcs: Any  #: rational polynomial coefficients, which may come with either
    area_or_point: str

    @classmethod
    def read(cls, path: Path) -> Georeferencing | None:
        if not _has_coordinates(path):
            return None
        driver, orientation = "JP2OpenJPEG", 1
        if is_tiff(path):
            with TiffFile(path) as tiff:
                driver, orientation = "GTiff", tiff.pages.first.tags.valueof("Orientation")
        # With the driver named, GDAL cannot take the file for one that refers to others.
        with quiet_rasterio() as rasterio, rasterio.open(path.absolute(), driver=driver) as file:
            transform = None if file.transform.is_identity else file.transform
            gcps, gcp_crs = ([], None) if transform else file.gcps
            if not (transform or gcps or file.rpcs):
                return None
            orientation = int(orientation) if orientation in range(1, 9) else 1
            # GDAL 3.12 reads control points as if pixels were areas, and would write them back as
            # points with a shift in the wrong direction.
            meaning = "Area" if gcps else file.tags().get("AREA_OR_POINT", "Area")
            crs = gcp_crs or file.crs
            return cls(file.shape, orientation, crs, transform, gcps, file.rpcs, meaning)

    @property
    def digest(self) -> str:
        """A file beside the image can move it, and the image's own digest would not tell."""
        points = [point.asdict() for point in self.gcps]
        parts = str(self.crs), self.transform, points, self.rpcs, self.area_or_point
        return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]

    @property
    def world_crs(self) -> Any:
        """That of the coordinates which `world` gives, or None if it is unknown."""
        return self.crs if self.transform or self.gcps else WGS84

    def world(self, points: np.ndarray) -> np.ndarray:
        """(N, 2) coordinates of (N, 2) columns and rows, where the first pixel spans 0 to 1."""
        from rasterio.transform import GCPTransformer, RPCTransformer

        if self.transform:
            matrix = np.reshape(self.transform, (3, 3))[:2]
            # Not a matrix product, whose last bit can depend on a point's place in the array.
            return points[:, :1] * matrix[:, 0] + points[:, 1:] * matrix[:, 1] + matrix[:, 2]
        with (
            GCPTransformer(self.gcps)
            if self.gcps
            else RPCTransformer(self.rpcs, rpc_pixel_error_threshold=0.001)
        ) as model:
            return np.column_stack(model.xy(points[:, 1], points[:, 0], offset="ul"))

    @property
    def corners(self) -> np.ndarray:
        """(2, 2, 2): the coordinates of the upright image's corners."""
        points = np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * self.shape[::-1]
        return Raster(self.world(points).reshape(2, 2, 2)).upright(self.orientation).samples

    def stored(self, upright: np.ndarray) -> np.ndarray:
        """(H, W) values in the order that this places."""
        inverse = {6: 8, 8: 6}.get(self.orientation, self.orientation)
        values = Raster(upright).upright(inverse).samples
        if values.shape != self.shape:
            raise ImageError(
                f"the labels have the shape {values.shape}, and its georeferencing {self.shape}"
            )
        return values


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


def require_rasterio(purpose: str) -> None:
    if not has_rasterio():
        raise ValueError(f"{purpose} needs rasterio: {INSTALL}")


@contextmanager
def quiet_rasterio() -> Iterator[Any]:
    """rasterio warns of any file without a transform, even one that is about to get others."""
    import rasterio

    unplaced = rasterio.errors.NotGeoreferencedWarning
    with warnings.catch_warnings(action="ignore", category=unplaced):
        yield rasterio


def is_georeferenced(source: ImageSource | None) -> bool:
    """Whether the headers of an image's files say so. This needs no rasterio."""
    return any(map(_has_coordinates, files_of_source(source)))


def georeferencing_of(source: ImageSource | None) -> Georeferencing | None:
    """None if the image has none, or rasterio is missing. A stack has that of its finest file."""
    if source is None or not (is_georeferenced(source) and has_rasterio()):
        return None
    files, pixels = files_of_source(source), 0
    if len(files) > 1 and (getattr(source, "use", None) or not all(map(_has_coordinates, files))):
        assembly = open_assembly(source)  # only if need be, since it decodes all but TIFFs
        used, pixels = {part.name for part in assembly.parts}, math.prod(assembly.shape)
        files = tuple(file for file in files if file.name in used)
    with errors_named(name_of(source)):
        placed = {file: place for file in files if (place := Georeferencing.read(file))}
        if not placed:
            return None
        finest = max(placed, key=lambda file: math.prod(placed[file].shape))
        if math.prod(placed[finest].shape) < pixels:
            unplaced = ", ".join(file.name for file in files if file not in placed)
            raise ImageError(f"{finest.name} is georeferenced, but not its finer {unplaced}")
        for file in (file for file in placed if file != finest):
            if difference := _difference(placed[finest], placed[file]):
                raise ImageError(
                    f"{finest.name} and {file.name} {difference}: leave one out with --bands or "
                    "`use`, or resample them to one grid"
                )
    return placed[finest]


def _difference(finest: Georeferencing, other: Georeferencing) -> str:
    if finest.world_crs != other.world_crs:
        return "are in different coordinate systems"
    corners = finest.corners
    pixel = math.dist(corners[0, 0], corners[1, 1]) / math.hypot(*finest.shape)
    shift = np.linalg.norm(corners - other.corners, axis=2).max() / pixel
    return f"lie in different places, {shift:,.1f} pixels apart" if shift > MOST_SHIFT else ""


def _has_coordinates(path: Path) -> bool:
    with suppress(Exception):  # whatever is wrong with a file is reported when it is read
        if not path.is_file():  # opening a pipe would wait for ever
            return False
        if is_tiff(path):
            with TiffFile(path) as file:
                tagged = any(tag in file.pages.first.tags for tag in TIFF_TAGS)
            return tagged or any(path.with_suffix(world).is_file() for world in (".tfw", ".TFW"))
        with path.open("rb") as stream:
            start = stream.read(HEADER_BYTES)
        return start.startswith(JPEG2000_STARTS) and any(box in start for box in JPEG2000_BOXES)
    return False
