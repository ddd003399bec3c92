"""The ELBO at other values of the hyperparameters than the present ones.

With the other factors held, the ELBO pins a hyperparameter where it is. So each trial value has the
guide carried to it (`dpyseg.guides.carrying`).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide
from dpyseg.guides.carrying import threshold_gains
from dpyseg.inference.bounds.evaluation import Evaluation
from dpyseg.inference.bounds.terms import total
from dpyseg.models.isolation import seeded
from dpyseg.models.tracing.dependencies import log_density
from dpyseg.models.tracing.structure import Program, Site, Structure, reread, retrace
from dpyseg.preprocessing.data import Data
from dpyseg.preprocessing.exclusion import lazy_property

Values = Mapping[str, Tensor]


@dataclass(eq=False)
class Trials:
    """A model and its guide, with the `structure` that they have now."""

    model: Program
    guide: Guide
    data: Data
    structure: Structure
    local: bool
    stepping: bool
    estimated: bool = False  #: whether any `gain` has had to be estimated from draws

    def evaluate(self, values: Values) -> tuple[Evaluation, Guide]:
        """The ELBO given these hyperparameters, and the guide as it is carried to them."""
        if not values:
            return self._evaluation(self.structure, self.guide, values), self.guide
        structure = reread(self.model, self.data, self.structure, values)
        guide = self.guide.carried(self.structure, structure)
        return self._evaluation(structure, guide, values), guide

    def gain(self, values: Values) -> float:
        """How far the ELBO would rise, with less noise than two estimates of it have.

        The estimates share their random numbers. What `DPYGuide`'s thresholds gain has a closed
        form, so trying settings of the sticks takes no estimate at all.
        """
        old, new = self.structure, reread(self.model, self.data, self.structure, values)
        gain, images = 0.0, list(new.images)
        for number, gain_under in self._threshold_gains.items():
            sticks = images[number].sticks
            assert sticks
            gain += gain_under(sticks.prior)
            images[number] = replace(images[number], sticks=old.images[number].sticks)
        new = replace(new, images=images)
        guide = self.guide.carried(old, new)
        if guide.overrides or old.gradient_sites or any(i.random_terms for i in old.images):
            self.estimated = True
            return gain + self._level(new, guide, values) - self._present_level
        return gain + log_priors(new) - log_priors(old)

    @lazy_property
    def _threshold_gains(self) -> dict[int, Callable[[Any], float]]:
        """By the number of each image whose thresholds have that closed form."""
        gains = {}
        for number, image in enumerate(self.structure.images):
            if image.sticks and isinstance(self.guide, DPYGuide):
                loc, scale = self.guide.gaussians(image)
                gains[number] = threshold_gains(loc[:, 0], scale[:, 0, 0], image.sticks.prior)
        return gains

    @lazy_property
    def _seed(self) -> int:
        return int(torch.randint(2**31, ()))

    @lazy_property
    def _present_level(self) -> float:
        with torch.no_grad():
            return self._level(self.structure, self.guide, {})

    def _level(self, structure: Structure, guide: Guide, values: Values) -> float:
        with seeded(self._seed):
            return self._evaluation(structure, guide, values).elbo.item()

    def _evaluation(self, structure: Structure, guide: Guide, values: Values) -> Evaluation:
        rerun = partial(self._rerun, structure, values)
        return Evaluation(structure, guide, rerun, local=self.local, stepping=self.stepping)

    def _rerun(self, structure: Structure, values: Values, draws: Values) -> dict[str, Site]:
        return retrace(self.model, self.data, structure, {**values, **draws})


def log_priors(structure: Structure) -> float:
    """Of the added sites, and of any appearance that is given."""
    given = [site for site in structure.appearances if site.observed]
    sites = [*(structure.sites[name] for name in structure.global_terms), *given]
    return sum(total(log_density(site)).item() for site in sites)
