"""The CPU time of `to_arviz(20)` and `diagnose()` together, over that of the fit."""

import time
import warnings

import numpy as np
from shared import bsds_images, bsds_parser, print_table

import dpyseg
from dpyseg.models import DPY, HPY, Matern, MultiImageDPY, PottsMixture, ThesisDPY

MODELS = {
    "DPY()": DPY(),
    "DPY(borders=None, kernel=Matern())": DPY(borders=None, kernel=Matern()),
    "HPY()": HPY(),
    "MultiImageDPY()": MultiImageDPY(),
    "PottsMixture()": PottsMixture(),
    "ThesisDPY()": ThesisDPY(),
}


def cpu_seconds(model: dpyseg.models.Model, data: dpyseg.preprocessing.Data) -> np.ndarray:
    """Of the fit, the export and the diagnosis. Any restarts count towards the export."""
    times = [time.process_time()]
    fit = dpyseg.fit(model, data)
    times.append(time.process_time())
    fit.to_arviz(20)
    times.append(time.process_time())
    fit.diagnose()
    return np.diff([*times, time.process_time()])


def main() -> None:
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    images = [*map(dpyseg.preprocess, bsds_images(bsds_parser(__doc__).parse_args()))]
    rows = []
    for name, model in MODELS.items():
        cpu_seconds(model, images[-1])  # imports and compiles
        seconds = np.array([cpu_seconds(model, data) for data in images])
        ratios = seconds[:, 1:].sum(1) / seconds[:, 0]
        means = seconds.mean(0)
        overall = means[1:].sum() / means[0]
        rows.append([f"`{name}`", *(f"{x:.2f}" for x in (*means, overall, ratios.max()))])
    print_table(["Model", "Fit", "`to_arviz(20)`", "`diagnose()`", "Ratio", "Worst ratio"], rows)


if __name__ == "__main__":
    main()
