"""The output folders of version 0.1, whose files have no seals.

Whether such a file is unchanged is told from the exact way in which that version wrote it.
"""

import io
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from dpyseg.api.files.damage import FormatError
from dpyseg.api.files.hashes import archive_digest
from dpyseg.api.files.seals import SEAL

#: The header, the mark, and at once pixels at the fastest compression, which editors do not use.
_PNG_START = re.compile(rb"\x89PNG.{29}....tEXtdpyseg\0\{[ -~]*?\}.{8}IDAT\x78\x01", re.DOTALL)
_REPORT_START = b'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Categories<'


def is_unchanged(path: Path, model_digest: str | None) -> bool:
    """Whether version 0.1 wrote this file, and it shows no sign of change."""
    if path.is_symlink() or not path.is_file() or SEAL in (content := path.read_bytes()):
        return False
    with suppress(OSError, ValueError, SyntaxError, TypeError, LookupError):
        if path.suffix == ".npz":
            return archive_digest(path) == model_digest
        if path.suffix == ".png":
            return bool(_PNG_START.match(content)) and content.endswith(b"IEND\xaeB`\x82")
        if path.suffix == ".jpg":
            with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
                at_quality_90 = getattr(image, "quantization", {})[0][:4] == [3, 2, 2, 3]
                return image.info["comment"] == b"dpyseg" and at_quality_90
        if path.suffix == ".html":  # the model was written just after it
            later = path.stat().st_mtime - path.with_name("model.npz").stat().st_mtime
            return content.startswith(_REPORT_START) and content.endswith(b"html>\n") and later < 1
        summary = json.loads(content)
        as_written = json.dumps(summary, indent=2).encode() == content
        return as_written and summary["holds"] in ("segments", "categories")
    return False


def upgraded(summary: dict[str, Any], out: Path) -> dict[str, Any]:
    """A summary of `discover` with what it did not record: its model, and each image's file."""
    if "shares" not in summary or "model_digest" in summary:
        return summary
    with suppress(OSError, FormatError):
        summary["model_digest"] = archive_digest(out / "model.npz")
    for name, entry in summary["images"].items():
        if "shares" in entry:
            entry |= {"source": entry["input"], "labels": f"labels/{name}.png"}
            entry["model_digest"] = summary.get("model_digest")
    return summary


def upgraded_record(record: dict[str, Any], role: str) -> dict[str, Any]:
    """The label files of `discover` did not name themselves, and had raw ids as "categories"."""
    return record if "labels" in record else {"labels": role, "categories": []}
