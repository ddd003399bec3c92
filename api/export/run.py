"""`export`: the labels of an output folder, as annotation tools and training code read them."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from dpyseg.api.export.coco import write_coco
from dpyseg.api.export.cvat import write_cvat
from dpyseg.api.export.geojson import write_geojson
from dpyseg.api.export.label_studio import LOCAL_FILES, interface, write_tasks
from dpyseg.api.export.results import Levels, Results
from dpyseg.api.files.layout import detail_name, locked
from dpyseg.api.files.seals import is_sealed, seal_file
from dpyseg.api.files.writing import atomically, check_output, is_remnant

SUFFIXES = {"coco": ".json", "cvat": ".zip", "label-studio": ".json", "geojson": ".geojson"}
#: What the seals name, in place of a file's own name, so that an export may be moved.
ROLES = [f"export.{suffix}" for suffix in ("json", "zip", "tasks", "xml", "geojson")]
COCO, CVAT, TASKS, INTERFACE, GEOJSON = ROLES


def export(
    folder: str | os.PathLike,
    out: str | os.PathLike,
    format: str | None = None,
    *,
    polygons: bool = False,
    levels: Levels = None,
    image_root: str | None = None,
    progress: bool = False,
) -> list[Path]:
    """Write the labels of an output folder for another tool. Every format keeps every pixel.

    Parameters
    ----------
    folder
        The output folder of a command that writes labels. Those that you have edited are exported
        as they are now.
    out
        The file to write. It replaces nothing but an unchanged export.
    format
        ``"coco"`` for COCO's JSON, ``"cvat"`` for a zip of palette PNGs with a label map,
        ``"label-studio"`` for a JSON of tasks with an XML of their interface beside it, or
        ``"geojson"`` for polygons in longitude and latitude, if the images were georeferenced.
        The default is ``"geojson"`` for a file with that suffix, and otherwise ``"coco"``.
    polygons
        For COCO, polygons in place of run lengths.
    levels
        One or more of the details that ``dpyseg segment --levels`` wrote, or ``"all"``. For CVAT,
        each of several gets a zip of its own, such as ``masks-0.2.zip``.
    image_root
        For Label Studio, what the address of each image begins with. The default is that of its
        local files.
    progress
        Whether to show a progress bar.

    Returns
    -------
    list
        The paths that were written.

    Warns
    -----
    UserWarning
        If images are left out, or a name has to change.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> _ = dpyseg.discover([skimage.data.coffee()[::8, ::8]], out="found", batches=1)
    >>> [path.name for path in dpyseg.export("found", "found.json", format="coco")]
    ['found.json']
    """
    folder, out = Path(folder), Path(out)
    if format is None:
        format = "geojson" if out.suffix.lower() == SUFFIXES["geojson"] else "coco"
    if format not in SUFFIXES:
        raise ValueError(f"format must be one of {', '.join(SUFFIXES)}, not {format!r}")
    if polygons and format not in ("coco", "geojson"):
        raise ValueError(f"only coco and geojson have polygons, and {format} has masks")
    if image_root is not None and format != "label-studio":
        raise ValueError(f"only label-studio has addresses of images, and {format} has none")
    if out.suffix.lower() != SUFFIXES[format]:
        raise ValueError(f"{format} is written to a {SUFFIXES[format]} file, and {out} is not one")
    if not folder.is_dir():
        raise ValueError(f"{folder}: no such folder")
    with ExitStack() as stack:
        with suppress(OSError):  # no run can change a folder that is read-only
            stack.enter_context(locked(folder))
        results = Results.read(folder, levels, progress)
        if format == "coco":
            with _written(paths := [out], [COCO]) as (file,):
                write_coco(file, results, polygons)
        elif format == "geojson":
            with _written(paths := [out], [GEOJSON]) as (file,):
                write_geojson(file, results)
        elif format == "cvat":
            archives = _by_level(results, out)
            with _written(paths := list(archives), [CVAT] * len(archives)) as files:
                for file, own in zip(files, archives.values(), strict=True):
                    write_cvat(file, own)
        else:
            root = LOCAL_FILES if image_root is None else image_root
            with _written(paths := [out, out.with_suffix(".xml")], [TASKS, INTERFACE]) as files:
                files[1].write(interface(write_tasks(files[0], results, root)))
    for note in dict.fromkeys(results.notes):
        warnings.warn(note, stacklevel=2)
    return paths


def _by_level(results: Results, out: Path) -> dict[Path, Results]:
    """A PNG gives each pixel one label, so levels cannot share an archive."""
    if all(len(image.layers) == 1 for image in results.images):
        return {out: results}
    archives: dict[Path, Results] = {}
    for image in results.images:
        for layer in image.layers:
            level = "" if layer.detail is None else f"-{detail_name(layer.detail)}"
            own = archives.setdefault(out.with_stem(out.stem + level), replace(results, images=[]))
            own.images.append(image._replace(layers=[layer]))
    return archives


@contextmanager
def _written(paths: Sequence[Path], roles: Sequence[str]) -> Iterator[list[BinaryIO]]:
    """Files that are sealed and put in place only once all of them are whole."""
    for path in paths:
        check_output(path, [], _is_export)
    with ExitStack() as stack:
        files = [stack.enter_context(atomically(path)) for path in paths]
        yield files
        for file, path, role in zip(files, paths, roles, strict=True):
            seal_file(file, role)
            check_output(path, [], _is_export)  # again, because the work may have taken minutes


def _is_export(path: Path) -> bool:
    return is_remnant(path) or any(is_sealed(path, role) for role in ROLES)
