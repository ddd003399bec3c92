"""The files of one image in an output folder, and its entry in the summary."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dpyseg.analysis.label_files import stored_ids
from dpyseg.api.files.georeferencing import georeferencing_of
from dpyseg.api.files.geotiffs import geotiff
from dpyseg.api.files.layout import Entry, geotiff_kind, holds_ids, role_of, with_geotiffs
from dpyseg.api.files.seals import sealed
from dpyseg.api.files.sources import files_in, located
from dpyseg.api.files.writing import encoded
from dpyseg.preprocessing.images.bands import Bands
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT
from dpyseg.preprocessing.images.raster import errors_named
from dpyseg.preprocessing.images.reading import ImageSource, name_of


class ImageResult(NamedTuple):
    """One image's files, ready to be written. Any process can make this."""

    files: dict[str, bytes]  #: by their kind
    notes: Sequence[str] = ()
    seconds: float | None = None

    @classmethod
    def of(
        cls,
        name: str,
        parts: Mapping[str, np.ndarray | bytes],
        record: Entry,
        source: ImageSource | None = None,
    ) -> ImageResult:
        """Encode images by their kind. If the `source` is georeferenced, PNGs get a GeoTIFF too."""
        place = georeferencing_of(source)
        roles = {
            kind: role_of(kind, name) for kind in (with_geotiffs([*parts]) if place else parts)
        }
        if place:
            record = record | {"georeferencing": place.digest}
            record |= {"orientation": place.orientation} if place.orientation != 1 else {}
        files = {}
        for kind, content in parts.items():
            if isinstance(content, bytes):
                files[kind] = content
                continue
            pixels = stored_ids(content) if holds_ids(kind) else content
            own = roles | record if kind == "labels" else None
            files[kind] = encoded(pixels, roles[kind][-4:], own)
            if place and geotiff_kind(kind) in roles:
                known = None if holds_ids(kind) else np.asarray(parts["labels"]) != NO_SEGMENT
                with errors_named(name if source is None else name_of(source)):
                    files[geotiff_kind(kind)] = geotiff(pixels, place, known)
        files = {kind: sealed(content, roles[kind]) for kind, content in files.items()}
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
