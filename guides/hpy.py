"""The guide of the models without layers: `HPY` and `PottsMixture`."""

from pyro.distributions import Beta, Categorical
from torch import Tensor

from dpyseg.guides.base import SiteSampler
from dpyseg.guides.segmentation import Guide, expected_log_weights
from dpyseg.models.distributions import StickBreaking
from dpyseg.models.tracing.structure import ImageStructure


class HPYGuide(Guide):
    """The factorisation of thesis 5.3.1: Beta sticks, Dirichlet appearance, categorical choices.

    q(label_i) has no parameters of its own. It is always the optimum given the other factors::

        q(label_i = t)  ~  exp(E ln pi_t + E ln p(x_i | category_t))
    """

    label_prior = StickBreaking

    def sample_regions(
        self, image: ImageStructure, log_likelihood: Tensor, sample: SiteSampler
    ) -> None:
        assert image.sticks
        concentration = self.concentration(image.sticks)
        sample(image.sticks, Beta(*concentration.T))
        sample(
            image.labels, Categorical(logits=expected_log_weights(concentration) + log_likelihood)
        )

    def carried_regions(self, old: ImageStructure, new: ImageStructure) -> dict[str, Tensor]:
        assert old.sticks and new.sticks
        return self.carried_sticks(old.sticks, new.sticks)
