"""The priors on an image's regions: thresholded Gaussian-process layers (thesis 6.1), or none."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import pyro
import torch
from pyro.distributions import Normal
from pyro.poutine.messenger import Messenger

from dpyseg.models.base import Model, Values
from dpyseg.models.basis import Basis
from dpyseg.models.distributions import (
    Choice,
    FirstLayer,
    FirstUnderThreshold,
    GaussianLayer,
    StickBreaking,
)
from dpyseg.models.isolation import seeded
from dpyseg.models.kernels import GraphKernel, Kernel, NotPositiveDefinite, graph_of, is_built_in
from dpyseg.models.kernels.sites import SiteWatcher
from dpyseg.models.sticks import sample_sticks
from dpyseg.preprocessing.data import Scene
from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.graph import Graph

_BASES: WeakKeyDictionary[Graph, tuple[Kernel, Basis]] = WeakKeyDictionary()


def basis_of(kernel: Kernel, scene: Scene) -> Basis:
    """The kernel's basis on a scene. The latest is remembered, unless it met a Pyro site."""
    graph = graph_of(scene)
    if graph in _BASES:
        known, basis = _BASES[graph]
        # A user's kernel may hold settings that are not among the fields which `==` compares.
        if known is kernel or (is_built_in(kernel) and known == kernel):
            return basis
    with exclusive(keep_no_grad=True), SiteWatcher() as sites:
        basis = kernel.basis(graph)
    if not sites.met:
        _BASES[graph] = kernel, basis
    return basis


class _InitialValues(Messenger):
    """Gives parameters their initial values. No site reaches Pyro's store or outer handlers."""

    def _pyro_sample(self, message: Any) -> None:
        message["stop"] = True

    def _pyro_param(self, message: Any) -> None:
        initial = message["args"][1]
        message.update(value=initial() if callable(initial) else initial, done=True, stop=True)


@dataclass(frozen=True, kw_only=True)
class LayeredModel(Model):
    """A model whose regions come from layers: a superpixel joins the first under its threshold."""

    #: The covariance of each layer between superpixels.
    kernel: Kernel = GraphKernel()
    #: Sample each layer's value u at every superpixel, as the thesis does, in place of its
    #: weights w. The model is the same; the thesis's guide needs this form.
    explicit_layers: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            with exclusive(), seeded(0), _InitialValues():
                self.kernel.basis(Graph.grid(6, 6))
        except NotPositiveDefinite, NotImplementedError:
            raise
        except Exception:  # a kernel made for one image is checked when it meets that image
            pass

    def region_prior(self, prefix: str, scene: Scene) -> tuple[Choice, Values]:
        """Sample an image's thresholds and layers; return the distribution of its labels."""
        count = self.truncation - 1  # the last region takes all that is left, and needs no layer
        if count == 0:
            return StickBreaking(torch.empty(0, device=scene.device)), {}
        basis = basis_of(self.kernel, scene).to(scene.device)
        with scene.device:
            prior = self.sticks.thresholds(count, "region")
        with pyro.plate(prefix + "depths", count, dim=-1):
            thresholds = pyro.sample(prefix + "thresholds", prior)
            if self.explicit_layers:
                layers = pyro.sample(prefix + "layers", GaussianLayer(basis))
                return FirstUnderThreshold(thresholds, layers), {
                    "thresholds": thresholds,
                    "layers": layers,
                }
            white = Normal(basis.noise.new_zeros(basis.rank), 1.0).to_event(1)
            weights = pyro.sample(prefix + "weights", white)
            return FirstLayer(thresholds, weights, basis), {
                "thresholds": thresholds,
                "weights": weights,
            }


@dataclass(frozen=True, kw_only=True)
class UnlayeredModel(Model):
    """A model whose superpixels draw their regions from stick-breaking weights, each on its own."""

    def region_prior(self, prefix: str, scene: Scene) -> tuple[Choice, Values]:
        sticks = sample_sticks(prefix, "region", self.sticks, self.truncation, scene.device)
        return StickBreaking(sticks), {"region_sticks": sticks}
