"""The ELBO of `ThesisGuide`'s regions (thesis 6.3.4), and a natural-gradient step on it.

The labels' marginals are closed-form, and the thresholds take a quadrature. Only terms on pairs of
labels need draws.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from pyro.distributions import constraints
from torch import Tensor

from dpyseg.guides import ThesisGuide
from dpyseg.guides.thesis import logits_given, marginal_margins
from dpyseg.guides.thresholds import threshold_term
from dpyseg.inference.bounds.terms import (
    Assignment,
    RegionBound,
    RegionStep,
    exp,
    layer_precisions,
    margin_slopes,
    total,
)
from dpyseg.models.distributions import log_stick_weights
from dpyseg.models.probit import log_probit
from dpyseg.models.tracing.structure import ImageStructure

HALVINGS = 10
THRESHOLD_PAIRS = 3  # of draws, where terms need several superpixels at once
CLEARANCE = 3.0  # standard deviations by which a carried superpixel clears its thresholds


class Gaussians(NamedTuple):
    threshold_loc: Tensor  #: v, (T-1,)
    threshold_scale: Tensor  #: sqrt(delta)
    loc: Tensor  #: mu, (T-1, N)
    scale: Tensor  #: sqrt(lambda)


class _State(NamedTuple):
    bound: Tensor
    q: Gaussians
    probs: Tensor


def thesis_bound(guide: ThesisGuide, image: ImageStructure, log_likelihood: Tensor) -> RegionBound:
    current = Gaussians(*guide.gaussians(image))
    terms, responsibilities = _evaluate(current, image)

    def step(size: float) -> RegionStep:
        # Centring keeps sums of thousands of nats accurate in float32.
        advantage = log_likelihood - (responsibilities * log_likelihood).sum(-1, keepdim=True)

        def state(q: Gaussians, terms: dict[str, Tensor], probs: Tensor) -> _State:
            return _State(terms["layers"] + terms["sticks"] + total(probs * advantage), q, probs)

        def first_better(best: _State, candidates: Iterable[Gaussians]) -> _State:
            states = (state(q, *_evaluate(q, image)) for q in candidates)
            return next((new for new in states if new.bound > best.bound), best)

        best = first_better(
            state(current, terms, responsibilities), _threshold_crossings(current, image, advantage)
        )
        # With raw counts one misplaced superpixel costs hundreds of nats, and the curvature gives
        # no warning of it. So the step is halved until the bound does rise.
        gains = best.probs * (advantage - (best.probs * advantage).sum(-1, keepdim=True))
        start, target = best.q, _newton_target(best.q, image, gains)
        best = first_better(best, (_between(start, target, size / 2**n) for n in range(HALVINGS)))
        kinds = (constraints.real, constraints.positive) * 2
        return RegionStep(
            [Assignment(*p) for p in zip(current, best.q, kinds, strict=True)], best.probs
        )

    def conditionals() -> Tensor:
        noise = torch.randn_like(current.threshold_loc.expand(THRESHOLD_PAIRS, 1, -1))
        thresholds = current.threshold_loc + current.threshold_scale * torch.cat([noise, -noise])
        return exp(logits_given(thresholds, current.loc, current.scale))

    return RegionBound(terms, responsibilities, step, conditionals)


def _threshold_crossings(
    q: Gaussians, image: ImageStructure, advantage: Tensor
) -> Iterator[Gaussians]:
    """Carry superpixels across thresholds, wherever that would pay for one of them alone.

    A superpixel that lies well on one side feels no gradient from the other, however much
    better it would fit there.
    """
    assert image.basis
    basis = image.basis
    gaps = q.threshold_loc - q.loc.T
    clearance = CLEARANCE * (q.threshold_scale.square() + q.scale.T.square()).sqrt()
    down, up = (gaps - clearance).clamp(max=0), (gaps + clearance).clamp(min=0)
    pull = (_whitened(q.loc, image)[1] * basis.noise.rsqrt()).T  # K^-1 mu
    stop, go = (
        -shift * (pull + shift * basis.precision_diagonal[:, None] / 2) for shift in (down, up)
    )
    gain, label = (advantage + log_stick_weights(stop, go)).max(-1, keepdim=True)
    layer = torch.arange(len(q.loc), device=label.device)
    shifts = (down * (layer == label) + up * (layer < label)) * (gain > 1)
    if shifts.any():
        yield q._replace(loc=q.loc + shifts.T)


def _evaluate(q: Gaussians, image: ImageStructure) -> tuple[dict[str, Tensor], Tensor]:
    assert image.sticks and image.basis
    weights, residuals = _whitened(q.loc, image)
    trace = total(q.scale.square() * image.basis.precision_diagonal)
    squares = total(weights.square()) + total(residuals.square())
    log_determinants = len(q.loc) * image.basis.log_determinant - 2 * total(q.scale.log())
    terms = {
        "layers": -(trace + squares - q.loc.numel() + log_determinants) / 2,
        "sticks": threshold_term(image.sticks.prior, q.threshold_loc, q.threshold_scale).value,
    }
    return terms, exp(log_stick_weights(*log_probit(marginal_margins(*q))))


def _whitened(layers: Tensor, image: ImageStructure) -> tuple[Tensor, Tensor]:
    """The shortest w and e with u = A w + sqrt(psi) e. Their squares sum to u' K^-1 u."""
    assert image.basis
    weights = layers @ image.basis.projection.T
    return weights, (layers - weights @ image.basis.loadings.T) * image.basis.noise.rsqrt()


