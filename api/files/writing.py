"""Writing a command's results safely: whole or not at all, and over nothing of the user's."""

import json
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from tqdm import tqdm

from dpyseg.preprocessing.images.decoding import open_image

RESULT_FILES = {
    "labels": "labels/{}.png",
    "overlay": "overlays/{}.jpg",
    "boundaries": "boundaries/{}.png",
    "uncertainty": "uncertainty/{}.png",
}


def result_folders(out: Path) -> list[Path]:
    return [out / name for name in ("labels", "overlays", "boundaries", "uncertainty", "cache")]


def say(message: str) -> None:
    """One line for the user, clear of any progress bar."""
    tqdm.write(f"dpyseg: {message}", file=sys.stderr)


def check_writable(folder: Path) -> None:
    """Make the folder, and find out before any work whether it takes files."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder)) from error


def read_summary(out: Path) -> dict[str, Any] | None:
    """None if the folder's summary is missing or is not dpyseg's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        summary = json.loads((out / "summary.json").read_bytes())
        return summary | {"holds": str(summary["holds"]), "images": dict(summary["images"])}
    return None


def check_results(out: Path, names: Iterable[str], holds: str) -> None:
    """Check that "segments" or "categories" can go here, and would replace nothing else."""
    summary = read_summary(out)
    if summary and summary["holds"] != holds:
        raise ValueError(f"{out} holds {summary['holds']}, not {holds}: choose another --out")
    new = [name for name in names if not summary or name not in summary["images"]]
    paths = [out / pattern.format(name) for name in new for pattern in RESULT_FILES.values()]
    for path in paths + [out / "summary.json"] * (summary is None):
        if path.exists() and not _is_marked(path):
            raise ValueError(f"{path} was not written by dpyseg: move it, or choose another --out")
    for folder in (out, out / "labels"):
        check_writable(folder)


def _is_marked(path: Path) -> bool:
    with suppress(OSError, ValueError, SyntaxError), open_image(path) as image:
        return "dpyseg" in image.info or image.info.get("comment") == b"dpyseg"
    return False


def check_output_file(out: Path, inputs: Sequence[Path]) -> None:
    if out.is_dir():
        raise ValueError(f"{out} is a folder: --out names the file to write")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise ValueError(f"{out} is an input: choose another --out")
    check_writable(out.parent)


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(out: Path, before: float) -> None:
    """Those that a killed run left."""
    pattern = "." + "[0-9a-f]" * 32 + ".partial"
    for path in chain(out.glob(pattern), *(each.rglob(pattern) for each in result_folders(out))):
        with suppress(FileNotFoundError):
            if path.stat().st_mtime < before:
                path.unlink()


def write_image(path: Path, pixels: np.ndarray, record: str = "{}") -> None:
    """A JPEG or a PNG, marked as dpyseg's. A PNG also carries a JSON record."""
    info = PngInfo()
    info.add_text("dpyseg", record)
    with atomically(path) as file:
        if path.suffix == ".jpg":
            Image.fromarray(pixels).save(file, "JPEG", quality=90, comment=b"dpyseg")
        else:
            Image.fromarray(pixels).save(file, "PNG", compress_level=1, pnginfo=info)


def write_labels(path: Path, labels: np.ndarray, record: str) -> None:
    """In 16 bits, so that -1 becomes 65535."""
    write_image(path, labels.astype(np.uint16), record)


def label_record(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged, or is not dpyseg's."""
    with suppress(OSError, ValueError, KeyError, SyntaxError, TypeError), open_image(path) as image:
        record = dict(json.loads(image.info["dpyseg"]))
        image.verify()
        return record
    return None


def write_json(path: Path, content: dict[str, Any]) -> None:
    with atomically(path) as file:
        file.write(json.dumps(content, indent=2).encode())
