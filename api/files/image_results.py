"""The files of one image in an output folder, and its entry in the summary."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dpyseg.api.files.seals import sealed
from dpyseg.api.files.writing import encoded
from dpyseg.preprocessing.images.reading import ImageSource, name_of

IMAGE_FILES = {
    "labels": "labels/{}.png",
    "overlay": "overlays/{}.jpg",
    "boundaries": "boundaries/{}.png",
    "uncertainty": "uncertainty/{}.png",
}

#: An image's entry in the summary.
Entry = dict[str, Any]


class ImageResult(NamedTuple):
    """One image's files, ready to be written. Any process can make this."""

    files: dict[str, bytes]  #: by their kind in `IMAGE_FILES`
    notes: Sequence[str] = ()
    seconds: float | None = None

    @classmethod
    def of(cls, name: str, images: Mapping[str, np.ndarray], record: Entry) -> ImageResult:
        """Encode images by their kind. Labels take 16 bits, so that -1 becomes 65535."""
        roles, files = {kind: IMAGE_FILES[kind].format(name) for kind in images}, {}
        for kind, pixels in images.items():
            if kind == "labels":
                content = encoded(pixels.astype(np.uint16), ".png", roles | record)
            else:
                content = encoded(pixels, roles[kind][-4:])
            files[kind] = sealed(content, roles[kind])
        return cls(files, record.get("notes", ()))


def files_of(entry: Entry) -> list[str]:
    """The files that an entry lists, the labels first."""
    return [entry[kind] for kind in IMAGE_FILES if kind in entry]


def place_of(source: ImageSource) -> Entry:
    """Where an image is. Its folder's inode tells that folder from a later one of the same name."""
    place: Entry = {"input": name_of(source)}
    if isinstance(source, Path):
        place["source"] = os.path.realpath(source)
        with suppress(OSError):
            place["source_folder"] = os.stat(os.path.dirname(place["source"])).st_ino
    return place
