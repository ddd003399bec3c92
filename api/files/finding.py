"""Finding the images that a command was given, and naming their results."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count
from pathlib import Path, PureWindowsPath
from typing import Any

from dpyseg.analysis.evaluation import SUFFIXES, files_by_name
from dpyseg.analysis.label_files import is_own_geotiff
from dpyseg.api.files.image_results import place_of
from dpyseg.api.files.layout import KINDS, SUBFOLDERS, SUMMARY, Entry
from dpyseg.api.files.sources import (
    ImageFile,
    Inputs,
    absolute,
    files_in,
    is_stack,
    located,
    path_of,
)
from dpyseg.api.files.writing import record_in, say
from dpyseg.preprocessing.images.bands import Bands
from dpyseg.preprocessing.images.decoding import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from dpyseg.preprocessing.images.decoding import open_image
from dpyseg.preprocessing.images.reading import ImageSource


class FoundImages(dict[str, ImageFile]):
    """Files by the names that `name_images` gave them, which need no `check_names`."""


def find_images(
    inputs: Sequence[str | os.PathLike | Bands], out: Path | None = None
) -> dict[ImageFile, Path]:
    """The images among files and folders, each with its path within the folder that was given.

    The output folder is not searched, and an image among its results is refused. A folder that
    cannot be listed stands for itself, so that it gets one line as an unreadable image does.
    """
    written = {_real(out / name) for name in SUBFOLDERS} if out else set()
    skipped = written | {_real(out)} if out else written
    options = inputs if isinstance(inputs, Inputs) else Inputs.of((), (), stack=False)
    found: dict[object, tuple[ImageFile, Path]] = {}
    empty = []

    def check_unwritten(path: Path) -> None:
        if not written.isdisjoint(_real(path).parents):
            raise ValueError(f"{path} lies where results are written: choose another --out")

    for given in options.stacks() if options.stack else inputs:
        if isinstance(given, Bands):
            for file in files_in(given):
                check_unwritten(file)
            # The suffix is for a result's name to lose, in place of the end of "plot.2024".
            name = Path(located(given).name + ".tif" * given.is_stack)
            same = _real(located(given)), *map(_real, files_in(given)), given.use, given.show
            found.setdefault(same, (given, name))
            continue
        given = Path(given)
        paths = list(_walk(given, skipped)) if os.path.isdir(given) else [given]
        empty += [] if paths else [f"{given}: no images in this folder"]
        for path in paths:
            check_unwritten(path)
            relative = Path(_real(given).name if os.path.isdir(given) else given.name)
            relative = relative if path == given else path.relative_to(given)
            found.setdefault(_real(path.parent) / path.name, (options.chosen(path), relative))
    if not found:
        raise ValueError(empty[0] if empty else "there must be at least one image")
    for message in empty:
        say(message)
    return dict(found.values())


def name_images(
    found: Mapping[ImageFile, Path],
    earlier: Mapping[str, Entry] | None = None,
    digest: Callable[[ImageFile], str | None] = lambda path: None,
) -> FoundImages:
    """A name for each image's results: its path within the folder, without the suffix.

    An image keeps the name of its `earlier` results, even if it has moved. Where a name would
    clash with another image's, now or earlier, it keeps its suffix and then takes a number.
    Names are compared without case, as on macOS and Windows.
    """
    earlier, names = earlier or {}, {}
    related = defaultdict(list)  # the earlier names that each file's name could have led to
    for name in earlier:
        for base in {name, re.sub(r"-\d+$", "", name)}:
            related[base.casefold()].append(name)
    spellings = {p: (own.with_suffix("").as_posix(), own.as_posix()) for p, own in found.items()}

    def unmoved(path: ImageFile, entry: Entry) -> bool:
        place = place_of(path)
        folder = entry.get("source_folder", place.get("source_folder"))
        return entry.get("source") == place["source"] and folder == place.get("source_folder")

    def moved(path: ImageFile, entry: Entry) -> bool:
        if entry.get("digest", "") != digest(path):
            return False
        here = os.path.realpath(located(path))
        old = entry.get("source", here)  # a copy gets results of its own
        original = Bands(entry["band_files"]) if entry.get("band_files") else Path(old)
        return old == here or digest(original) != digest(path)

    taken: set[str] = set()
    for belongs in (moved, unmoved):  # so two photographs that swap folders keep their results
        for path, (stem, full) in spellings.items():
            own = [name for name in related[stem.casefold()] if name.casefold() == stem.casefold()]
            for name in own + related[full.casefold()]:
                if path not in names and name not in taken and belongs(path, earlier[name]):
                    names[path] = name
                    taken.add(name)

    stems = Counter(stem.casefold() for stem, _ in spellings.values())
    taken = {name.casefold() for name in earlier}
    for path, (stem, full) in spellings.items():
        if path not in names:
            plain = [stem] * (stems[stem.casefold()] == 1)
            choices = chain(plain, [full], (f"{full}-{number}" for number in count(2)))
            names[path] = next(name for name in choices if name.casefold() not in taken)
            taken.add(names[path].casefold())
    return FoundImages({names[path]: path for path in found})


def named_images(
    images: Any, out: Path | None, apart: Iterable[Path] = ()
) -> dict[str, ImageSource]:
    """The images by name. Paths become absolute, because workers have their own directories.

    The files `apart` describe the images, and may lie among them.
    """
    named: dict[str, Any]
    if isinstance(images, Mapping):
        named = dict(images)
        if not isinstance(images, FoundImages):
            check_names(list(named))
    else:
        sources: list[Any] = [images] if isinstance(images, ImageSource) else list(images)
        if sources and all(map(path_of, sources)):
            inputs = images if isinstance(images, Inputs) else sources
            found = apart_from(find_images(inputs, out), apart)
            if not found:
                raise ValueError(
                    "the markers are the images themselves: give them their own folder"
                )
            named = name_images(found)
        else:
            named = {str(number): source for number, source in enumerate(sources)}
    if not named:
        raise ValueError("there must be at least one image")
    return {name: absolute(source) for name, source in named.items()}


def paired_truths(images: Mapping[ImageFile, Path], truth: Path) -> dict[ImageFile, Path]:
    """Each image's truth: the file at the same path within its folder, or else of the same name."""
    truths = files_by_name(truth, (*SUFFIXES, ".npy"))
    if not (images := apart_from(images, truths.values())):
        raise ValueError(f"{truth} holds the images themselves: --truth names their labels")
    if truth.is_file() and len(images) == 1:
        return dict.fromkeys(images, truth)
    pairs = paired_by_name(images, truths, "truth")
    for path in (path for path in images if path not in pairs):
        raise ValueError(f"{truth} has no labels named {images[path].stem} for {path}")
    return pairs


