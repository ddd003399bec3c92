"""Finding the images that a command was given, and naming their results."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from dpyseg.files import read_summary, result_folders
from dpyseg.preprocessing.decoding import open_image

_FORMATS = "avif bmp gif heic heif hif jfif jp2 jpe jpeg jpg pbm pgm png pnm ppm tif tiff webp"
IMAGE_SUFFIXES = frozenset(f".{suffix}" for suffix in _FORMATS.split())


def find_images(
    inputs: Sequence[Path], out: Path | None = None, results: Sequence[Path] = ()
) -> dict[str, Path]:
    """The images among files and folders, each under a name of its own for its results.

    The name is the path within the folder, without the suffix. Where two would clash, each
    keeps its suffix and then takes a number. The output folder is not searched, and an image
    inside one of its `results` folders is refused, since it could be overwritten.
    """
    written = {folder.resolve() for folder in results}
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
    stems = Counter(
        relative.with_suffix("").as_posix().casefold() for _, relative in found.values()
    )
    names: dict[str, Path] = {}
    taken = set()
    for path, relative in found.values():
        stem = relative.with_suffix("").as_posix()
        name = wanted = stem if stems[stem.casefold()] == 1 else relative.as_posix()
        number = 1
        while name.casefold() in taken:
            number += 1
            name = f"{wanted}-{number}"
        taken.add(name.casefold())
        names[name] = path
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
