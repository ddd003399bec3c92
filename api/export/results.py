"""What an output folder holds, as an export sees it."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from tqdm import tqdm

from dpyseg.analysis.label_files import NO_SEGMENT_IN_16_BITS, read_labellings
from dpyseg.api.files.layout import (
    SUMMARY,
    Entry,
    detail_name,
    geotiff_kind,
    is_level,
    level_kind,
    role_of,
)
from dpyseg.api.files.seals import is_sealed
from dpyseg.api.files.writing import is_remnant
from dpyseg.preprocessing.images.decoding import decode_file, open_image
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.raster import ImageError, Raster

MOST_THREADS = 4  # since each holds a whole image
THREADED_PIXELS = 10**6  # on smaller images, threads mostly wait for each other
Levels = float | Sequence[float] | Literal["all"] | None


class Layer(NamedTuple):
    """One label file of an image."""

    path: Path
    detail: float | None  #: if levels were asked for
    names: Mapping[int, str]  #: of those of its ids that have one
    geotiff: Path | None = None  #: with the same ids, if the image is georeferenced
    orientation: int = 1  #: that turns the GeoTIFF's pixels upright
    #: The files to read. A GeoTIFF is among them only if the user has changed it.
    current: Sequence[Path] = ()


class LabelledImage(NamedTuple):
    file_name: str  #: of the input, within the folder that it was found in
    layers: list[Layer]


@dataclass(frozen=True)
class Results:
    images: list[LabelledImage]
    has_categories: bool  #: whether an id means the same in every image
    notes: list[str]  #: what the user should know of this export
    progress: bool = False

    @classmethod
    def read(cls, folder: Path, levels: Levels, progress: bool) -> Self:
        summary, notes = _summary(folder), []
        entries, names = summary["images"], _class_names(summary, folder)
        # The files are listed, and not looked up, so that no name can lead out of the folder.
        files = (path.relative_to(folder / "labels") for path in folder.glob("labels/**/*.png"))
        present = {path.as_posix()[:-4] for path in files if not path.name.startswith(".")}
        for left_out, cause in (
            ({*entries, *summary.get("pending", ())} - (present & {*entries}), "it has no labels"),
            (present - {*entries, *summary.get("pending", ())}, f"it is not in {SUMMARY}"),
        ):
            if left_out:
                others = f", and so are {len(left_out) - 1} others" * (len(left_out) > 1)
                notes.append(f"{min(left_out)} is left out{others}, because {cause}")
        if not (entries := {name: entries[name] for name in sorted(present & {*entries})}):
            raise ValueError(f"{folder} holds no labels")
        if levels is not None and summary["holds"] != "segments":
            raise ValueError(f"{folder} holds categories, which have no levels of detail")
        details, file_names = _details(levels), _file_names(entries)
        if details == "all" and not any(is_level(x) for own in entries.values() for x in own):
            raise ValueError(f"{folder} has no levels: run dpyseg segment with --levels")
        images = [
            LabelledImage(file_names[name], _layers(folder, name, entry, details, names))
            for name, entry in entries.items()
        ]
        return cls(images, summary["holds"] == "categories", notes, progress)

    @property
    def named(self) -> dict[int, str]:
        """The names of ids, in order of id, whether or not any image has them."""
        layers = (layer for image in self.images for layer in image.layers)
        return next((dict(sorted(layer.names.items())) for layer in layers if layer.names), {})

    def name_of(self, layer: Layer, id_: int | None) -> str:
        """What an id is called or, with None, what all segments without a name are."""
        if id_ is not None and id_ in layer.names:
            return layer.names[id_]
        noun = "category" if self.has_categories else "segment"
        return noun if id_ is None else f"{noun} {id_}"

    def class_of(self, layer: Layer, id_: int) -> str:
        """For formats that tell shapes of one class apart, where segments need no class each."""
        if self.has_categories or id_ in layer.names:
            return self.name_of(layer, id_)
        level = "" if layer.detail is None else f" at detail {detail_name(layer.detail)}"
        return self.name_of(layer, None) + level

    def labels(self, layer: Layer) -> np.ndarray:
        """(H, W) ids as the files have them now, with `NO_SEGMENT` where there is none."""
        ids, *others = (self._read(layer, path) for path in layer.current)
        if others and not np.array_equal(ids, others[0]):
            raise ImageError(
                f"{layer.path} and {layer.geotiff} have both been changed, and they differ: "
                "keep your corrections in one of them"
            )
        return ids

    def each[T](self, work: Callable[[LabelledImage], T]) -> Iterator[T]:
        """In order. Threads will do, since decoding, compressing and NumPy release the GIL."""
        with ThreadPoolExecutor(threads := min(os.process_cpu_count() or 1, MOST_THREADS)) as pool:
            done: Iterator[T] = map(work, self.images)
            if _pixels_in(self.images[0].layers[0].path) >= THREADED_PIXELS:
                done = pool.map(work, self.images, buffersize=2 * threads)
            yield from tqdm(done, total=len(self.images), unit="image", disable=not self.progress)

    def _read(self, layer: Layer, path: Path) -> np.ndarray:
        ((ids, labelled),) = read_labellings(path)
        if ids.dtype == np.uint64:  # an editor has saved it with several channels
            ids, labelled = self._from_colours(layer._replace(path=path), ids, labelled)
        if ids.dtype.kind not in "ui":  # a GIS's calculator writes floats
            with np.errstate(invalid="ignore"):
                values, ids = ids, ids.astype(np.int32)
            if (values != ids)[labelled].any():
                raise ImageError(f"{path}: its values are not whole numbers")
        ids = ids if labelled.all() else np.where(labelled, ids.astype(np.int32), NO_SEGMENT)
        return Raster(ids).upright(layer.orientation).samples if path == layer.geotiff else ids

    def _from_colours(
        self, layer: Layer, colours: np.ndarray, labelled: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Greys are still ids. Any other colour is a segment that the user has added."""
        samples = decode_file(layer.path, as_ids=True).samples
        ids, painted = samples[..., 0].astype(np.int32), np.zeros(labelled.shape, bool)
        if samples.shape[2] > 2:
            painted = labelled & ((ids != samples[..., 1]) | (ids != samples[..., 2]))
        labelled = labelled & (painted | (ids != NO_SEGMENT_IN_16_BITS))
        if painted.any() and self.has_categories:
            raise ImageError(
                f"{layer.path}: it has colours, which name no category: "
                "paint with the grey level that is a category's id"
            )
        last = max([ids[labelled & ~painted].max(initial=-1), *layer.names])
        opaque = colours[painted] % 2**48  # a soft brush varies only the alpha
        ids[painted] = last + 1 + np.unique(opaque, return_inverse=True)[1]
        return ids, labelled


