"""Finding the images that a command was given, and naming their results."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from dpyseg.api.files.writing import read_summary, result_folders
from dpyseg.preprocessing.images.decoding import open_image

_FORMATS = "avif bmp gif heic heif hif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _FORMATS.split())


def find_images(
    inputs: Sequence[Path], out: Path | None = None, earlier: Mapping[str, Path] | None = None
) -> dict[str, Path]:
    """The images among files and folders, each under a name of its own for its results.

    The name is the path within the folder, without the suffix. Where two would clash, with each
    other or with the `earlier` images of the output folder, each keeps its suffix and then takes
    a number. The output folder is not searched, and an image among its results is refused.
    """
    written = {folder.resolve() for folder in result_folders(out)} if out else set()
    skipped = written | {out.resolve()} if out else written
    found: dict[Path, tuple[Path, Path]] = {}
    for given in inputs:
        if given.is_dir():
            files = [(path, path.relative_to(given)) for path in _walk(given, skipped)]
            if not files:
                raise ValueError(f"{given}: no images in this folder")
        else:
            files = [(given, Path(given.name))]
        for path, relative in files:
            if not written.isdisjoint(path.resolve().parents):
                raise ValueError(f"{path} lies where results are written: choose another --out")
            found.setdefault(path.parent.resolve() / path.name, (path, relative))

    # Names are compared without case, as on macOS and Windows.
    stems = Counter(own.with_suffix("").as_posix().casefold() for _, own in found.values())
    owners = {name.casefold(): path for name, path in (earlier or {}).items() if path.exists()}
    names: dict[str, Path] = {}
    for path, relative in found.values():
        stem, full = relative.with_suffix("").as_posix(), relative.as_posix()
        source = path.resolve()
        plain = stems[stem.casefold()] == 1 or owners.get(stem.casefold()) == source
        choices = chain([stem] * plain, [full], (f"{full}-{number}" for number in count(2)))
        free = (name for name in choices if owners.setdefault(name.casefold(), source) == source)
        names[next(name for name in free if name not in names)] = path
    return names


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    if read_summary(folder):  # an earlier run's results are no photographs
        skipped = skipped | {each.resolve() for each in result_folders(folder)}
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if path.resolve() not in skipped:
                yield from _walk(path, skipped | {folder.resolve()})  # a link may lead back up
        elif path.suffix.lower() in IMAGE_SUFFIXES or _is_misnamed_image(path):
            yield path


def _is_misnamed_image(path: Path) -> bool:
    """Cameras' raw files begin as TIFF does, so a TIFF counts only if it has no suffix."""
    with suppress(OSError, ValueError, SyntaxError):
        if path.is_file():
            with open_image(path) as image:
                return image.format != "TIFF" or not path.suffix
    return False
