"""Seals, by which dpyseg knows a file that it wrote and that nobody has changed since.

A seal is a checksum of the file's bytes and of its role, such as ``labels/a.png``. It stands at the
end of the file, in a place that its format allows. So the knowledge needs no index that a killed
run could leave behind, and a file that was edited, or copied to another name, is the user's.
"""

import hashlib
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import BinaryIO

SEAL = b"dpyseg-seal"
BLOCK = 2**20  # bytes that are read at a time
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"


def _png_ending(text: bytes) -> bytes:
    chunk = b"tEXt" + text.replace(b" ", b"\0")
    return struct.pack(">I", len(text)) + chunk + struct.pack(">I", zlib.crc32(chunk)) + _PNG_END


_JSON_ENDING = (b"\n}", lambda text: b',\n  "checksum": "%s"\n}' % text)
_ZIP_ENDING = (b"\0\0", lambda text: struct.pack("<H", len(text)) + text)
#: For each format, how a plain file ends, and how it ends with a comment that holds some text.
_ENDINGS: dict[str, tuple[bytes, Callable[[bytes], bytes]]] = {
    ".png": (_PNG_END, _png_ending),
    ".jpg": (b"\xff\xd9", lambda x: b"\xff\xfe" + struct.pack(">H", len(x) + 2) + x + b"\xff\xd9"),
    ".npz": _ZIP_ENDING,
    ".zip": _ZIP_ENDING,
    ".xml": (b"</View>\n", lambda text: b"  <!-- %s -->\n</View>\n" % text),  # Label Studio's
    # A list of Label Studio's tasks, each of which may have a "meta".
    ".tasks": (b"}\n]", lambda text: b', "meta": {"checksum": "%s"}}\n]' % text),
    ".html": (b"", lambda text: b"<!-- %s -->\n" % text),
    ".csv": (b"\r\n", lambda text: text + b"\r\n"),  # in the last cell: CSV has no comments
    ".json": _JSON_ENDING,
    ".geojson": _JSON_ENDING,
    ".tif": (b"", lambda text: text),  # nothing in the file points there, so no reader looks
}


def _seal(body: Iterable[bytes], role: str) -> bytes:
    digest = hashlib.sha256(role.encode(errors="backslashreplace") + b"\0")
    for block in body:
        digest.update(block)
    return _ENDINGS[PurePosixPath(role).suffix][1](SEAL + b" " + digest.hexdigest()[:32].encode())


def _start_of(file: BinaryIO, size: int) -> Iterator[bytes]:
    """In blocks, because an export may be larger than the memory."""
    file.seek(0)
    for done in range(0, size, BLOCK):
        yield file.read(min(BLOCK, size - done))


def sealed(content: bytes, role: str) -> bytes:
    """The content of a file, with its seal. The suffix of `role` names the format."""
    body = content.removesuffix(_ENDINGS[PurePosixPath(role).suffix][0])
    return body + _seal([body], role)


def seal_file(file: BinaryIO, role: str) -> None:
    """As `sealed`, for a whole file that has just been written, and can be read too."""
    size = file.seek(0, 2) - len(_ENDINGS[PurePosixPath(role).suffix][0])
    seal = _seal(_start_of(file, size), role)
    file.seek(size)
    file.write(seal)


def is_sealed(path: Path, role: str) -> bool:
    """Whether the file is exactly as `sealed` made it for this role."""
    if path.is_symlink() or not path.is_file():
        return False
    length = len(_seal([], role))
    with path.open("rb") as file:
        size = file.seek(0, 2)
        file.seek(max(size - length, 0))
        if SEAL not in (ending := file.read()):  # so a user's large file is never read whole
            return False
        return ending == _seal(_start_of(file, size - length), role)
