"""The ELBO of `HPYGuide`'s regions and its closed-form update (thesis 5.3.3 and 5.3.4)."""

from pyro.distributions import constraints
from torch import Tensor

from dpyseg.guides import HPYGuide
from dpyseg.guides.base import prior_concentration
from dpyseg.guides.segmentation import expected_log_weights
from dpyseg.inference.bounds.terms import (
    Assignment,
    RegionBound,
    RegionStep,
    dirichlet_kl,
    exp,
    stick_counts,
    total,
)
from dpyseg.models.tracing.structure import ImageStructure


def hpy_bound(guide: HPYGuide, image: ImageStructure, log_likelihood: Tensor) -> RegionBound:
    assert image.sticks
    sticks, prior = guide.concentration(image.sticks), prior_concentration(image.sticks)
    log_weights = expected_log_weights(sticks)
    # The responsibilities are at their optimum, so no gradient needs to flow through them.
    log_responsibilities = (log_weights + log_likelihood).detach().log_softmax(-1)
    responsibilities = exp(log_responsibilities)
    terms = {
        "labels": total(responsibilities * (log_weights - log_responsibilities)),
        "sticks": -dirichlet_kl(sticks, prior),
    }

    def step(size: float) -> RegionStep:  # the update is exact, and needs no size
        optimum = prior + stick_counts(responsibilities.sum(0))
        return RegionStep([Assignment(sticks, optimum, constraints.positive)], responsibilities)

    def conditionals() -> Tensor:
        return (log_weights + log_likelihood).softmax(-1)[None]

    return RegionBound(terms, responsibilities, step, conditionals)
