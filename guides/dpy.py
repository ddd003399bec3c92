"""The default guide of the layered models."""

import torch
from pyro.distributions import Categorical, MultivariateNormal, Normal, constraints
from torch import Tensor

from dpyseg.guides.base import SiteSampler
from dpyseg.guides.carrying import carried_layers, carried_thresholds
from dpyseg.guides.segmentation import Guide
from dpyseg.models.distributions import FirstLayer
from dpyseg.models.tracing.structure import ImageStructure


class DPYGuide(Guide):
    """One full-covariance Gaussian per layer, on its threshold and weights together.

    For `DPY` and `MultiImageDPY`. Each label gets its optimal conditional::

        q(label_i | thresholds, w)  ~  p(label_i | thresholds, w) exp(E ln p(x_i | label_i))
    """

    label_prior = FirstLayer

    def gaussians(self, image: ImageStructure) -> tuple[Tensor, Tensor]:
        """Means (T-1, 1+R) and Cholesky factors (T-1, 1+R, 1+R). The threshold comes first."""
        assert image.layers
        count, rank = image.layers.value.shape
        zeros = image.layers.value.new_zeros(count, 1 + rank)
        return (
            self.param(image.layers, "loc", lambda: zeros),
            self.param(
                image.layers,
                "scale_tril",
                lambda: (zeros + 1).diag_embed(),
                constraints.lower_cholesky,
            ),
        )

    def sample_regions(
        self, image: ImageStructure, log_likelihood: Tensor, sample: SiteSampler
    ) -> None:
        assert image.sticks and image.layers and image.basis
        loc, scale = self.gaussians(image)
        thresholds = sample(image.sticks, Normal(loc[:, 0], scale[:, 0, 0]))
        shift = scale[:, 1:, 0] * ((thresholds - loc[:, 0]) / scale[:, 0, 0])[..., None]
        weights = sample(
            image.layers, MultivariateNormal(loc[:, 1:] + shift, scale_tril=scale[:, 1:, 1:])
        )
        log_prior = FirstLayer(thresholds, weights, image.basis).logits
        sample(image.labels, Categorical(logits=log_prior + log_likelihood))

    def carried_regions(self, old: ImageStructure, new: ImageStructure) -> dict[str, Tensor]:
        assert old.sticks and new.sticks and old.layers and old.basis and new.basis
        same_basis = old.basis.loadings.equal(new.basis.loadings)
        if same_basis and old.sticks is new.sticks:
            return {}
        loc, scale = self.gaussians(old)
        if not same_basis:
            loc, scale = carried_layers(loc, scale, old.basis, new.basis)
        mean, spread = loc[:, 0], scale[:, 0, 0]
        new_mean, new_spread = carried_thresholds(mean, spread, old.sticks.prior, new.sticks.prior)
        slopes = scale[..., :1] / spread[:, None, None]  # q(weights | threshold) stays as it is
        scale = torch.cat([slopes * new_spread[:, None, None], scale[..., 1:]], -1)
        loc = loc + slopes[..., 0] * (new_mean - mean)[:, None]
        return {f"{old.layers.name}.loc": loc, f"{old.layers.name}.scale_tril": scale}
