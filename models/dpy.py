"""The models of one image: the dependent Pitman-Yor model (thesis section 6), and a baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pyro

from dpyseg.models.base import Model, Values, named_parameters, prefixed
from dpyseg.models.borders import Borders
from dpyseg.models.kernels import Kernel, SquaredExponential
from dpyseg.models.label_terms import LabelTerm, Potts
from dpyseg.models.layers import LayeredModel, UnlayeredModel
from dpyseg.preprocessing.data import Data


@dataclass(frozen=True, kw_only=True)
class SingleImageModel(Model):
    """A model in which each region has an appearance of its own, and images share none."""

    def program(self, data: Data, names: Sequence[str]) -> Values:
        values: Values = {}
        for prefix, scene in prefixed(data):
            appearance = self.sample_appearance(prefix, "regions", self.truncation, names, [scene])
            regions, drawn = self.region_prior(prefix, scene)
            superpixels = pyro.plate(prefix + "superpixels", len(scene), dim=-1)
            with superpixels:
                labels = pyro.sample(prefix + "labels", regions)
                self.observe(prefix, scene, appearance, labels)
            self.observe_label_terms(prefix, scene, labels, superpixels)
            drawn |= named_parameters(appearance) | {"labels": labels, "superpixels": superpixels}
            values |= {prefix + name: value for name, value in drawn.items()}
        return values


@dataclass(frozen=True, kw_only=True)
class DPY(LayeredModel, SingleImageModel):
    """Spatially coherent segments with power-law sizes. Several images are each on their own.

    For layers k = 1 ... K and superpixels i = 1 ... N::

        v_k         ~ Beta(1 - discount, concentration + k discount),   v_K = 1
        threshold_k = Phi^-1(v_k)
        u_k         ~ GP(0, kernel),  as A w_k + sqrt(psi) eps_k
        label_i     = min{k : u_ki < threshold_k}
        theta_k     ~ Dirichlet(rho)                                    for each histogram
        x_i         ~ Mult(theta[label_i]) ** tau
        contour_ij  ~ one density if label_i = label_j, and another if not    see `Borders`

    The sites are ``thresholds`` (K-1,), ``weights`` (K-1, R), ``labels`` (N,), and for each
    histogram, say colour, ``colour_appearance`` (K, V) and the observed ``colour`` (N, V). The
    contours are observed at ``borders`` (E,).

    Examples
    --------
    >>> from dpyseg.models import DPY, DirichletProcess, Matern
    >>> model = DPY(sticks=DirichletProcess(2.0), kernel=Matern(0.2), histograms=["colour"])
    """


@dataclass(frozen=True, kw_only=True)
class ThesisDPY(DPY):
    """The experiment of thesis 6.4 as written: a distance kernel, raw counts and five categories.

    `dpyseg.fit` gives it the thesis's guide and starts it from k-means.
    """

    kernel: Kernel = SquaredExponential()
    detail: float | None = None
    truncation: int = 5
    feature_weights: Mapping[str, float] | Sequence[tuple[str, float]] = ()
    borders: Borders | None = None
    explicit_layers: bool = True
    default_init: ClassVar[str] = "kmeans"


@dataclass(frozen=True, kw_only=True)
class PottsMixture(UnlayeredModel, SingleImageModel):
    """The classic baseline: a Pitman-Yor mixture with a Potts prior in place of the layers.

    Its prior on the labels is::

        v_k       ~ Beta(1 - discount, concentration + k discount),   v_K = 1
        p(labels) ~ prod_i weight[label_i] exp(-strength * the length of the cut borders)

    The Potts factor is not normalised, so the ELBO understates this model's evidence.
    """

    detail: float | None = 2.0
    feature_weights: Mapping[str, float] | Sequence[tuple[str, float]] = ()
    borders: Borders | None = None
    label_terms: Sequence[LabelTerm] = (Potts(),)
