"""Which sticks, kernel, likelihood and guide are best on BSDS500?"""

from pathlib import Path

from shared import bsds_images, bsds_parser

import dpyseg
from dpyseg.api.study.variants import BUILT_IN, with_settings
from dpyseg.guides import ThesisGuide
from dpyseg.models import DPY

VARIANTS = {name: BUILT_IN[name] for name in ("dpy", "dirichlet", "matern", "poisson", "potts")}
VARIANTS["thesis guide"] = dpyseg.Variant(DPY(), ThesisGuide)
# Observed borders all but settle the partition. Without them the prior has its say.
VARIANTS |= {
    f"{name}, no borders": with_settings(BUILT_IN[name], borders=None)
    for name in ("dpy", "dirichlet", "matern", "contour")
}


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--out", type=Path, help="a folder from which a stopped run resumes")
    options = parser.parse_args()
    images, truths = bsds_images(options), options.bsds500 / "groundTruth" / options.split
    settings = {name: getattr(options, name) for name in ("seeds", "jobs", "out")}
    result = dpyseg.study(
        VARIANTS, images, truths=truths, held_out="colour", progress=True, **settings
    )
    for baseline in ("dpy", "dpy, no borders"):
        print(result.summary(baseline), end="\n\n")


if __name__ == "__main__":
    main()
