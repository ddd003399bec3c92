"""The images of a study: their names, their truths, and hashes of both."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dpyseg.analysis.label_files import Truth
from dpyseg.api.files.finding import find_images, name_images, named_images, paired_truths
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.hashes import digest_of
from dpyseg.api.files.sources import Inputs, absolute, path_of
from dpyseg.api.study.tasks import Subject
from dpyseg.preprocessing import Data
from dpyseg.preprocessing.images.reading import ImageSource

Image = ImageSource | Data
Images = Image | Iterable[Image] | Mapping[str, Image]
Truths = str | os.PathLike | Iterable[Truth] | Mapping[str, Truth]


def subjects_of(images: Images, truths: Truths | None, out: Path | None) -> list[Subject]:
    given: Any = [Data([scene]) for scene in images] if isinstance(images, Data) else images
    if not isinstance(given, ImageSource | Iterable):
        raise TypeError(f"images must be files, folders, arrays or Data, not {given!r}")
    if isinstance(truths, str | os.PathLike):
        return _from_folder(given, Path(truths), out)
    named: dict[str, Any] = named_images(given, out)
    for name, image in named.items():
        if not isinstance(image, Image) or (isinstance(image, Data) and len(image) > 1):
            raise TypeError(f"image {name} must be a file, an array or the Data of one image")
    if truths is None:
        return [Subject(*each) for each in named.items()]
    if isinstance(truths, Mapping):
        if missing := [name for name in named if name not in truths]:
            raise ValueError(f"truths has nothing for {len(missing)} images, such as {missing[0]}")
        truths = [truths[name] for name in named]
    if len(listed := list(truths)) != len(named):
        raise ValueError(f"there are {len(named)} images and {len(listed)} truths")
    return [Subject(*each, _absolute(own)) for each, own in zip(named.items(), listed, strict=True)]


def _from_folder(images: Any, truth: Path, out: Path | None) -> list[Subject]:
    sources: list[Any] = [images] if isinstance(images, ImageSource) else list(images)
    if isinstance(images, Mapping) or not all(map(path_of, sources)):
        raise ValueError("a folder of truths goes with image files: give others a truth each")
    found = find_images(images if isinstance(images, Inputs) else sources, out)
    pairs = paired_truths(found, truth)
    named = name_images({path: found[path] for path in pairs})
    return [Subject(name, absolute(path), pairs[path].absolute()) for name, path in named.items()]


def _absolute(truth: Any) -> Any:
    """Workers have their own directories."""
    if isinstance(truth, list | tuple):
        return [*map(_absolute, truth)]
    return Path(truth).absolute() if isinstance(truth, str | os.PathLike) else truth


def identified(subject: Subject) -> tuple[Subject, str]:
    """The subject with the hashes of its files, and one hash of its image and truth together."""
    files = []

    def content(part: Any) -> Any:
        if isinstance(part, list):
            return [*map(content, part)]
        if path_of(part):
            files.append((part, digest_of(part)))
            return files[-1][1]
        return part

    source = subject.source
    if isinstance(source, Data) or path_of(source):
        image = source[0] if isinstance(source, Data) else content(source)
    else:
        image = digest_of(source)
    identity = fingerprint((image, content(subject.truth)))
    return subject._replace(digests=tuple(files)), identity
