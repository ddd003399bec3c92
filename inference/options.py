"""The choices that a fit can be given."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from dpyseg.guides.family import Family
from dpyseg.inference.run import Callback
from dpyseg.models.settings import check_count, check_positive
from dpyseg.models.structure import Program

Init = str | np.ndarray | Sequence[np.ndarray] | Mapping[str, Tensor] | None


def check_seed(seed: object) -> None:
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**63):
        raise ValueError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, NotImplementedError, ImportError) as error:
        raise ValueError(
            f"cannot use the device {str(device)!r}: {str(error).splitlines()[0]}"
        ) from error


@dataclass(frozen=True, kw_only=True)
class Options:
    """See `dpyseg.fit`."""

    guide: type[Family] | Program | None = None
    optim: PyroOptim | None = None
    loss: Any = None
    steps: int | None = None
    init: Init = None
    tolerance: float = 1e-3
    callback: Callback | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_seed(self.seed)
        if isinstance(self.loss, type):
            raise TypeError(f"pass a loss, such as {self.loss.__name__}(), and not its class")
        check_positive("tolerance", self.tolerance)
        if self.steps is not None:
            check_count("steps", self.steps, 10**9)

    def for_repeat(self) -> "Options":
        """A copy to fit with again: no callback, and an optimiser and guide that share no state."""
        guide = self.guide if isinstance(self.guide, Family) else copy.deepcopy(self.guide)
        optim, loss = copy.deepcopy((self.optim, self.loss))
        return replace(self, guide=guide, optim=optim, loss=loss, callback=None)
