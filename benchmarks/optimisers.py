"""How much sooner the default optimiser reaches the ELBO of 500 stock Adam steps.

Both run from the same parameters. Adam gets the best of several learning rates, each decaying
to a tenth and ten times lower for Cholesky factors. Its time is that of the one run.
Both are judged by the same low-noise estimate.
"""

import itertools
import warnings
from statistics import fmean
from typing import Any

import numpy as np
import pyro
from pyro.infer import SVI, TraceEnum_ELBO
from pyro.optim import ClippedAdam
from shared import bsds_images, bsds_parser, print_table, timed

import dpyseg
from dpyseg.guides import DPYGuide, Guide, HPYGuide, ThesisGuide
from dpyseg.inference import FastELBO, NaturalGradient
from dpyseg.inference.run import Run
from dpyseg.inference.search.initial_params import initial_params
from dpyseg.inference.search.starts import find_starts
from dpyseg.models import DPY, HPY, Model, MultiImageDPY, ThesisDPY
from dpyseg.models.kernels.contours import ContourKernel
from dpyseg.models.tracing.reading import structure_of
from dpyseg.preprocessing import Data, Watershed

STEPS = 500
RATES = (0.03, 0.1, 0.3)
# Borders hold the labels still, which would leave either optimiser little to do.
PLAIN: dict[str, Any] = {"borders": None, "feature_weights": ()}
SHARED: dict[str, Any] = {"truncation": 8, "category_truncation": 8, **PLAIN}
#: A model, its guide, the number of images and of superpixels in each, and the start.
CASES: dict[str, tuple[Model, type[Guide], int, int, str]] = {
    "`DPY`": (DPY(truncation=12, kernel=ContourKernel(), **PLAIN), DPYGuide, 1, 1000, "contours"),
    "`ThesisDPY`": (ThesisDPY(), ThesisGuide, 1, 1000, "kmeans"),
    "`HPY`": (HPY(detail=5.0, **SHARED), HPYGuide, 2, 300, "appearance"),
    "`MultiImageDPY`": (
        MultiImageDPY(kernel=ContourKernel(), **SHARED),
        DPYGuide,
        2,
        300,
        "contours",
    ),
}


def measure(guide: Guide, data: Data) -> float:
    return -fmean(FastELBO().loss(guide.model, guide, data) for _ in range(8))


def adam(start: Guide, data: Data, rate: float) -> tuple[float, float]:
    """The ELBO and the time after `STEPS` steps."""
    guide = start.starting_at(start.initial)

    def settings(name: str) -> dict[str, float]:
        own = rate / 10 if name.endswith("scale_tril") else rate
        return {"lr": own, "lrd": 0.1 ** (1 / STEPS), "clip_norm": 1e9}

    optim = ClippedAdam(settings)  # type: ignore[arg-type]
    svi = SVI(guide.model, guide, optim, TraceEnum_ELBO(max_plate_nesting=2))
    with pyro.get_param_store().scope():
        try:
            seconds = timed(lambda: [svi.step(data) for _ in range(STEPS)])[1]
        except ValueError:  # it diverged
            return -np.inf, np.inf
        return measure(guide, data), seconds


def natural(start: Guide, data: Data, target: float) -> tuple[int, float] | None:
    """The steps and the time that it takes to reach `target`, if it does."""
    optim = NaturalGradient()
    run, seconds = Run(start.model, start, data, optim, FastELBO(optim), tolerance=-np.inf), 0.0
    for step in range(1, STEPS + 1):
        seconds += timed(run.advance, step)[1]
        with run.scope():
            if measure(start, data) >= target:
                return step, seconds
    return None


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("--trials", type=int, default=1)
    options = parser.parse_args()
    paths, rows = bsds_images(options), []
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    for (name, (model, family, images, count, init)), trial in itertools.product(
        CASES.items(), range(options.trials)
    ):
        pyro.set_rng_seed(trial)
        data = dpyseg.preprocess(
            paths[trial * images : (trial + 1) * images], superpixels=Watershed(count)
        )
        structure = structure_of(model, data)
        labels = find_starts(structure, data, init, np.random.default_rng(0))[0]
        start = family(model).starting_at(initial_params(structure, labels))
        (target, slow), rate = max((adam(start, data, rate), rate) for rate in RATES)
        reached = natural(start, data, target)
        fast = (
            ["never", "", ""]
            if reached is None
            else [str(reached[0]), f"{reached[1]:.2f}", f"{slow / reached[1]:.0f}×"]
        )
        rows.append([name, f"{images} × {count}", f"{rate}", f"{target:.0f}", f"{slow:.1f}", *fast])
    print_table(
        [
            "Model",
            "Superpixels",
            "Adam's rate",
            "Its ELBO",
            "Its seconds",
            "Default's steps",
            "Seconds",
            "Sooner",
        ],
        rows,
    )


if __name__ == "__main__":
    main()
