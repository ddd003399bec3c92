"""COCO's JSON of instances, with run lengths or polygons."""

import json
from itertools import count, pairwise
from typing import Any, BinaryIO

import numpy as np

from dpyseg.analysis.outlines import outlines
from dpyseg.analysis.runs import Runs
from dpyseg.api.export.results import LabelledImage, Results

LIMITS = 16 * 32 ** np.arange(7)  # the least numbers that 1, 2, ... groups of bits cannot hold


def write_coco(file: BinaryIO, results: Results, polygons: bool) -> None:
    """An annotation for each id in each label file. They are written as they are made."""

    def annotated(image: LabelledImage) -> tuple[tuple[int, ...], list[tuple[str, dict[str, Any]]]]:
        found = []
        for layer in image.layers:
            runs = Runs.of(results.labels(layer))
            level = {} if layer.detail is None else {"detail": layer.detail}
            shapes = _polygons(runs) if polygons else _run_lengths(runs)
            measures = runs.ids.tolist(), runs.areas.tolist(), runs.boxes.tolist(), shapes
            for id_, area, box, shape in zip(*measures, strict=True):
                own = {"label": id_, **level, "area": area, "bbox": box, "segmentation": shape}
                found.append((results.class_of(layer, id_), own))
        return runs.shape, found

    # CVAT takes the category 0 for none. With ids one higher, all folders of a model still agree.
    names = results.named
    categories = {name: id_ + 1 for id_, name in reversed(names.items())}
    unused = (number for number in count(1) if number - 1 not in names)
    images: list[dict[str, Any]] = []
    numbers = count(1)
    file.write(b'{\n"info": {"description": "Exported by dpyseg"},\n"licenses": [],\n')
    file.write(b'"annotations": [')
    for image, (shape, found) in zip(results.images, results.each(annotated), strict=True):
        size = {"height": shape[0], "width": shape[1]}
        images.append({"id": len(images) + 1, "file_name": image.file_name, **size})
        for name, own in found:
            if name not in categories:
                categories[name] = own["label"] + 1 if results.has_categories else next(unused)
            # Training and COCO's scores ignore a crowd, so run lengths are not marked as one.
            ids = {"id": next(numbers), "image_id": len(images), "category_id": categories[name]}
            file.write(b"," * (ids["id"] > 1) + b"\n" + _json(ids | {"iscrowd": 0} | own))
    listed = [
        {"id": number, "name": name, "supercategory": ""}
        for name, number in sorted(categories.items(), key=lambda item: item[1])
    ]
    file.write(b'\n],\n"images": %s,\n"categories": %s\n}' % (_json(images), _json(listed)))


def _json(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _polygons(runs: Runs) -> list[Any]:
    return [[piece.ravel().tolist() for piece in pieces] for pieces in outlines(runs)]


def _run_lengths(runs: Runs) -> list[Any]:
    return [{"size": runs.shape, "counts": text} for text in _compressed(*runs.lengths())]


def _compressed(lengths: np.ndarray, starts: np.ndarray) -> list[str]:
    """COCO's text for the run lengths of each segment.

    From the fourth on, a length is given by its difference from the last but one. Each number is
    cut into groups of five bits, the lowest first, until the rest only repeats its sign. A sixth
    bit says that another group follows, and the characters count from "0".
    """
    places = np.arange(len(lengths)) - starts.repeat(np.diff(starts, append=len(lengths)))
    numbers = np.where(places < 3, lengths, lengths - np.roll(lengths, 2))
    sizes = 1 + np.searchsorted(LIMITS, np.maximum(numbers, ~numbers), "right")
    firsts = sizes.cumsum() - sizes
    groups = np.arange(sizes.sum()) - firsts.repeat(sizes)
    codes = (numbers.repeat(sizes) >> 5 * groups & 31) + 32 * (groups + 1 < sizes.repeat(sizes))
    text = (ord("0") + codes).astype(np.uint8).tobytes().decode()
    return [text[start:stop] for start, stop in pairwise([*firsts[starts].tolist(), len(text)])]
