"""The thesis's own guide of the layered models."""

import pyro
import torch
from pyro.distributions import Normal, constraints
from torch import Tensor

from dpyseg.guides.base import SiteSampler
from dpyseg.guides.carrying import carried_thresholds
from dpyseg.guides.segmentation import Guide
from dpyseg.models.distributions import Choice, FirstUnderThreshold, log_stick_weights
from dpyseg.models.probit import log_probit
from dpyseg.models.tracing.structure import ImageStructure


def marginal_margins(
    threshold_loc: Tensor, threshold_scale: Tensor, loc: Tensor, scale: Tensor
) -> Tensor:
    """(N, T-1): Phi of this is q(u_ki < threshold_k), as in thesis 6.3.3."""
    variance = threshold_scale.square() + scale.T.square()
    return ((threshold_loc - loc.T) * variance.clamp(min=1e-12).rsqrt()).contiguous()


def logits_given(thresholds: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """(..., N, T): ln q(label | thresholds). Given those, the labels are independent."""
    return log_stick_weights(*log_probit((thresholds - loc.T) / scale.T.clamp(min=1e-6)))


class MarginalLabels(FirstUnderThreshold):
    """Draws by the hard rule, but scores a label by its marginal probability under the guide."""

    def __init__(
        self, thresholds: Tensor, layers: Tensor, log_marginals: Tensor, loc: Tensor, scale: Tensor
    ) -> None:
        super().__init__(thresholds, layers)
        self._log_marginals, self._loc, self._scale = log_marginals, loc, scale

    @property
    def independent_logits(self) -> Tensor:
        """What terms on pairs of labels are averaged under."""
        return logits_given(self.thresholds.unsqueeze(-2), self._loc, self._scale)

    @property
    def logits(self) -> Tensor:
        return self._log_marginals

    log_prob = Choice.log_prob


class ThesisGuide(Guide):
    """Thesis 6.3.1: independent Gaussians on each threshold, and on each layer at each superpixel.

    For `DPY` and `MultiImageDPY` with ``explicit_layers=True``, which `dpyseg.fit` sets for you.
    With q(threshold_k) = N(v_k, delta_k) and q(u_ki) = N(mu_ki, lambda_ki), superpixel i stops
    at layer k with probability Phi((v_k - mu_ki) / sqrt(delta_k + lambda_ki)).
    """

    label_prior = FirstUnderThreshold

    def gaussians(self, image: ImageStructure) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Means and standard deviations of the thresholds (T-1,), then of the layers (T-1, N)."""
        assert image.sticks and image.layers and image.basis
        sticks, layers, noise = image.sticks, image.layers, image.basis.noise
        return (
            self.param(sticks, "loc", lambda: torch.zeros_like(sticks.value)),
            self.param(
                sticks, "scale", lambda: torch.full_like(sticks.value, 0.3), constraints.positive
            ),
            self.param(layers, "loc", lambda: torch.zeros_like(layers.value)),
            self.param(
                layers, "scale", lambda: noise.sqrt().expand_as(layers.value), constraints.positive
            ),
        )

    def sample_regions(
        self, image: ImageStructure, log_likelihood: Tensor, sample: SiteSampler
    ) -> None:
        assert image.sticks and image.layers
        if image.labels.observed:
            raise ValueError("labels cannot be conditioned on with explicit layers: use DPYGuide")
        threshold_loc, threshold_scale, loc, scale = self.gaussians(image)
        thresholds = sample(image.sticks, Normal(threshold_loc, threshold_scale))
        layers = sample(image.layers, Normal(loc, scale).to_event(1))
        if image.sticks.observed:
            threshold_loc, threshold_scale = thresholds, torch.zeros_like(thresholds)
        if image.layers.observed:
            loc, scale = layers, torch.zeros_like(layers)
        margins = marginal_margins(threshold_loc, threshold_scale, loc, scale)
        log_marginals = log_stick_weights(*log_probit(margins))
        marginal = MarginalLabels(thresholds, layers, log_marginals, loc, scale)
        labels = sample(image.labels, marginal)
        # A hard threshold has no gradient, so the ELBO weighs the labels by their marginals. But
        # given the layers they have no entropy, and this factor takes it out again.
        with sample.plates(image.labels):
            pyro.factor(
                f"{image.labels.name}_entropy", -marginal.log_prob(labels), has_rsample=True
            )

    def carried_regions(self, old: ImageStructure, new: ImageStructure) -> dict[str, Tensor]:
        assert old.sticks and new.sticks
        loc, scale = carried_thresholds(
            *self.gaussians(old)[:2], old.sticks.prior, new.sticks.prior
        )
        return {f"{old.sticks.name}.loc": loc, f"{old.sticks.name}.scale": scale}
