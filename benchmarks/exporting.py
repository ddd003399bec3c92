"""The time of `dpyseg export`, against pycocotools' encoder on the same label files."""

import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from pycocotools import mask as coco
from scipy.ndimage import gaussian_filter
from shared import print_table, timed
from skimage.segmentation import watershed

from dpyseg import export
from dpyseg.preprocessing.images.enlarging import enlarge

#: The images, their height and width, and the segments in each.
CASES = ((1, (4000, 6000), 300), (2000, (321, 481), 12))
FORMATS = {
    "Run lengths": ("a.json", "coco", False),
    "Polygons": ("b.json", "coco", True),
    "CVAT": ("c.zip", "cvat", False),
    "Label Studio": ("d.json", "label-studio", False),
}


def make_folder(folder: Path, images: int, shape: tuple[int, int], segments: int) -> None:
    """Random segments with winding borders, as `dpyseg segment` would leave them."""
    relief = gaussian_filter(np.random.default_rng(0).normal(size=(321, 481)), 2)
    labels = enlarge(watershed(relief, segments, compactness=1e-3) - 1, shape, None)
    (folder / "labels").mkdir()
    Image.fromarray(labels.astype(np.uint16)).save(first := folder / "labels/0.png")
    for number in range(1, images):
        first.copy(folder / f"labels/{number}.png")
    entries = {str(number): {"input": f"{number}.jpg"} for number in range(images)}
    (folder / "summary.json").write_text(json.dumps({"holds": "segments", "images": entries}))


def with_pycocotools(folder: Path) -> None:
    """Each image is put in column order once, which is the quickest way to call it."""
    for path in (folder / "labels").iterdir():
        labels = np.asfortranarray(Image.open(path))
        for id_ in range(labels.max() + 1):
            encoded = coco.encode((labels == id_).view(np.uint8))
            coco.area(encoded), coco.toBbox(encoded)


def main() -> None:
    rows = []
    for images, shape, segments in ((1, (321, 481), 12), *CASES):  # the first loads the code
        with tempfile.TemporaryDirectory() as name:
            make_folder(folder := Path(name), images, shape, segments)
            seconds = [timed(with_pycocotools, folder)[1]]
            for out, format, polygons in FORMATS.values():
                seconds.append(timed(export, folder, folder / out, format, polygons=polygons)[1])
        case = f"{images} of {shape[1]}×{shape[0]}, {segments} segments"
        rows.append([case, *(f"{x:.2f} s" for x in seconds)])
    print_table(["Images", "pycocotools", *FORMATS], rows[1:])


if __name__ == "__main__":
    main()
