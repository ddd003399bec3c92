"""Whether a difference between two variants is more than noise."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtri, stdtr, stdtrit

LEVEL = 0.05  # the chance that a comparison calls any difference real, if none is
SEED_LEVEL = 0.01  # the chance of allowing for an effect of the seeds that is not there
#: The verdicts on a difference that is not called real.
NOISE, BIAS, UNTESTED = "within the noise", "within the bias", "too few fits to tell"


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
        parts = [(by_image.var(ddof=1) / images, images - 1)] if images > 1 else []
        parts += _seed_effect(table - by_image[:, None]) if seeds > 1 else []
        variance, units = sum(part for part, _ in parts), images if images > 1 else seeds
        error = max(math.sqrt(variance), least_error)
        if not error and units < 3 and by_image.any():  # two results are often alike by chance
            error = math.nan
        return cls(float(by_image.mean()), error, float(np.clip(_freedom(parts), 1, units - 1)))

    @classmethod
    def between(
        cls, first: Sequence[float], second: Sequence[float], least_error: float = 0.0
    ) -> Estimate:
        """From two sets of fits to the same data whose seeds need not match, as Welch did."""
        mean, sets = float(np.mean(first) - np.mean(second)), (first, second)
        if min(map(len, sets)) < 2:
            return cls(mean, math.nan, math.nan)
        parts = [(float(np.var(own, ddof=1)) / len(own), len(own) - 1) for own in sets]
        error = max(math.sqrt(sum(part for part, _ in parts)), least_error)
        return cls(mean, error, _freedom(parts))

    def p(self, slack: float = 0.0) -> float:
        """The two-sided p-value of Student's t, if a bias may account for as much as `slack`."""
        excess = max(abs(self.mean) - slack, 0)
        if self.error == 0:
            return float(excess == 0)
        return float(2 * stdtr(self.freedom, -excess / self.error))

    @property
    def margin(self) -> float:
        """Half the width of its own 95% confidence interval."""
        return float(stdtrit(self.freedom, 1 - LEVEL / 2) * self.error)


def _seed_effect(centred: np.ndarray) -> list[tuple[float, int]]:
    """What seeds add to the variance of a mean, beyond what the images' spread already shows.

    A few seeds give it few degrees of freedom, which would hide even a wide lead on many images.
    So it counts only if an F test finds it.
    """
    (images, seeds), cells = centred.shape, int(np.isfinite(centred).sum())
    by_seed = np.nanmean(centred, 0)
    between, left = by_seed.var(ddof=1) / seeds, cells - images - seeds + 1
    if left <= 0:
        return [(between, seeds - 1)]
    within = np.nansum((centred - by_seed) ** 2) / left / cells
    found = between > within * fdtri(seeds - 1, left, 1 - SEED_LEVEL)
    return [(between, seeds - 1), (-within, left)] if found else []


def _freedom(parts: Sequence[tuple[float, int]]) -> float:
    """Satterthwaite's, of a sum of variances that each have their own degrees of freedom."""
    doubt = sum(part**2 / count for part, count in parts)
    return sum(part for part, _ in parts) ** 2 / doubt if doubt else min(n for _, n in parts)


def verdicts(
    estimates: Sequence[Estimate], slacks: Sequence[float]
) -> tuple[np.ndarray, list[str]]:
    """For differences that are judged together: adjusted p-values, and why each is not real.

    The reason is empty for one that is.
    """
    adjusted = holm([each.p(slack) for each, slack in zip(estimates, slacks, strict=True)])
    unbiased = holm([each.p() for each in estimates])
    cases = [np.isnan(adjusted), adjusted <= LEVEL, unbiased <= LEVEL]
    return adjusted, np.select(cases, [UNTESTED, "", BIAS], NOISE).tolist()


def holm(p_values: Sequence[float]) -> np.ndarray:
    """P-values adjusted for their number, by Holm's method. A NaN is no test, and stays."""
    given = np.array(p_values, float)
    order = np.argsort(given)[: np.isfinite(given).sum()]
    scaled = given[order] * np.arange(len(order), 0, -1)
    given[order] = np.maximum.accumulate(scaled).clip(max=1)
    return given
