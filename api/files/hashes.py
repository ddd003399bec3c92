"""Hashes that identify an image, and everything that a stored result depends on."""

import hashlib
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

from dpyseg.api.files.archive import VERSION, read_archive
from dpyseg.api.files.fingerprints import fingerprint
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource, read_pixels


def digest_of(image: ImageSource) -> str:
    """Identifies an image by its content."""
    if not isinstance(image, str | os.PathLike):
        pixels = read_pixels(image)
        mask = b"" if pixels.mask is None else pixels.mask.tobytes()
        content = repr(pixels.rgb.shape).encode() + pixels.rgb.tobytes() + mask
        return hashlib.sha256(content).hexdigest()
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
def unchanged(image: ImageSource, digest: str) -> Iterator[None]:
    """Check afterwards that a file which the block has read still has the expected content."""
    yield
    if isinstance(image, str | os.PathLike) and digest_of(image) != digest:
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
