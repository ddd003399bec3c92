"""Whether a difference between two variants is more than noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtr, stdtrit

LEVEL = 0.05  # the chance that a comparison calls any difference real, if none is


class Estimate(NamedTuple):
    """A mean difference."""

    mean: float
    error: float  #: its standard error; NaN if nothing was repeated
    freedom: float  #: the degrees of freedom of that error

    @classmethod
    def of(cls, differences: np.ndarray, least_error: float = 0.0) -> Estimate:
        """From (images, seeds) paired differences, with NaN for those that are missing.

        The image is the unit, so further seeds do not count as further images. All images share
        their seeds, and whatever a seed adds to all of them does not average out over images. So
        this is the error of a mean with two crossed random effects, with Satterthwaite's degrees
        of freedom. With one image only the seeds are left, and the result is about that image.
        """
        known = np.isfinite(differences)
        table = np.where(known, differences, np.nan)[known.any(1)][:, known.any(0)]
        images, seeds = table.shape
        if table.size < 2:
            return cls(table.item() if table.size else math.nan, math.nan, math.nan)
        by_image = np.nanmean(table, 1)
        centred = table - by_image[:, None]
        by_seed = np.nanmean(centred, 0)
        parts = []  # of the variance, each with its degrees of freedom
        if images > 1:
            parts.append((by_image.var(ddof=1) / images, images - 1))
        if seeds > 1:
            shared = [(by_seed.var(ddof=1) / seeds, seeds - 1)]
            if (left := known.sum() - images - seeds + 1) > 0:
                shared.append((-np.nansum((centred - by_seed) ** 2) / left / known.sum(), left))
            parts += shared if sum(part for part, _ in shared) > 0 else []
        variance, units = sum(part for part, _ in parts), images if images > 1 else seeds
        freedom = variance**2 / sum(x**2 / count for x, count in parts) if variance else units - 1
        error = max(math.sqrt(variance), least_error)
        if not error and units < 3 and by_image.any():  # two results are often alike by chance
            error = math.nan
        return cls(float(by_image.mean()), error, float(np.clip(freedom, 1, units - 1)))

    @property
    def p(self) -> float:
        """The two-sided p-value of Student's t."""
        if self.error == 0:
            return float(self.mean == 0)
        return float(2 * stdtr(self.freedom, -abs(self.mean) / self.error))

    @property
    def margin(self) -> float:
        """Half the width of its own 95% confidence interval."""
        return float(stdtrit(self.freedom, 1 - LEVEL / 2) * self.error)


def holm(p_values: Sequence[float]) -> np.ndarray:
    """P-values adjusted for their number, by Holm's method. A NaN is no test, and stays."""
    given = np.array(p_values, float)
    order = np.argsort(given)[: np.isfinite(given).sum()]
    scaled = given[order] * np.arange(len(order), 0, -1)
    given[order] = np.maximum.accumulate(scaled).clip(max=1)
    return given
