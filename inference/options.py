"""The choices that a fit can be given."""

import copy
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pyro.infer import ELBO
from pyro.infer.autoguide import AutoGuide
from pyro.optim import ClippedAdam, PyroOptim
from torch import Tensor

from dpyseg.guides.base import BaseGuide
from dpyseg.inference.bounds.closed_form import ClosedFormELBO
from dpyseg.inference.bounds.natural_gradient import NaturalGradient
from dpyseg.inference.run import Callback
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing.checks import check_count, check_positive, check_seed, make_plain

Init = str | np.ndarray | Sequence[np.ndarray] | Mapping[str, Tensor] | None


@dataclass(frozen=True)
class Options:
    """See `dpyseg.fit`."""

    guide: type[BaseGuide] | Program | None = None
    optim: PyroOptim | None = None
    loss: Any = None
    steps: int | None = None
    init: Init = None
    tolerance: float = 1e-3
    callback: Callback | None = None
    seed: int = 0
    #: Whether the caller parts things that share a layer, wherever observed borders lie between.
    shared_layers: bool = False

    def __post_init__(self) -> None:
        make_plain(self)
        check_seed(self.seed)
        if isinstance(self.loss, type):
            raise TypeError(f"pass a loss, such as {self.loss.__name__}(), and not its class")
        check_positive("tolerance", self.tolerance)
        if self.steps is not None:
            check_count("steps", self.steps, 10**9)

    def for_repeat(self) -> Options:
        """A copy to fit with again: no callback, and an optimiser and guide that share no state."""
        guide = self.guide if isinstance(self.guide, BaseGuide) else _copied(self.guide)
        optim, loss = copy.deepcopy((self.optim, self.loss))
        return replace(self, guide=guide, optim=optim, loss=loss, callback=None)

    def optimiser_and_loss(
        self, fast: type[ClosedFormELBO], stock: ELBO, adam: Any, default: PyroOptim | None = None
    ) -> tuple[PyroOptim, Any]:
        """The caller's optimiser and loss, with a suitable partner for whichever is missing.

        `NaturalGradient` goes with the `fast` loss, and any other optimiser with the `stock` one.
        If the caller gave neither, the optimiser is `default`, or Adam with the given settings.
        """
        optim = self.optim or (getattr(self.loss, "optim", None) if self.loss else default)
        loss = self.loss or (fast(optim) if isinstance(optim, NaturalGradient) else stock)
        return optim or ClippedAdam(adam), loss

    def fallback(self, stock: str, reasons: Sequence[str]) -> str:
        """Why a stock ELBO was used. Empty if the fast one applies, or the caller chose a loss."""
        return (
            f"{stock}, which is slower, because {reasons[0]}" if reasons and not self.loss else ""
        )


def _copied(guide: Any) -> Any:
    """Copying one of Pyro's automatic guides takes the model away from both it and the copy."""
    if not isinstance(guide, AutoGuide):
        return copy.deepcopy(guide)
    parts = [part for part in guide.modules() if isinstance(part, AutoGuide)]
    links, copies = [(part._model, part.master) for part in parts], dict[int, Any]()
    duplicate = copy.deepcopy(guide, copies)
    for part, (model, master) in zip(parts, links, strict=True):
        twin = copies[id(part)]
        part._model, part.master = model, master
        twin._model, twin.master = model, master and weakref.ref(copies[id(master())])
    return duplicate
