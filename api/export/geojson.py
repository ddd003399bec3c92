"""GeoJSON as in RFC 7946: the outlines of the labels' pixels, in longitude and latitude."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched, chain, count, groupby, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from dpyseg.api.export.results import LabelledImage, Layer, Results
from dpyseg.api.files.georeferencing import INSTALL, WGS84, Georeferencing, require_rasterio
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.raster import ImageError, errors_named

#: In pixels: how far a line that is straight in degrees may stray from the edge that it stands for.
TOLERANCE = 0.01
SPACINGS = (64, 32, 16, 8, 4, 2, 1)  # that are tried, for the vertices along a straight edge
#: (N, 2) places all over the image, as shares of its size. Each is next to the one before it.
PROBES = np.array([(x, y if x % 2 else 32 - y) for x in range(33) for y in range(33)]) / 32
FINEST_PIXEL = 1e-7  # in degrees, which is assumed if the probes fall off the Earth
#: In pixels. GDAL's cut goes wrong if vertices lie on the antimeridian, as a polar grid's do.
NUDGE = np.array([0.005, 0.003])
PIECES_AT_ONCE = 2000

#: The rings of a connected piece, the outer one first. Each has (N, 2) vertices, and is closed.
Polygon = list[np.ndarray]


class Piece(NamedTuple):
    id: int
    pixels: int
    area: float  #: in the units of the image's own coordinates
    polygons: list[str]  #: as JSON. There are several if the antimeridian cuts it


def write_geojson(file: BinaryIO, results: Results) -> None:
    """A feature for each segment or class of each label file."""
    require_rasterio("geojson")
    places = {x.path: _place_of(image, x) for image in results.images for x in image.layers}

    def features(image: LabelledImage) -> list[str]:
        found = []
        for layer in image.layers:
            labels, place, by_id = results.labels(layer), places[layer.path], defaultdict(list)
            labels = _one_id_for_each_name(labels, layer) if results.has_categories else labels
            with errors_named(image.file_name):
                for piece in _pieces(place.stored(labels), place):
                    by_id[piece.id].append(piece)
            for id_, pieces in sorted(by_id.items()):
                about = {"image": image.file_name, "id": id_, "name": results.name_of(layer, id_)}
                about |= {} if layer.detail is None else {"detail": layer.detail}
                found.append(_members(pieces, about))
        return found

    file.write(b'{\n"type": "FeatureCollection",\n"features": [')
    # Without an id of its own, GDAL would take a feature's property "id" to be unique.
    for number, members in zip(count(1), chain.from_iterable(results.each(features))):
        feature = f'\n{{"type":"Feature","id":{number},{members}}}'
        file.write(b"," * (number > 1) + feature.encode())
    file.write(b"\n]\n}")


def _place_of(image: LabelledImage, layer: Layer) -> Georeferencing:
    with errors_named(image.file_name):
        if layer.geotiff is None:
            raise ImageError(
                "its labels have no georeferencing, which geojson needs. If the image has some, "
                f"run the command that made them again, after {INSTALL}"
            )
        if (place := Georeferencing.read(layer.geotiff)) is None:
            raise ImageError(f"{layer.geotiff} has lost its georeferencing")
        if not place.world_crs:
            raise ImageError("it names no coordinate system, so its longitudes are unknown")
    return replace(place, orientation=layer.orientation)


def _one_id_for_each_name(labels: np.ndarray, layer: Layer) -> np.ndarray:
    firsts: dict[str, int] = {}
    for id_, name in sorted(layer.names.items()):
        if firsts.setdefault(name, id_) != id_:
            labels = np.where(labels == id_, firsts[name], labels)
    return labels


def _members(pieces: Sequence[Piece], about: dict[str, Any]) -> str:
    """Every geometry is a MultiPolygon, because a layer in a GIS holds one type."""
    area = float(f"{sum(piece.area for piece in pieces):.10g}")
    properties = about | {"pixels": sum(piece.pixels for piece in pieces), "area": area}
    polygons = ",".join(polygon for piece in pieces for polygon in piece.polygons)
    geometry = f'{{"type":"MultiPolygon","coordinates":[{polygons}]}}'
    return f'"properties":{_json(properties)},"geometry":{geometry}'


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _pieces(labels: np.ndarray, place: Georeferencing) -> Iterator[Piece]:
    """Pixels that meet only at a corner are separate pieces, since no ring may touch itself."""
    from rasterio.features import shapes

    framed = np.pad(labels.astype(np.int32), 1, constant_values=NO_SEGMENT)
    spacing, decimals = _precision(place)
    nudge = np.zeros(2)
    if _meets_antimeridian(place):
        nudge, decimals = NUDGE, decimals + 3  # or rounding would flatten what the cut leaves
    traced = shapes(framed[1:-1, 1:-1], labels >= 0, connectivity=4)
    for batch in batched(traced, PIECES_AT_ONCE, strict=False):
        polygons = [shape["coordinates"] for shape, _ in batch]
        corners = _Rings.of(polygons)
        outlines = _with_junctions(corners, framed, spacing)
        world = replace(outlines, points=place.world(outlines.points + nudge))
        degrees = replace(world, points=_degrees(place, world.points))
        if not np.isfinite(degrees.points).all():
            raise ImageError("some of its labels have no longitude and latitude")
        measures = corners.areas(), world.areas(), degrees.crossings(), degrees.as_json(decimals)
        for number, (pixels, area, crosses, text) in enumerate(zip(*measures, strict=True)):
            texts = _cut(world.polygon(number), place, decimals) if crosses else [text]
            yield Piece(int(batch[number][1]), round(pixels), area, texts)


@dataclass(frozen=True)
class _Rings:
    """The closed rings of P polygons, in one array. A polygon's outer ring is its first."""

    points: np.ndarray  #: (N, 2)
    starts: np.ndarray  #: (R + 1,): where each ring begins, and the last one ends
    firsts: np.ndarray  #: (P + 1,): the first ring of each polygon, and R

    @classmethod
    def of(cls, polygons: Sequence[Sequence[Any]]) -> _Rings:
        rings = list(chain.from_iterable(polygons))
        points = np.array(list(chain.from_iterable(rings)))
        return cls(points, np.cumsum([0, *map(len, rings)]), np.cumsum([0, *map(len, polygons)]))

    def polygon(self, number: int) -> Polygon:
        starts = self.starts[self.firsts[number] : self.firsts[number + 1] + 1]
        return [self.points[start:stop] for start, stop in pairwise(starts)]

    def edges(self) -> np.ndarray:
        """(N, 2): from each point to the next in its ring, which is nothing for a ring's last."""
        edges = np.diff(self.points, axis=0, append=self.points[-1:])
        edges[self.starts[1:] - 1] = 0
        return edges

    def areas(self) -> list[float]:
        return np.add.reduceat(
            np.abs(self._ring_areas()) * self._signs(), self.firsts[:-1]
        ).tolist()

    def crossings(self) -> list[bool]:
        """Whether each polygon, in degrees, reaches over the antimeridian."""
        beyond = np.abs(self.edges()[:, 0]) > 180
        return np.logical_or.reduceat(beyond, self.starts[self.firsts[:-1]]).tolist()

    def as_json(self, decimals: int) -> list[str]:
        """Each polygon by the right-hand rule: anticlockwise, with clockwise holes."""
        points, steps = self.points.round(decimals).tolist(), self._ring_areas() * self._signs()
        rings = [
            points[start:stop][:: 1 if step > 0 else -1]
            for (start, stop), step in zip(pairwise(self.starts), steps, strict=True)
        ]
        return [_json(rings[first:last]) for first, last in pairwise(self.firsts)]

    def _signs(self) -> np.ndarray:
        """(R,): 1 for an outer ring, and -1 for a hole."""
        return np.where(np.isin(np.arange(self.firsts[-1]), self.firsts), 1, -1)

    def _ring_areas(self) -> np.ndarray:
        """(R,), positive if anticlockwise. Each has its own origin, or small ones would be lost."""
        origins = self.points[self.starts[:-1]].repeat(np.diff(self.starts), 0)
        (x, y), (dx, dy) = (self.points - origins).T, self.edges().T
        return np.add.reduceat(x * dy - y * dx, self.starts[:-1]) / 2


