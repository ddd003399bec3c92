"""The ELBO at other values of the hyperparameters than the present ones.

With the other factors held, the ELBO pins a hyperparameter where it is. So each trial value has the
guide carried to it (`dpyseg.guides.carrying`).
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from dpyseg.guides import DPYGuide, Guide
from dpyseg.guides.carrying import threshold_gain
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
        moved = [*zip(old.images, new.images, strict=True)] * isinstance(self.guide, DPYGuide)
        if moved:
            new = replace(new, images=[replace(after, sticks=i.sticks) for i, after in moved])
        guide = self.guide.carried(old, new)
        if guide.overrides or old.gradient_sites or any(i.random_terms for i in old.images):
            gain = self._level(new, guide, values) - self._present_level
        else:
            gain = log_priors(new) - log_priors(old)
        for before, after in moved:
            if before.sticks and after.sticks and isinstance(guide, DPYGuide):
                loc, scale = guide.gaussians(before)
                gain += threshold_gain(
                    loc[:, 0], scale[:, 0, 0], before.sticks.prior, after.sticks.prior
                )
        return gain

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