def _newton_target(q: Gaussians, image: ImageStructure, gains: Tensor) -> Gaussians:
    """Where a full step would end, given (N, T) responsibilities times centred log likelihoods."""
    assert image.sticks and image.basis
    basis = image.basis
    margins = marginal_margins(*q)
    variance = q.threshold_scale.square() + q.scale.T.square()
    # The slope and curvature of the expected log likelihood by the gap v - mu, as (N, T-1).
    slope = margin_slopes(gains, margins, *log_probit(margins)) * variance.rsqrt()
    curvature = slope * margins * variance.rsqrt()
    thresholds = threshold_term(image.sticks.prior, q.threshold_loc, q.threshold_scale)
    threshold_precision = (thresholds.curvature + curvature.sum(0)).clamp(
        min=q.threshold_scale**-2 / 4
    )
    precision = (basis.precision_diagonal + curvature.T).clamp(min=q.scale**-2 / 4)

    # A Newton step on the means, with a positive stand-in for the curvature. In terms of
    # (threshold, w, e) the block of e is diagonal; eliminating it leaves 1 + R unknowns a layer.
    root = basis.noise.sqrt()[:, None]
    stiffness = slope.abs() * margins.abs().clamp(min=1) * variance.rsqrt() * root.square()
    weights, residuals = _whitened(q.loc, image)
    residual_slope = -root * slope - residuals.T
    share = stiffness / (1 + stiffness)
    gradient = (root * slope + share * residual_slope).T @ basis.design
    gradient += torch.cat([thresholds.slope[:, None], -weights], 1)
    step = torch.linalg.solve(layer_precisions(basis.design, share, thresholds.curvature), gradient)
    residual_step = residual_slope / (1 + stiffness) + share * (basis.design @ step.T)
    loc = q.loc + step[:, 1:] @ basis.loadings.T + (root * residual_step).T
    return Gaussians(
        q.threshold_loc + step[:, 0], threshold_precision.rsqrt(), loc, precision.rsqrt()
    )


def _between(start: Gaussians, end: Gaussians, share: float) -> Gaussians:
    return Gaussians(
        torch.lerp(start.threshold_loc, end.threshold_loc, share),
        torch.lerp(start.threshold_scale**-2, end.threshold_scale**-2, share).rsqrt(),
        torch.lerp(start.loc, end.loc, share),
        torch.lerp(start.scale**-2, end.scale**-2, share).rsqrt(),
    )
