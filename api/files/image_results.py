"""The files of one image in an output folder, and its entry in the summary."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpyseg.api.files.layout import Entry, is_level, role_of
from dpyseg.api.files.seals import sealed
from dpyseg.api.files.sources import files_in, located
from dpyseg.api.files.writing import encoded
from dpyseg.preprocessing.images.bands import Bands
from dpyseg.preprocessing.images.reading import ImageSource, name_of


class ImageResult(NamedTuple):
    """One image's files, ready to be written. Any process can make this."""

    files: dict[str, bytes]  #: by their kind
    notes: Sequence[str] = ()
    seconds: float | None = None

    @classmethod
    def of(cls, name: str, parts: Mapping[str, np.ndarray | bytes], record: Entry) -> ImageResult:
        """Encode images by their kind. Labels take 16 bits, so that -1 becomes 65535."""
        roles, files = {kind: role_of(kind, name) for kind in parts}, {}
        for kind, content in parts.items():
            if not isinstance(content, bytes):
                pixels = (
                    content.astype(np.uint16) if kind == "labels" or is_level(kind) else content
                )
                own = roles | record if kind == "labels" else None
                content = encoded(pixels, roles[kind][-4:], own)
            files[kind] = sealed(content, roles[kind])
        return cls(files, record.get("notes", ()))


def place_of(source: ImageSource) -> Entry:
    """Where an image is. Its folder's inode tells that folder from a later one of the same name."""
    place: Entry = {"input": name_of(source)}
    if isinstance(source, Path) or (isinstance(source, Bands) and source.path):
        place["source"] = os.path.realpath(located(source))
        if isinstance(source, Bands) and source.is_stack:
            # A link's own name is that of its band, so only its folder is resolved.
            real = (Path(os.path.realpath(file.parent), file.name) for file in files_in(source))
            place["band_files"] = [*map(str, real)]
        with suppress(OSError):
            place["source_folder"] = os.stat(os.path.dirname(place["source"])).st_ino
    return place
