"""Label Studio's tasks, with a brush mask for each id. It imports no palette PNGs."""

import json
from collections.abc import Mapping
from typing import Any, BinaryIO
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

import numpy as np

from dpyseg.analysis.pictures import colours
from dpyseg.analysis.runs import Runs
from dpyseg.api.export.results import LabelledImage, Results

LOCAL_FILES = "/data/local-files/?d="  # how Label Studio serves the files of its own machine
CHANNELS = 4
#: The bits of a run's length, among which each run chooses.
WIDTHS = np.array([3, 4, 8, 16])
LONGEST = 2**16


def write_tasks(file: BinaryIO, results: Results, image_root: str) -> dict[str, int]:
    """A task for each image, with its masks as a prediction. Returns an id of each label."""

    root = image_root if image_root.endswith(("/", "=")) or not image_root else f"{image_root}/"
    # Only addresses on the web are escaped. Those of cloud storage hold a plain key.
    is_web = "://" not in root or root.startswith("http")

    def task(image: LabelledImage) -> tuple[bytes, dict[str, int]]:
        regions: list[dict[str, Any]] = []
        labels: dict[str, int] = {}
        for layer in image.layers:
            # A brush mask goes along the rows, which are the columns of the transpose.
            runs = Runs.of(results.labels(layer).T)
            size = {"original_width": runs.shape[0], "original_height": runs.shape[1]}
            stretches = np.split(*runs.lengths())[1:]
            for id_, lengths in zip(runs.ids.tolist(), stretches, strict=True):
                labels.setdefault(name := results.class_of(layer, id_), id_)
                value = {"format": "rle", "brushlabels": [name], "rle": list(_packed(lengths))}
                tags = {"type": "brushlabels", "from_name": "label", "to_name": "image"}
                own = {"id": f"r{len(regions)}-{id_}", "image_rotation": 0, "value": value}
                regions.append(tags | size | own)
        path = quote(image.file_name, errors="surrogateescape") if is_web else image.file_name
        prediction = {"model_version": "dpyseg", "result": regions}
        content = {"data": {"image": root + path}, "predictions": [prediction]}
        return json.dumps(content, separators=(",", ":")).encode(), labels

    labels = {name: id_ for id_, name in reversed(results.named.items())}
    for number, (content, own) in enumerate(results.each(task)):
        file.write((b",\n" if number else b"[\n") + content)
        labels = own | labels
    file.write(b"\n]")
    return labels


def interface(labels: Mapping[str, int]) -> bytes:
    """The labelling interface that the tasks refer to, in the colours of the overlays."""
    lines = ["<View>", '  <Image name="image" value="$image" zoom="true"/>']
    lines += ['  <BrushLabels name="label" toName="image">']
    for name, id_ in sorted(labels.items(), key=lambda item: item[::-1]):
        colour = colours(np.array(id_)).tobytes().hex()
        lines += [f'    <Label value={quoteattr(name)} background="#{colour}"/>']
    return "\n".join([*lines, "  </BrushLabels>", "</View>\n"]).encode(errors="replace")


def _packed(lengths: np.ndarray) -> bytes:
    """A mask's RGBA bytes in Label Studio's code, given its stretches outside and inside.

    The header gives the number of bytes, the bits of a value, and the `WIDTHS`. Then each run has
    a set bit, two bits that choose a width, its length in that width, and its value. The bits of a
    value, the widths and the lengths are all stored less one.
    """
    lengths = CHANNELS * lengths
    header = [(lengths.sum(), 32), (8 - 1, 5), *((width - 1, 4) for width in WIDTHS)]
    pieces = -(-lengths // LONGEST)
    values = (255 * (np.arange(len(lengths)) % 2)).repeat(pieces)
    runs = np.full(len(values), LONGEST - 1)
    runs[pieces.cumsum()[pieces > 0] - 1] = (lengths[pieces > 0] - 1) % LONGEST
    choices = np.searchsorted(2**WIDTHS, runs, "right")
    words = ((4 + choices) << WIDTHS[choices] | runs) << 8 | values
    words, sizes = np.hstack([np.transpose(header), [words, 3 + WIDTHS[choices] + 8]])
    bits = np.unpackbits(words.astype(">u4").view(np.uint8)).reshape(-1, 32)
    return np.packbits(bits[np.arange(32) >= 32 - sizes[:, None]]).tobytes()
