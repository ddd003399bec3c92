"""Writing one file safely: whole or not at all, and over nothing of the user's."""

import errno
import io
import json
import os
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from tqdm import tqdm

from dpyseg.analysis.label_files import MARK, WIDE_IDS, ids_as_colours
from dpyseg.preprocessing.images.decoding import open_image

#: Matches the files that `atomically` has begun and not yet put in place.
PARTIAL_FILES = "." + "[0-9a-f]" * 32 + ".partial"


def say(message: str) -> None:
    """One line for the user, clear of any progress bar."""
    tqdm.write(f"dpyseg: {message}", file=sys.stderr)


def check_writable(folder: Path) -> None:
    """Make the folder, and find out before any work whether it takes files."""
    if folder.is_file():
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error


def not_ours(path: Path) -> ValueError:
    cause = "was not written by dpyseg, or has been changed since"
    return ValueError(f"{path} {cause}: move it, or choose another --out")


def check_output(out: Path, inputs: Sequence[Path], is_ours: Callable[[Path], bool]) -> None:
    """Refuse an `out` that is anything but an unchanged earlier output of the same command."""
    if out.is_dir():
        raise ValueError(f"{out} is a folder: --out names the file to write")
    if out.exists() and any(os.path.exists(path) and out.samefile(path) for path in inputs):
        raise ValueError(f"{out} is an input: choose another --out")
    if os.path.lexists(out) and not is_ours(out):
        raise not_ours(out)
    check_writable(out.parent)


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("w+b") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def encoded(pixels: np.ndarray, suffix: str, record: dict[str, Any] | None = None) -> bytes:
    """A JPEG or a PNG, marked as a result of dpyseg's. A PNG can carry a record, and int32 ids."""
    file, info = io.BytesIO(), PngInfo()
    info.add_text(MARK, json.dumps(record or {}))
    if pixels.dtype == np.int32:
        info.add_text(WIDE_IDS, "65536 * red + 256 * green + blue")
        pixels = ids_as_colours(pixels)
    if suffix == ".jpg":
        Image.fromarray(pixels).save(file, "JPEG", quality=90, comment=MARK.encode())
    else:
        Image.fromarray(pixels).save(file, "PNG", compress_level=1, pnginfo=info)
    return file.getvalue()


def record_in(path: Path) -> dict[str, Any] | None:
    """The record in an image's header, or None if it is not marked as a result of dpyseg's.

    Some editors keep the mark, so it says where a file came from, and not that it is unchanged.
    """
    with suppress(OSError, ValueError, SyntaxError, TypeError), open_image(path) as image:
        if image.info.get("comment") in (MARK.encode(), b"dpyseg"):
            return {}
        return dict(json.loads(image.info.get(MARK) or image.info.get("dpyseg", "")))
    return None


def is_remnant(path: Path) -> bool:
    """Whether this is what a power cut leaves of a result: an empty file, or the start of a PNG."""
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            marked = path.suffix == ".png" and record_in(path) is not None
            return path.stat().st_size == 0 or (marked and b"IEND" not in path.read_bytes())
    return False
