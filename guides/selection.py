"""The guide of `ObjectLayer`."""

from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro.distributions import Bernoulli, Dirichlet, constraints
from torch import Tensor

from dpyseg.guides.base import unique_prefix
from dpyseg.models.selection import Clicks


class ObjectGuide:
    """A Bernoulli for each superpixel, and a Dirichlet for the words of each side."""

    def __init__(self) -> None:
        self.prefix = unique_prefix()

    def __call__(self, clicks: Clicks) -> None:
        with pyro.plate("sides", 2, dim=-2):
            for name, counts in clicks.canvas.scene.counts.items():
                flat = torch.ones(2, counts.shape[1])
                pyro.sample(f"{name}_appearance", Dirichlet(self.words(name, flat)[:, None]))
        with pyro.plate("superpixels", clicks.size, dim=-1):
            pyro.sample("inside", Bernoulli(logits=self.log_odds(torch.zeros(clicks.size))))

    def log_odds(self, initial: Tensor | Callable[[], Tensor]) -> Any:
        """(N,): of each superpixel's being inside."""
        return pyro.param(f"{self.prefix}inside.logits", initial)

    def words(self, name: str, initial: Tensor | Callable[[], Tensor]) -> Any:
        """(2, V): the Dirichlet parameters of a histogram, outside and inside."""
        own = f"{self.prefix}{name}_appearance.concentration"
        return pyro.param(own, initial, constraints.positive)
