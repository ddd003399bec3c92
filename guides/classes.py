"""The guide of `TaughtClasses`."""

from typing import Any

import pyro
import torch
from pyro.distributions import Delta, Dirichlet, constraints
from torch.nn import functional as F

from dpyseg.guides.base import unique_prefix
from dpyseg.models.classes import RegionLooks


class ClassGuide:
    """A Dirichlet for the frequencies, and a point for each class's mean.

    A Gaussian for a mean would charge a class with n marks D / 2n nats on every region. Looks vary
    in far fewer than their D directions, so that would rule out any class with few marks.
    """

    def __init__(self) -> None:
        self.prefix = unique_prefix()

    def __call__(self, regions: RegionLooks) -> None:
        concentration, means = self.params(regions)
        pyro.sample("frequencies", Dirichlet(concentration))
        pyro.sample("means", Delta(means, event_dim=2))

    def params(self, regions: RegionLooks) -> tuple[Any, Any]:
        """(C,) and (C, D). They begin at what the marked regions alone would say."""
        members = F.one_hot(regions.classes, regions.count).float()
        counts = members.sum(0)
        name = f"{self.prefix}frequencies.concentration"
        means = members.T @ regions.marked / torch.clamp(counts[:, None], min=1)
        concentration = pyro.param(name, counts + 0.5, constraints.positive)
        return concentration, pyro.param(f"{self.prefix}means.loc", means)
