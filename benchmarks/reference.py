"""What the default `dpyseg.reference` costs on photographs, how it mixes, and what it finds."""

import time
import warnings
from typing import Any

import numpy as np
from shared import bsds_images, bsds_parser, print_table

import dpyseg
from dpyseg.models import DPY, HPY, Matern, MultiImageDPY, PottsMixture, ThesisDPY
from dpyseg.preprocessing import Data, Watershed

MODELS = {
    "default": DPY(),
    "no-borders": DPY(borders=None, kernel=Matern()),
    "thesis": ThesisDPY(),
    "potts": PottsMixture(),
    "hpy": HPY(),
    "multi-image": MultiImageDPY(),
}
HEADER = ["Model", "Image", "Fit (s)", "Ratio", "R-hat", "ESS", "Unsettled pairs", "Gap (nats)"]
HEADER += ["Regions", "Guide's regions", "Guide distance", "Chain distance"]


def measured(model: dpyseg.models.Model, data: Data, **settings: Any) -> list[str]:
    """Both times are CPU times. That of the reference includes its whole report."""
    times = [time.process_time()]
    fit = dpyseg.fit(model, data)
    times.append(time.process_time())
    posterior = dpyseg.reference(fit, **settings)
    repr(posterior)
    fitting, sampling = np.diff([*times, time.process_time()])
    regions = posterior.quantities["region_count"]
    return [
        f"{fitting:.2f}",
        f"{sampling / fitting:.0f}",
        f"{posterior.r_hat:.2f}",
        f"{posterior.ess:.0f}",
        f"{posterior.unsettled_pairs:.1%}",
        f"{posterior.gap:.1f} ± {posterior.evidence_error:.1f}",
        *(f"{np.mean(x):.1f}" for x in (regions.draws, regions.guide) if x is not None),
        f"{posterior.guide_distance:.3f}",
        f"{posterior.chain_distance:.3f}",
    ]


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["default"])
    parser.add_argument("--only", nargs="+", help="the names of some images, such as 236037")
    parser.add_argument("--draws", type=int, help="in place of the default")
    options = parser.parse_args()
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    paths = [path for path in bsds_images(options) if path.stem in (options.only or [path.stem])]
    images = {path.stem: dpyseg.preprocess(path, superpixels=Watershed(200)) for path in paths}
    settings = {"draws": options.draws} if options.draws else {}
    for name in options.models:
        # This imports and compiles. Its data is its own, so that no timed fit finds a cache warm.
        other = dpyseg.preprocess(paths[0], superpixels=Watershed(100))
        measured(MODELS[name], other, draws=4)
        rows = ([name, k, *measured(MODELS[name], x, **settings)] for k, x in images.items())
        print_table(HEADER, rows)


if __name__ == "__main__":
    main()
