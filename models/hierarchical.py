"""The models of many images, whose regions share categories (thesis sections 5 and 7)."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyro
import torch
from pyro import poutine

from dpyseg.models.base import MAX_TRUNCATION, Model, Values, named_parameters, prefixed
from dpyseg.models.distributions import StickBreaking
from dpyseg.models.layers import LayeredModel, UnlayeredModel
from dpyseg.models.sticks import PitmanYor, sample_sticks
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.data import Data


@dataclass(frozen=True, kw_only=True)
class HierarchicalModel(Model):
    """Each region of each image is an instance of one of the categories that all images share.

    For categories k = 1 ... K, and the regions t and superpixels i of image j::

        omega_k     ~ Beta(1 - discount, concentration + k discount),   omega_K = 1
        theta_k     ~ Dirichlet(rho)                                    for each histogram
        category_jt ~ stick-breaking weights of omega
        label_ji    ~ the subclass's prior on regions
        x_ji        ~ Mult(theta[category_j[label_ji]]) ** tau

    The shared sites are ``category_sticks`` (K-1,) and, say, ``colour_appearance`` (K, V). Each
    image has ``categories`` (T, 1), ``labels`` (N,) and the observed ``colour`` (N, V).
    """

    #: The prior on how often each category occurs.
    category_sticks: PitmanYor = PitmanYor()
    #: The most categories that there can be.
    category_truncation: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("category_truncation", self.category_truncation, MAX_TRUNCATION)

    def program(self, data: Data, names: Sequence[str]) -> Values:
        size, device = self.category_truncation, data[0].device
        appearance = self.sample_appearance("", "all_categories", size, names, data.scenes)
        sticks = sample_sticks("", "category", self.category_sticks, size, device)
        values = named_parameters(appearance) | {"category_sticks": sticks}
        for prefix, scene in prefixed(data):
            prior, drawn = self.region_prior(prefix, scene)
            regions = pyro.plate(prefix + "regions", self.truncation, dim=-2)
            with regions:
                categories = pyro.sample(prefix + "categories", StickBreaking(sticks))
            superpixels = pyro.plate(prefix + "superpixels", len(scene), dim=-1)
            with superpixels:
                labels = pyro.sample(prefix + "labels", prior)
                if categories.shape[-2] == self.truncation:
                    self.observe(prefix, scene, appearance, labels, categories)
                else:
                    # Enumerated categories cannot be indexed by label. So observe every
                    # superpixel under every region, and keep the pairs that belong together.
                    region = torch.arange(self.truncation, device=device)[:, None]
                    with regions, poutine.mask(mask=labels == region):  # type: ignore[call-overload]
                        self.observe(prefix, scene, appearance, labels, categories)
            self.observe_label_terms(prefix, scene, labels, superpixels)
            drawn |= {"categories": categories, "labels": labels, "superpixels": superpixels}
            values |= {prefix + name: value for name, value in drawn.items()}
        return values


@dataclass(frozen=True, kw_only=True)
class HPY(UnlayeredModel, HierarchicalModel):
    """The hierarchical Pitman-Yor model, which ignores where superpixels lie (section 5).

    Each image has ``region_sticks`` (T-1,), and draws its labels independently::

        v_jt     ~ Beta(1 - discount, concentration + t discount),   v_jT = 1
        label_ji ~ stick-breaking weights of v_j
    """


@dataclass(frozen=True, kw_only=True)
class MultiImageDPY(LayeredModel, HierarchicalModel):
    """The dependent Pitman-Yor model of many images (section 7).

    Each image has the ``thresholds`` and ``weights`` of `DPY`; its regions share categories as
    in `HPY`.
    """