def _with_junctions(corners: _Rings, framed: np.ndarray, spacing: int) -> _Rings:
    """Add a vertex where three segments meet, and on every line of a lattice.

    Neighbours then have the same vertices along their border, so no slivers open as it bends.
    """
    edges = corners.edges().astype(int)
    lengths = np.maximum(np.abs(edges).sum(1), 1)
    begins = np.append(0, lengths.cumsum())
    walked = np.arange(begins[-1]) - begins[:-1].repeat(lengths)
    directions = np.sign(edges).repeat(lengths, 0)
    points = corners.points.astype(int).repeat(lengths, 0) + walked[:, None] * directions
    x, y = points.T
    around = framed[y, x], framed[y, x + 1], framed[y + 1, x + 1], framed[y + 1, x]
    borders = np.sum([one != other for one, other in pairwise([*around, around[0]])], 0)
    kept = (walked == 0) | (borders > 2) | (np.where(directions[:, 0], x, y) % spacing == 0)
    starts = np.append(0, kept.cumsum())[begins[corners.starts]]
    return _Rings(points[kept], starts, corners.firsts)


def _degrees(place: Georeferencing, world: np.ndarray) -> np.ndarray:
    """(N, 2) longitudes and latitudes, or NaN if any point has none."""
    from rasterio._err import CPLE_BaseError  # rasterio raises it, and has no public name for it
    from rasterio.warp import transform

    try:
        return np.column_stack(transform(place.world_crs, WGS84, *world.T.tolist()))
    except CPLE_BaseError:
        return np.full(world.shape, np.nan)


