"""The fast ELBO of `DPYGuide`'s regions, and the natural gradient of its Gaussians.

Under the guide, superpixel i sees layer k only through the Gaussian margin
s_ik = (threshold_k - a_i w_k) / sqrt(psi_i). With the optimal conditional on its label, it adds

    E ln sum_k p(label = k | s_i) exp(l_ik)

to the bound, where l is the expected log likelihood. That expectation is the only part that is
estimated, from antithetic pairs of draws of each margin.
"""

import torch
from pyro.distributions import constraints
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides import DPYGuide
from dpyseg.guides.thresholds import ThresholdTerm, threshold_term
from dpyseg.inference.bounds.terms import (
    Assignment,
    RegionBound,
    RegionStep,
    exp,
    layer_precisions,
    margin_slopes,
    tail_sums,
    total,
    with_gradient,
)
from dpyseg.models.distributions import log_stick_weights
from dpyseg.models.probit import log_probit
from dpyseg.models.tracing.structure import ImageStructure

OPENING_SHARE = 0.004  # the share of superpixels that opens a layer by falling through all in use
CLOSING_COUNT = 0.05  # the expected number of superpixels below which the last layers are closed
LEAST_PAIRS = 900  # of draws per layer: a small image needs several for each superpixel
JOINT_PAIRS = 3  # the most of draws of whole layers, where terms need several superpixels at once
NEGLIGIBLE = 1e-5  # a probability whose square, times all the costs of cuts, does not count
LONGEST_STEP = 2.5  # of a layer's mean, in its own standard deviations


def dpy_bound(guide: DPYGuide, image: ImageStructure, log_likelihood: Tensor) -> RegionBound:
    assert image.sticks and image.basis
    loc, scale = guide.gaussians(image)
    used = image.size - 1
    if not (torch.is_grad_enabled() or _last_region_has_a_category(guide, image)):
        used = layers_in_use(log_likelihood)
    design = image.basis.design
    mean = design @ loc[:used].T
    images = design @ scale[:used].transpose(0, 1).flatten(1)  # one product for all layers
    spread = torch.linalg.vector_norm(images.view(len(design), used, -1), dim=-1)
    labels, responsibilities, slope, spread_slope = _expectations(
        mean, spread, log_likelihood[:, : used + 1]
    )

    thresholds = threshold_term(image.sticks.prior, loc[:, 0], scale[:, 0, 0])
    log_scales = scale.diagonal(dim1=1, dim2=2)[:, 1:].log()
    squares = total(loc[:, 1:].square()) + total(scale[:, 1:].square().sum(-1))
    terms = {
        "labels": with_gradient(labels, (mean, slope), (spread, spread_slope)),
        "layers": total(log_scales) + (log_scales.numel() - squares) / 2,
        "sticks": thresholds.value,
    }

    spare = image.size - 1 - used

    def step(size: float) -> RegionStep:
        new_loc, new_scale = _unused_layers(loc, scale, thresholds, size)
        precision = layer_precisions(design, -spread_slope / spread, thresholds.curvature[:used])
        new_scale[:used] = root = _move_precision(scale[:used], precision, size)
        gradient = slope.T @ design + torch.cat([thresholds.slope[:used, None], -loc[:used, 1:]], 1)
        whitened = (size * gradient[:, None] @ root).renorm(2, 0, LONGEST_STEP)
        new_loc[:used] = loc[:used] + (whitened @ root.mT)[:, 0]
        moves = [Assignment(loc, new_loc), Assignment(scale, new_scale, constraints.lower_cholesky)]
        alive = _regions_in_use(responsibilities, spare > 0)
        return RegionStep(moves, F.pad(responsibilities[:, :alive], (0, image.size - alive)))

    def conditionals() -> Tensor:
        noise = torch.randn_like(loc.expand(min(_pairs(len(design)), JOINT_PAIRS), -1, -1))
        draws = loc + (scale @ torch.cat([noise, -noise])[..., None])[..., 0]
        probs = _conditional(design @ draws[:, :used].mT, log_likelihood[:, : used + 1])
        if spare:  # which of the unused regions it is matters only where one may be chosen
            rows = (probs[..., -1] > NEGLIGIBLE).any(0).nonzero()[:, 0]
            probs = F.pad(probs, (0, spare))
            probs[:, rows] = _conditional(design[rows] @ draws.mT, log_likelihood[rows])
        return probs

    return RegionBound(terms, F.pad(responsibilities, (0, spare)), step, conditionals)


