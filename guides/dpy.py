"""The default guide of the layered models."""

from pyro.distributions import Categorical, MultivariateNormal, Normal, constraints
from torch import Tensor

from dpyseg.guides.base import SiteSampler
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
                image.layers, "scale_tril", (zeros + 1).diag_embed, constraints.lower_cholesky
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