def apart_from(images: Mapping[ImageFile, Path], files: Iterable[Path]) -> dict[ImageFile, Path]:
    """The images without some files that describe them, which may lie among them."""
    others = set(map(_real, files))
    for stack in filter(is_stack, images):
        for file in (file for file in files_in(stack) if _real(file) in others):
            raise ValueError(f"{file} would be a band of {stack}: keep it in another folder")
    return {path: own for path, own in images.items() if _real(located(path)) not in others}


def paired_by_name[Image](
    images: Mapping[Image, Path], files: Mapping[str, Path], kind: str
) -> dict[Image, Path]:
    """The file of each image that has one among those that `files_by_name` found.

    It is at the image's path within its folder, or else has its name. As the name of a result may,
    it can keep the image's suffix before its own.
    """
    owners: dict[Path, Image] = {}
    for path, own in images.items():
        names = own.as_posix(), own.with_suffix("").as_posix(), own.name, own.stem
        found = next((files[name] for name in names if name in files), None)
        if found and owners.setdefault(found, path) != path:
            raise ValueError(
                f"{found} is the {kind} of both {owners[found]} and {path}: rename one"
            )
    return {path: found for found, path in owners.items()}


def check_all_paired(files: Iterable[Path], paired: Iterable[Path]) -> None:
    """Where an image need not have a file, it is a file with no image that must be a mistake."""
    if unused := set(files).difference(paired):
        others = f", nor of {len(unused) - 1} more there" * (len(unused) > 1)
        raise ValueError(f"no image has the name of {min(unused)}{others}")


def check_names(names: Sequence[object]) -> None:
    """Refuse names that, on any system, would leave the output folder or share a file."""
    files: dict[str, object] = {}
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"the name of an image must be a string, not {name!r}")
        path = PureWindowsPath(name)  # which takes both kinds of slash
        if path.anchor or ".." in (part.rstrip(" ") for part in path.parts):
            raise ValueError(f"the name {name!r} would lead out of the output folder")
        if not path.name or path.as_posix() != name.replace("\\", "/") or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of a file")
        if (other := files.setdefault(path.as_posix().casefold(), name)) != name:
            raise ValueError(f"the names {other!r} and {name!r} would share a file on some systems")


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a link to itself


def _walk(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        yield folder
        return
    if _holds_results(folder):
        skipped = skipped | {_real(folder / name) for name in SUBFOLDERS}
    among_results = not set(folder.parts).isdisjoint(SUBFOLDERS)  # perhaps without their summary
    for path in paths:
        named_as_image = path.suffix.lower() in IMAGE_SUFFIXES
        if os.path.isdir(path):
            if _real(path) not in skipped:
                yield from _walk(path, skipped | {_real(folder)})  # a link may lead back up
        elif not os.path.exists(path):  # a link that leads nowhere, to an image or to a folder
            yield from [path] * (named_as_image or not path.suffix)
        elif os.path.isfile(path) and (named_as_image or _is_misnamed_image(path)):
            yield from [path] * (not (among_results and _is_result(path)))


def _is_result(path: Path) -> bool:
    return record_in(path) is not None or is_own_geotiff(path)


def _holds_results(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return json.loads((folder / SUMMARY).read_bytes())["holds"] in KINDS
    return False


def _is_misnamed_image(path: Path) -> bool:
    """Cameras' raw files begin as TIFF does, so a TIFF counts only if it has no suffix."""
    with suppress(OSError, ValueError, SyntaxError), open_image(path) as image:
        return image.format != "TIFF" or not path.suffix
    return False