def _pairs(superpixels: int) -> int:
    return min(-(-LEAST_PAIRS // superpixels), 32)


def _conditional(margins: Tensor, log_likelihood: Tensor) -> Tensor:
    """(..., N, K): q(label), given (..., N, K-1) margins."""
    logits = log_stick_weights(*log_probit(margins)) + log_likelihood
    joint = exp(logits - logits.detach().amax(-1, keepdim=True))
    return joint / joint.sum(-1, keepdim=True)


def _regions_in_use(responsibilities: Tensor, last_is_unused: bool) -> int:
    """Those after them hold next to nothing, and so belong at their prior."""
    beyond = tail_sums(responsibilities.sum(0)).tolist()
    if last_is_unused and beyond[-1] < OPENING_SHARE * len(responsibilities):
        beyond.pop()
    return sum(count >= CLOSING_COUNT for count in beyond)


def _last_region_has_a_category(guide: DPYGuide, image: ImageStructure) -> bool:
    """If so, a region that looks like the last one is of the same category, and not unused."""
    if image.categories is None:
        return False
    probs = guide.category_log_probs(image.categories)[-1].exp()
    return bool((probs - guide.expected_log_frequencies(image).softmax(-1)).abs().max() > 0.2)


def layers_in_use(log_likelihood: Tensor) -> int:
    """How many layers come before the run of equal regions at the end.

    Regions still at their prior have the same likelihood, so it does not matter at which of
    them a superpixel stops. Leaving their layers out of the sum changes nothing but its cost.
    """
    gaps = (log_likelihood - log_likelihood[:, -1:]).abs().amax(0).tolist()
    return max((number for number, gap in enumerate(gaps, 1) if gap > 1e-4), default=1)


@torch.no_grad()
def _expectations(mean: Tensor, spread: Tensor, log_likelihood: Tensor) -> tuple[Tensor, ...]:
    """-KL of the labels, q(label), and the bound's slopes by the margins' means and spreads."""
    noise = torch.randn_like(mean.expand(_pairs(len(mean)), -1, -1))
    noise = torch.cat([noise, -noise])
    margins = torch.addcmul(mean, spread, noise)
    log_stop, log_pass = log_probit(margins)
    log_joint = log_stick_weights(log_stop, log_pass) + log_likelihood
    peak = log_joint.amax(-1, keepdim=True)
    joint = exp(log_joint - peak)
    evidence = joint.sum(-1, keepdim=True)
    conditional = joint / evidence
    responsibilities = conditional.mean(0)
    labels = total(evidence.log() + peak) / len(noise) - total(responsibilities * log_likelihood)
    slopes = margin_slopes(conditional, margins, log_stop, log_pass)
    return labels, responsibilities, slopes.mean(0), (slopes * noise).mean(0)


def _unused_layers(
    loc: Tensor, scale: Tensor, thresholds: ThresholdTerm, step_size: float
) -> tuple[Tensor, Tensor]:
    """Weights at their prior, and thresholds a step nearer the Gaussian that best fits theirs."""
    precision = torch.lerp(scale[:, 0, 0] ** -2, thresholds.curvature, step_size)[:, None]
    mean = loc[:, :1] + step_size * thresholds.slope[:, None] / precision
    weights = (0, loc.shape[1] - 1)
    return F.pad(mean, weights), F.pad(precision.rsqrt(), weights, value=1.0).diag_embed()


def _move_precision(scale: Tensor, target: Tensor, step_size: float) -> Tensor:
    """The Cholesky factor of the covariance, after its inverse has moved towards `target`.

    The work is done where the old covariance is the identity, which keeps float32 accurate.
    """
    identity = torch.eye(scale.shape[-1], dtype=scale.dtype, device=scale.device)
    change = step_size * (scale.mT @ target @ scale - identity)
    # The bound is not concave, so the target may be indefinite. Where the step would take away
    # most of the precision, a second-order term keeps it positive: 1 + c + c^2/2 >= 1/2.
    unsafe = torch.linalg.cholesky_ex(change + 0.7 * identity).info > 0
    if unsafe.any():
        change[unsafe] += change[unsafe] @ change[unsafe] / 2
    # Factoring in reverse order gives an upper triangle U, so that scale U'^-1 is lower.
    upper = torch.linalg.cholesky((identity + change).flip(-1, -2)).flip(-1, -2)
    return torch.linalg.solve_triangular(upper.mT, scale, upper=False, left=False)
