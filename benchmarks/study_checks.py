"""Does a study find the true variant, invent no difference, and cost little more than its fits?"""

import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from shared import bsds_images, bsds_parser, print_table

import dpyseg
from dpyseg.analysis.paired import LEVEL
from dpyseg.analysis.study_summary import outcome_of
from dpyseg.api.study import tasks
from dpyseg.api.study.variants import BUILT_IN
from dpyseg.models import DPY, DirichletProcess, Independent, Matern
from dpyseg.preprocessing import Data, Graph, Scene

PLAIN: dict[str, Any] = {"detail": None, "borders": None}
SIMULATED = {
    "Pitman-Yor, Matérn": DPY(kernel=Matern(), **PLAIN),
    "Dirichlet, Matérn": DPY(kernel=Matern(), sticks=DirichletProcess(), **PLAIN),
    "Pitman-Yor, graph": DPY(**PLAIN),
    "Pitman-Yor, independent": DPY(kernel=Independent(), **PLAIN),
}
REPEATS = 200
BLANK = Data([Scene(Graph.grid(12, 16), {"colour": torch.full((192, 16), 4)})])


def recovery(images: int) -> Iterator[list[str]]:
    """How the true variant stands against the best, by ELBO and by held-out score."""
    for name, model in SIMULATED.items():
        drawn = [model.simulate(BLANK, seed).data for seed in range(images)]
        result, cells = dpyseg.study(SIMULATED, drawn, seeds=1, held_out="colour", jobs=1), []
        for measure in result.measures:
            own: Any = next(result.ranking(measure).loc[[name]].itertuples())
            behind = f": {own.difference:+.3g} ± {own.error:.2g} against {own.against}"
            beaten = result.ranking(measure, baseline=name).query("p <= @LEVEL and wins < 0.5")
            cells += [outcome_of(own) + behind * (own.against != name), str(len(beaten))]
        yield [name, *cells]


def self_comparisons(photographs: list[Any], truths: Any, out: Any) -> Iterator[list[str]]:
    """With shared seeds a model and its copy would be equal to the last bit, so they get others."""
    settings: dict[str, Any] = {"truths": truths, "held_out": "colour", "jobs": 1}
    fits = dpyseg.study({"dpy": DPY()}, photographs, seeds=10, out=out, **settings).fits
    names, rng = fits["image"].unique(), np.random.default_rng(0)
    for images, seeds in ((len(names), 3), (len(names), 1), (3, 3), (1, 3)):
        found = 0
        for _ in range(REPEATS):
            own = fits[fits["image"].isin(rng.permutation(names)[:images])]
            own = own.assign(seed=rng.permutation(10)[own["seed"]]).query(f"seed < {2 * seeds}")
            copy = pd.Series(np.where(own["seed"] < seeds, "model", "copy"), own.index)
            result = dpyseg.Study(own.assign(variant=copy, seed=own["seed"] % seeds))
            found += bool((result.differences["p"] <= LEVEL).any())
        yield [str(images), str(seeds), f"{found} of {REPEATS}"]


def cost(photographs: list[Any], truths: Any, out: Any) -> list[str]:
    """The fits are timed inside the study, so that both sides see the same machine."""
    spent, solve = 0.0, dpyseg.SegmentationFit.solve

    def timed_solve(*arguments: Any) -> Any:
        nonlocal spent
        started, fit = time.process_time(), solve(*arguments)
        spent += time.process_time() - started
        return fit

    variants = {name: BUILT_IN[name] for name in ("dpy", "dirichlet", "matern", "independent")}
    dpyseg.segment(photographs[0])  # loads the networks and the compiled code
    with (
        patch.object(dpyseg.SegmentationFit, "solve", timed_solve),
        patch.object(tasks, "preprocess", wraps=tasks.preprocess) as preprocess,
    ):
        started = time.process_time()
        result = dpyseg.study(variants, photographs, seeds=3, truths=truths, out=out, jobs=1)
        whole = time.process_time() - started
    counts = len(photographs), len(result.fits), preprocess.call_count
    return [*map(str, counts), f"{spent:.1f}", f"{whole:.1f}", f"{whole / spent:.3f}"]


def main() -> None:
    parser = bsds_parser(__doc__)
    parser.add_argument("check", choices=("recovery", "self", "cost"))
    parser.add_argument("--simulated", type=int, default=30, help="images from each variant")
    parser.add_argument("--out", help="a folder for the fits; an empty one to measure the cost")
    options = parser.parse_args()
    photographs, truths = bsds_images(options), options.bsds500 / "groundTruth" / options.split
    if options.check == "recovery":
        header = ["True variant", "By ELBO", "Rivals beaten", "By held-out score", "Rivals beaten"]
        print_table(header, recovery(options.simulated))
    elif options.check == "self":
        header = ["Images", "Seeds", "Studies that find a difference"]
        print_table(header, self_comparisons(photographs, truths, options.out))
    else:
        header = ["Images", "Fits", "Preprocessed", "Fits (CPU s)", "Study (CPU s)", "Ratio"]
        print_table(header, [cost(photographs, truths, options.out)])


if __name__ == "__main__":
    main()
