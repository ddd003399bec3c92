"""The time and memory of `dpyseg discover` on folders of growing size."""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from PIL import Image
from shared import print_table, run_command, skimage_normalized_cuts, timed

from dpyseg.api.files.finding import find_images
from dpyseg.api.files.sources import located
from dpyseg.preprocessing import read_image


def pixels_of(path: Path) -> int:
    with Image.open(path) as image:
        return image.width * image.height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument(
        "--every", type=int, default=12, help="time scikit-image on every n-th image"
    )
    options = parser.parse_args()
    first = list(find_images(options.folders[:1]))
    each = fmean(
        timed(skimage_normalized_cuts, read_image(path))[1] for path in first[:: options.every]
    )
    print(f"scikit-image: {each:.2f} s an image, so {each * len(first):.0f} s for the first folder")
    rows = []
    for folder in options.folders:
        paths = [*map(located, find_images([folder]))]
        with tempfile.TemporaryDirectory() as out:
            seconds, megabytes = run_command("discover", folder, "--out", out)
            disk = sum(path.stat().st_size for path in Path(out, "cache").rglob("*.npz"))
        megapixels = sum(map(pixels_of, paths)) / 1e6
        figures = (
            f"{seconds:.0f}",
            f"{seconds / megapixels:.1f}",
            f"{megabytes:.0f}",
            f"{disk / len(paths) / 1e3:.0f}",
        )
        rows.append([f"{len(paths):,}", *figures])
    print_table(["Images", "Seconds", "Per megapixel", "Peak MB", "Cache, kB an image"], rows)


if __name__ == "__main__":
    main()
