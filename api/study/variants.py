"""What a study compares: models with their guides, and the built-in ones that have names."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from dpyseg.guides import ThesisGuide
from dpyseg.guides.base import BaseGuide
from dpyseg.inference.options import Options
from dpyseg.models import (
    DPY,
    HPY,
    RLDA,
    ContourKernel,
    DirichletProcess,
    Independent,
    Matern,
    MultiImageDPY,
    Poisson,
    PottsMixture,
    SquaredExponential,
)
from dpyseg.models.tracing.structure import Program


@dataclass(frozen=True)
class Variant:
    """A model, with the way in which a study fits it. The keywords are those of `dpyseg.fit`.

    Examples
    --------
    >>> import dpyseg
    >>> variant = dpyseg.Variant(dpyseg.models.DPY(), dpyseg.guides.ThesisGuide, steps=50)
    """

    model: Program
    guide: type[BaseGuide] | Program | None = None
    _: KW_ONLY
    optim: Any = None
    loss: Any = None
    steps: int | None = None
    init: str | None = None
    tolerance: float = Options.tolerance

    def __post_init__(self) -> None:
        if isinstance(self.model, type):
            raise TypeError(f"pass a model, such as {self.model.__name__}(), and not its class")
        if not callable(self.model) or isinstance(self.model, RLDA):
            kind = type(self.model).__name__
            raise TypeError(
                f"a variant is a model such as DPY(), or a Variant(model, guide), not {kind}"
            )
        if not (self.guide is None or callable(self.guide)):
            raise TypeError(f"a guide is such as ThesisGuide, not {self.guide!r}")
        if not isinstance(self.init, str | None):
            raise TypeError('init must be a name such as "kmeans", since it serves every image')
        self.options(0)  # which checks them

    def options(self, seed: int) -> Options:
        """With an optimiser and a guide that no other fit shares."""
        own = self.guide, self.optim, self.loss, self.steps, self.init, self.tolerance
        return Options(*own, seed=seed).for_repeat()


def checked_variants(given: Any) -> dict[str, Variant]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise TypeError(
            'a study takes variants by name, which is a string, as in {"dpy": DPY(), "hpy": HPY()}'
        )
    if not given or "" in given:
        raise ValueError("a study needs at least one variant, and a name for each")
    return {name: x if isinstance(x, Variant) else Variant(x) for name, x in given.items()}


BUILT_IN = {
    "dpy": Variant(DPY()),
    "hpy": Variant(HPY()),
    "multi-image-dpy": Variant(MultiImageDPY()),
    "distance-dpy": Variant(DPY(kernel=SquaredExponential())),
    "thesis-guide": Variant(DPY(kernel=SquaredExponential()), ThesisGuide),
    "dirichlet": Variant(DPY(sticks=DirichletProcess())),
    "matern": Variant(DPY(kernel=Matern())),
    "contour": Variant(DPY(kernel=ContourKernel())),
    "independent": Variant(DPY(kernel=Independent())),
    "poisson": Variant(DPY(likelihoods={"colour": Poisson(), "texture": Poisson()})),
    "potts": Variant(PottsMixture()),
}


def with_settings(variant: Variant, **settings: Any) -> Variant:
    """Of a declaration, with some of its fields replaced."""
    model: Any = variant.model
    return replace(variant, model=replace(model, **settings))
