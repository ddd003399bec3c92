"""Palette PNGs with a label map, in the archive that CVAT calls "Segmentation mask 1.1"."""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from itertools import chain, count
from pathlib import PurePosixPath
from typing import BinaryIO

import numpy as np
from PIL import Image

from dpyseg.analysis.pictures import colours
from dpyseg.analysis.runs import Runs
from dpyseg.api.export.results import LabelledImage, Results
from dpyseg.preprocessing.images.raster import ImageError

PALETTE_SIZE = 256
MOST_OBJECTS = 254  # Pascal VOC keeps 0 for the background, and 255 for what is ignored
#: Pascal VOC's colours, which deal the bits of an index out to the channels, the highest first.
_BITS = np.arange(PALETTE_SIZE)[:, None, None] >> np.arange(9).reshape(3, 3) & 1
OBJECT_COLOURS = (_BITS * [[128], [64], [32]]).sum(1).astype(np.uint8)


def write_cvat(file: BinaryIO, results: Results) -> None:
    """Each image has one layer. A class's index in every PNG is its place in the label map."""

    def classes_in(image: LabelledImage) -> dict[int, str]:
        (layer,) = image.layers
        ids = Runs.of(results.labels(layer)).ids.tolist()
        return {id_: results.name_of(layer, id_) for id_ in {*ids, *layer.names}}

    # The label map must be whole before any PNG is made, so each file is read twice.
    first_ids: dict[str, int] = {}
    for id_, name in sorted({pair for own in results.each(classes_in) for pair in own.items()}):
        first_ids.setdefault(name, id_)
    indices = {name: index for index, name in enumerate(first_ids, 1)}
    palette = _distinct_colours(list(first_ids.values()))

    def pictures(image: LabelledImage) -> dict[str, bytes]:
        (layer,) = image.layers
        labels = results.labels(layer)
        ids = Runs.of(labels).ids
        classes = [indices.get(results.name_of(layer, id_)) for id_ in ids.tolist()]
        if None in classes:
            raise ImageError(f"{layer.path}: it changed while it was in use")
        # The last entry stays 0, and is the one that pixels in no segment take.
        table = np.zeros(int(ids.max(initial=0)) + 2, np.min_scalar_type(len(palette) - 1))
        table[ids] = classes
        made = {"SegmentationClass": _png(pixels := table[labels], palette)}
        if len(own := np.unique(table[ids])) <= MOST_OBJECTS:
            objects = np.zeros(len(palette), np.uint8)
            objects[own] = np.arange(1, len(own) + 1)
            made["SegmentationObject"] = _png(objects[pixels], OBJECT_COLOURS)
        return made

    stems, names = _stems(results), _label_names(first_ids, results.notes)
    label_map = ["# label:color_rgb:parts:actions"]
    label_map += [f"{x}:{r},{g},{b}::" for x, (r, g, b) in zip(names, palette, strict=True)]
    with zipfile.ZipFile(file, "w") as archive:

        def add(path: str, content: bytes) -> None:
            member = zipfile.ZipInfo(path)  # with no date, so that the same labels give one file
            member.external_attr = 0o644 << 16
            archive.writestr(member, content)

        add("labelmap.txt", _lines(label_map))
        add("ImageSets/Segmentation/default.txt", _lines(stems))
        for stem, made in zip(stems, results.each(pictures), strict=True):
            for folder, content in made.items():
                add(f"{folder}/{stem}.png", content)


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _png(indices: np.ndarray, palette: np.ndarray) -> bytes:
    """CVAT goes by the colours, so it also takes a PNG of more classes than a palette holds."""
    file, fits = io.BytesIO(), len(palette) <= PALETTE_SIZE
    image = Image.fromarray(indices if fits else palette.take(indices, 0))
    if fits:
        image.putpalette(palette.tobytes())
    image.save(file, "PNG", bits=8, compress_level=1)
    return file.getvalue()


def _distinct_colours(ids: list[int]) -> np.ndarray:
    """(1 + classes, 3): black, then the colours of the overlays, altered where they repeat."""
    used = {0: None}
    for colour in colours(np.array([0, *ids]))[1:]:
        number = int.from_bytes(colour.tobytes())
        while number in used:
            number = (number + 0x010307) % 2**24
        used[number] = None
    return np.array([list(number.to_bytes(3)) for number in used], np.uint8)


def _label_names(names: Iterable[str], notes: list[str]) -> list[str]:
    """The background and the classes, as a line of a label map can hold them, each once."""
    plain = {x: re.sub(r"^#|[:\r\n\ud800-\udfff]", "_", x.strip()) for x in names}
    taken = {name for name in plain if plain[name] == name}

    def free(name: str) -> str:
        choices = chain([name], (f"{name} {number}" for number in count(2)))
        taken.add(chosen := next(choice for choice in choices if choice not in taken))
        return chosen

    for name in [name for name in plain if name not in taken]:
        plain[name] = free(plain[name])
        notes.append(f"a label map cannot hold the name {name!r}, so it has {plain[name]!r}")
    return [free("no segment" if "background" in taken else "background"), *plain.values()]


def _stems(results: Results) -> list[str]:
    """CVAT finds an image by its path without the suffix, which stays only if that would clash."""
    paths = [PurePosixPath(image.file_name) for image in results.images]
    uses = Counter(str(path.with_suffix("")).casefold() for path in paths)
    stems, taken = [], set()
    for path in paths:
        stem = str(path.with_suffix(""))
        stem = stem if uses[stem.casefold()] == 1 else str(path)
        if re.search(r"[\r\n\ud800-\udfff]", stem) or stem in taken:
            raise ValueError(f"a list of images cannot hold {str(path)!r}: rename that image")
        if stem == str(path) != str(path.with_suffix("")) or re.search(r"^[#\s]|\s$", stem):
            results.notes.append(f"CVAT will not find the image {str(path)!r} by that name")
        stems.append(stem)
        taken.add(stem)
    return stems
