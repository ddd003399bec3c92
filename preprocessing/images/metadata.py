"""Taking the metadata out of a file, so that bad or huge metadata cannot cost its pixels.

Pillow parses profiles, text and EXIF as it opens a file, and gives up if one of them fails. Its
switches for that are global, so they are of no use in threads.
"""

import re
from collections.abc import Iterator

PNG_START, JPEG_START = b"\x89PNG", b"\xff\xd8\xff"
#: The brands of HEIC and AVIF. Videos have the same container, and are too large to read in vain.
HEIF_START = re.compile(rb"....ftyp(avi[fs]|he[iv][cxms]|m[is]f1)", re.DOTALL)
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"acTL", b"fcTL", b"fdAT")
#: APP0 and APP14 are not among these, because they say how the colours are coded.
JPEG_METADATA_MARKERS = (*range(0xE1, 0xEE), 0xEF, 0xFE)


def can_strip(start: bytes) -> bool:
    """Whether `without_metadata` knows the format of a file that begins so."""
    return start.startswith((PNG_START, JPEG_START)) or bool(HEIF_START.match(start))


def without_metadata(content: bytes) -> tuple[bytes, bytes | None]:
    """The file with only what its pixels need, and any EXIF that holds its orientation."""
    if content.startswith(PNG_START):
        chunks = list(_png_chunks(content))
        kept = [chunk for kind, chunk in chunks if kind in PNG_PIXEL_CHUNKS]
        exifs = (bytes(chunk[8:-4]) for kind, chunk in chunks if kind == b"eXIf")
        return b"".join([content[:8], *kept]), next(exifs, None)
    if content.startswith(JPEG_START):
        segments = list(jpeg_segments(content))
        kept = [segment for marker, segment in segments if marker not in JPEG_METADATA_MARKERS]
        exifs = (bytes(segment[4:]) for _, segment in segments if segment[4:10] == b"Exif\0\0")
        return b"".join([content[:2], *kept]), next(exifs, None)
    # HEIC and AVIF find their parts by offset, so the item is renamed and not cut out. They keep
    # the orientation elsewhere.
    return re.sub(rb"(infe.{8,10})Exif", rb"\1skip", content, flags=re.DOTALL), None


def jpeg_segments(content: bytes) -> Iterator[tuple[int, memoryview]]:
    """Each segment of the header with its marker, and then the rest of the file with 0."""
    start = 2
    while (marker := content[start : start + 2]) >= b"\xff\xc0" and marker != b"\xff\xda":
        padding = marker == b"\xff\xff"
        end = start + (1 if padding else 2 + int.from_bytes(content[start + 2 : start + 4]))
        yield marker[1], memoryview(content)[start:end]
        start = end
    yield 0, memoryview(content)[start:]


def _png_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    start = 8
    while start < len(content):
        end = start + 12 + int.from_bytes(content[start : start + 4])
        yield content[start + 4 : start + 8], memoryview(content)[start:end]
        start = end
