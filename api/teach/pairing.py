"""Finding each image's markers, and checking them before anything is fitted."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dpyseg.analysis.evaluation import files_by_name
from dpyseg.api.discover.cache import NamedImage
from dpyseg.api.files.finding import IMAGE_SUFFIXES, check_all_paired, named_images, paired_by_name
from dpyseg.api.files.markers import Legend, MarkerSource
from dpyseg.api.files.names import Names
from dpyseg.api.files.sources import is_stack, path_of
from dpyseg.api.teach.regions import digest_of_ids
from dpyseg.preprocessing import ImageError
from dpyseg.preprocessing.images.reading import read_pixels
from dpyseg.preprocessing.marks import Marks

#: A folder of files named as the images are, or the markers by each image's name or number.
Markers = str | os.PathLike | Mapping[Any, MarkerSource]


def marked_images(
    images: Any, markers: Markers, names: Names | None, out: Path | None
) -> tuple[list[NamedImage], Legend]:
    """Every image, with its markers if those have any marks."""
    if isinstance(markers, Mapping):
        named = named_images(images, out)
        paired = _by_name(markers, list(named))
    elif isinstance(markers, str | os.PathLike):
        files = files_by_name(Path(markers).absolute(), tuple(IMAGE_SUFFIXES), "images")
        named = named_images(images, out, apart=files.values())
        paired = _by_file(files, named)
    else:
        raise TypeError(
            'markers must be a folder, or such as {"name of an image": array}, '
            f"not {type(markers).__name__}"
        )
    legend = Legend.of(paired.values(), names)
    if len(legend.ids) < 2:
        raise ValueError(
            f"the markers have {'one class' if legend.ids else 'no marks'}, and teaching takes two "
            "or more: every pixel gets a class, so mark the background too"
        )
    items = {name: NamedImage(name, source) for name, source in named.items()}
    for name, own in paired.items():
        ids, pixels = legend.read(own), read_pixels(named[name])
        if ids.shape != (size := pixels.rgb.shape[:2]):
            raise ImageError(
                f"{_called(own, f'the markers of image {name}')}: {ids.shape[1]}×{ids.shape[0]} is "
                f"not the size of {_called(named[name], 'that image')}, {size[1]}×{size[0]}"
                + " once it is turned upright"
                * (ids.shape == size[::-1])
            )
        if Marks.on(pixels, ids).pixels.any():
            items[name] = items[name]._replace(markers=own, markers_digest=digest_of_ids(ids))
    return list(items.values()), legend


def _called(source: Any, otherwise: str) -> str:
    return str(path_of(source) or otherwise)


def _by_name(markers: Mapping[Any, MarkerSource], images: list[str]) -> dict[str, MarkerSource]:
    paired: dict[str, MarkerSource] = {}
    for key, own in markers.items():
        name = images[key] if key in range(len(images)) else key
        if name not in images:
            raise ValueError(
                f"no image is called {key!r}, which has markers; the first is {images[0]!r}"
            )
        if name in paired:
            raise ValueError(f"the image {name!r} has markers both by its name and by its number")
        paired[name] = Path(own).absolute() if isinstance(own, str | os.PathLike) else own
    return paired


def _by_file(files: Mapping[str, Path], images: Mapping[str, Any]) -> dict[str, MarkerSource]:
    # A name has lost its image's suffix, which the name of a marker file may keep.
    def spelled(name: str, source: Any) -> Path:
        path = path_of(source)
        suffix = path.suffix if path and not is_stack(source) else ".png"
        return Path(name if name.endswith(suffix) else name + suffix)

    pairs = paired_by_name(
        {Path(name): spelled(name, source) for name, source in images.items()}, files, "marker file"
    )
    check_all_paired(files.values(), pairs.values())
    return {name: pairs[Path(name)] for name in images if Path(name) in pairs}