def _meets_antimeridian(place: Georeferencing) -> bool:
    longitudes = _degrees(place, place.world(PROBES * place.shape[::-1]))[:, 0]
    return bool((np.abs(np.diff(longitudes)) > 180).any())


def _precision(place: Georeferencing) -> tuple[int, int]:
    """The spacing of vertices and the decimals of degrees that keep within the `TOLERANCE`."""
    size = np.array(place.shape[::-1])
    probes, axes = PROBES.repeat(2, 0), np.tile(np.eye(2), (len(PROBES), 1))
    for spacing in SPACINGS:
        edges = axes * np.minimum(spacing, size)
        starts = probes * (size - edges)
        start, middle, end = (_degrees(place, place.world(starts + x * edges)) for x in (0, 0.5, 1))
        half, whole = ((point - start + 180) % 360 - 180 for point in (middle, end))
        on_ground = np.cos(np.radians(middle[:, 1:] * [1, 0]))  # meridians meet at the poles
        pixels = np.linalg.norm(whole * on_ground, axis=1) / edges.sum(1)
        if (np.linalg.norm((half - whole / 2) * on_ground, axis=1) <= TOLERANCE * pixels).all():
            break
    pixel = min(pixels[pixels > 0], default=FINEST_PIXEL)
    return spacing, math.ceil(-math.log10(pixel * TOLERANCE / 10))


def _cut(polygon: Polygon, place: Georeferencing, decimals: int) -> list[str]:
    """As JSON. GDAL cuts it at the antimeridian, and closes it along any pole that it holds."""
    from rasterio.warp import transform_geom

    whole = {"type": "Polygon", "coordinates": [ring.tolist() for ring in polygon]}
    cut = transform_geom(place.world_crs, WGS84, whole, precision=decimals)
    parts = cut.get("geometries", [cut])  # which may include a line that only touches the cut
    polygons = [part["coordinates"] for part in parts if part["type"] == "Polygon"]
    polygons += [x for part in parts if part["type"] == "MultiPolygon" for x in part["coordinates"]]
    # GDAL repeats points on the cut, and rounding can leave nothing of a sliver beside it.
    polygons = [[[point for point, _ in groupby(ring)] for ring in rings] for rings in polygons]
    polygons = [[x for x in rings if len(x) > 3] for rings in polygons if len(rings[0]) > 3]
    if not polygons:
        raise ImageError("a segment cannot be cut at the antimeridian")
    return _Rings.of(polygons).as_json(decimals)
