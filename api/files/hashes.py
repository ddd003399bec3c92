"""Hashes that identify an image, and everything that a stored result depends on."""

import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from dpyseg.api.files.archive import VERSION, read_archive
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.api.files.sources import ImageFile, choice_of, path_of
from dpyseg.preprocessing.images.bands import Bands
from dpyseg.preprocessing.images.raster import ImageError, errors_named
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels


def digest_of(image: ImageSource) -> str:
    """Identifies an image by its content, and by any choice among its bands."""
    if isinstance(image, str | os.PathLike):
        return _file_digest(image)
    if isinstance(image, Bands) and image.path:
        content, choice = content_digest(image), choice_of(image)
        return hashlib.sha256(ascii((content, choice)).encode()).hexdigest() if choice else content
    pixels = read_pixels(image)
    mask = b"" if pixels.mask is None else pixels.mask.tobytes()
    digest = hashlib.sha256(repr(pixels.rgb.shape).encode() + pixels.rgb.tobytes() + mask)
    if (samples := pixels.samples) is not None:
        digest.update(f"{samples.dtype} {samples.shape} {pixels.spectral}".encode())
        for number, row in enumerate(samples):
            digest.update((row if pixels.mask is None else row[pixels.mask[number]]).tobytes())
    return digest.hexdigest()


def content_digest(image: ImageFile) -> str:
    """Identifies the files of an image, whichever of their bands are chosen."""
    if not isinstance(image, Bands):
        return _file_digest(image)
    if not image.is_stack:
        return _file_digest(image.files[0])
    with errors_named(str(image)):
        named = [(file.stem, _file_digest(file)) for file in image.files]  # stems name the bands
    return hashlib.sha256(ascii(named).encode()).hexdigest()


def _file_digest(image: str | os.PathLike) -> str:
    try:
        if not stat.S_ISREG(mode := os.stat(image).st_mode):
            if stat.S_ISDIR(mode):
                os.listdir(image)  # raises with the cause, if that is why it stands for itself
            raise ImageError(f"{image}: it is not a file")
        with Path(image).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ImageError(f"{image}: {error.strerror}") from error


@contextmanager
def unchanged(
    image: ImageSource, digest: str, identify: Callable[[Any], str] = digest_of
) -> Iterator[None]:
    """Check afterwards that a file which the block has read still has the expected content."""
    yield
    if path_of(image) and identify(image) != digest:
        raise ImageError(f"{image}: it changed while it was in use")


def archive_digest(path: Path) -> str:
    """Identifies a saved model by its header and arrays, however they were compressed."""
    with read_archive(path) as content:
        return fingerprint(content)


@cache
def _software(packages: tuple[str, ...]) -> str:
    """A hash of the code and weights in some of dpyseg's subpackages."""
    folders = [Path(import_module(f"dpyseg.{name}").__path__[0]) for name in packages]
    files = [f for each in folders for f in sorted(each.rglob("*")) if f.suffix in (".py", ".npz")]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cache_key(*parts: object, fitted: bool = False) -> str:
    """A hash of some settings and the preprocessing's code or, for a `fitted` result, all of it."""
    rest = ("models", "guides", "inference", "analysis", "api") if fitted else ()
    software = _software(("preprocessing", *rest))
    return fingerprint((VERSION, software, parts))
