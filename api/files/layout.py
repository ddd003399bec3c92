"""Where things lie in an output folder, and the lock under which they are read and written."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dpyseg.api.files.writing import say

SUMMARY, MODEL, REPORT, LOCK = "summary.json", "model.npz", "report.html", ".dpyseg.lock"
COVER = "cover.csv"
KINDS = ("segments", "categories", "study")
LEVELS, TABLES, GEOTIFF = "levels", "tables", "geotiff"
#: Those that hold images, which must not be taken for inputs.
SUBFOLDERS = ("labels", "overlays", "boundaries", "uncertainty", LEVELS, "cache")
#: The kinds of file that an image may have, beside those of levels and of GeoTIFFs.
IMAGE_FILES = {
    "labels": "labels/{}.png",
    "overlay": "overlays/{}.jpg",
    "boundaries": "boundaries/{}.png",
    "uncertainty": "uncertainty/{}.png",
    "table": TABLES + "/{}.csv",
}

#: An image's entry in the summary. It lists each of its files under that file's kind.
Entry = dict[str, Any]


def detail_name(detail: float) -> str:
    """The shortest text that tells this detail from every other, such as 0.2 or 3."""
    return repr(float(detail)).removesuffix(".0")


def level_kind(detail: float) -> str:
    """The kind of the label files at one level of detail, which is also their folder."""
    return f"{LEVELS}/{detail_name(detail)}"


def is_level(kind: str) -> bool:
    return kind.startswith(f"{LEVELS}/")


def holds_ids(kind: str) -> bool:
    return kind == "labels" or is_level(kind)


def geotiff_kind(kind: str) -> str:
    """The kind of the GeoTIFF that lies beside a PNG, with the same values."""
    return f"{GEOTIFF}/{kind}"


def is_geotiff(kind: str) -> bool:
    return kind.startswith(f"{GEOTIFF}/")


def with_geotiffs(kinds: Sequence[str]) -> list[str]:
    """Those kinds, and the GeoTIFF that a georeferenced image has for each PNG among them."""
    return [*kinds, *(geotiff_kind(kind) for kind in kinds if role_of(kind, "").endswith(".png"))]


def role_of(kind: str, name: str) -> str:
    """The path of one of an image's files within the folder."""
    if is_geotiff(kind):
        return role_of(kind.partition("/")[2], name).removesuffix(".png") + ".tif"
    return f"{kind}/{name}.png" if is_level(kind) else IMAGE_FILES[kind].format(name)


def kinds_among(fields: Iterable[str]) -> list[str]:
    """Those fields of an entry that list a file, the labels first."""
    given = dict.fromkeys(fields)
    fixed = (kind for kind in IMAGE_FILES if kind in given)
    return [*fixed, *filter(is_level, given), *filter(is_geotiff, given)]


def files_of(entry: Entry) -> list[str]:
    """The files that an entry lists, the labels first."""
    return [entry[kind] for kind in kinds_among(entry)]


def levels_in(out: Path) -> list[float]:
    """The details that have a folder of label files, the coarsest first."""
    details = []
    for path in (out / LEVELS).glob("*/"):
        with suppress(ValueError):  # a folder of the user's
            if detail_name(float(path.name)) == path.name:
                details.append(float(path.name))
    return sorted(details)


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Wait until no other run is using the folder, and keep others out of it."""
    lock = FileLock(out / LOCK)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"waiting for another run to finish with {out}")
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):  # a waiting run notices, and makes the file again
            (out / LOCK).unlink()
        lock.release()