def _pixels_in(path: Path) -> int:
    with suppress(OSError, ValueError, SyntaxError), open_image(path) as image:
        return image.width * image.height
    return 0


def _summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        holds, entries = summary["holds"], summary["images"].values()
        if not all(isinstance(entry, dict) for entry in entries):
            raise TypeError
    except FileNotFoundError:
        raise ValueError(
            f"{folder} has no {SUMMARY}: give a folder that a command's --out has named"
        ) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / SUMMARY} is damaged, or is not dpyseg's") from error
    if holds not in ("segments", "categories"):
        raise ValueError(f"{folder} holds a {holds}, which has no labels")
    return summary


def _class_names(summary: Mapping[str, Any], folder: Path) -> dict[int, str]:
    given = summary.get("classes") or {}
    if not isinstance(given, dict) or not all(
        id_.isdecimal() and isinstance(name, str) for id_, name in given.items()
    ):
        raise ValueError(f'the "classes" in {folder / SUMMARY} must be such as {{"3": "sky"}}')
    return {int(id_): name for id_, name in given.items() if name.strip()}


def _details(levels: Any) -> list[float] | Literal["all"] | None:
    if levels is None:
        return None
    given = [levels] if isinstance(levels, str | Real) else list(levels)
    if "all" in given:
        return "all"
    if not given or not all(isinstance(detail, Real) for detail in given):
        raise ValueError(f'levels must be one or more details, or "all", not {levels!r}')
    return sorted({float(str(detail)) for detail in given})


def _layers(
    folder: Path,
    name: str,
    entry: Entry,
    details: list[float] | Literal["all"] | None,
    names: Mapping[int, str],
) -> list[Layer]:
    """Names belong to the ids in labels/, which is also the level at the image's own detail."""
    own = _layer(folder, name, entry, "labels")._replace(names=names)
    if details is None:
        return [own]
    written = [float(kind.partition("/")[2]) for kind in entry if is_level(kind)]
    layers = {x: _layer(folder, name, entry, level_kind(x))._replace(detail=x) for x in written}
    if entry.get("detail") is not None:
        layers[entry["detail"]] = own._replace(detail=entry["detail"])
    for detail in () if details == "all" else details:
        if detail not in layers:
            known = ", ".join(map(detail_name, sorted(layers))) or "none"
            raise ValueError(
                f"{name} has no level {detail_name(detail)} (it has {known}): "
                f"run dpyseg segment with --levels {detail_name(detail)}"
            )
    return [layers[detail] for detail in (sorted(layers) if details == "all" else details)] or [own]


def _layer(folder: Path, name: str, entry: Entry, kind: str) -> Layer:
    roles = role_of(kind, name), role_of(geotiff_kind(kind), name)
    png, geotiff = (folder / role for role in roles)
    if geotiff_kind(kind) not in entry or not geotiff.is_file() or is_remnant(geotiff):
        return Layer(png, None, {}, current=[png])
    changed = [folder / role for role in roles if not is_sealed(folder / role, role)]
    return Layer(png, None, {}, geotiff, entry.get("orientation", 1), changed or [png])


def _file_names(entries: Mapping[str, Entry]) -> dict[str, str]:
    """Inputs from several folders may clash, and then keep as much of their paths as differs."""
    file_names, users = {}, defaultdict(list)
    for name, entry in entries.items():
        given = entry.get("input", "image")  # which is what an array is called
        own = name if given == "image" else PurePosixPath(name).with_name(PurePath(given).name)
        file_names[name] = str(own)
        users[str(own)].append(name)
    for names in (names for names in users.values() if len(names) > 1):
        paths = [PurePath(entries[name].get("source", name)) for name in names]
        distinct = len(set(paths)) == len(paths) and len({path.anchor for path in paths}) == 1
        for name, path in zip(names, paths, strict=True):
            shortened = path.relative_to(os.path.commonpath(paths)) if distinct else PurePath(name)
            file_names[name] = shortened.as_posix()
    return file_names
