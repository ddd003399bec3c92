"""`fit`, and the object that it returns."""

import os
import warnings
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyro
import torch
from pyro.optim import PyroOptim
from torch import Tensor

from dpyseg.analysis.diagnosis import Diagnosis, diagnose
from dpyseg.analysis.tables import html_table
from dpyseg.guides import RLDAGuide
from dpyseg.guides.family import Family
from dpyseg.inference.draws import draw
from dpyseg.inference.local import check_shareable, shared_of
from dpyseg.inference.options import Init, Options, check_device, check_seed
from dpyseg.inference.run import Callback
from dpyseg.inference.solution import Solution, restarts, solve
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.randomness import seeded
from dpyseg.models.reading import structure_of
from dpyseg.models.settings import check_count
from dpyseg.models.structure import Program
from dpyseg.preprocessing import Corpus, Data

if TYPE_CHECKING:
    from dpyseg.collection import Collection


class FitWarning(UserWarning):
    """A fit fell back to a stock ELBO, did not converge, or ran out of layers."""


class Fit(Solution):
    """A fitted model. `model` and `guide` are ordinary Pyro programs that take `data`."""

    @staticmethod
    def of(**record: Any) -> "Fit":
        """A `TopicFit` for a topic model, and otherwise a `Fit`."""
        from dpyseg.topics import TopicFit

        return (TopicFit if isinstance(record["guide"], RLDAGuide) else Fit)(**record)

    @cached_property
    def assignments(self) -> list[np.ndarray]:
        """For each image, (N,): the likeliest region of each superpixel."""
        if not self.responsibilities:
            raise ValueError("this model has no discrete site called 'labels'")
        return self.likeliest().labels

    @cached_property
    def labels(self) -> list[np.ndarray]:
        """For each image, (H, W): the likeliest region of each pixel. A region may be in pieces."""
        return [self.data[n].paint(own) for n, own in enumerate(self.assignments)]

    @cached_property
    def categories(self) -> list[np.ndarray]:
        """For each image, (H, W): the likeliest category of each pixel, in shared ids."""
        if not self.category_probs:
            raise ValueError("this model has no categories: fit HPY or MultiImageDPY")
        return [
            scene.paint(p.argmax(1)) for scene, p in zip(self.data, self.class_probs(), strict=True)
        ]

    def sample(self, count: int, seed: int = 0) -> dict[str, Tensor]:
        """Draws of every latent site from the guide, stacked on a first axis of length `count`."""
        check_count("count", count, 10**6)
        check_seed(seed)
        with seeded(seed), pyro.get_param_store().scope():
            structure = structure_of(self.model, self.data)
            draws = [draw(self.model, self.guide, self.data, structure) for _ in range(count)]
        latent = [name for name, site in structure.sites.items() if not site.observed]
        return {name: torch.stack([values[name] for values in draws]) for name in latent}

    @cached_property
    def collection(self) -> "Collection":
        """The categories of a fit of `HPY` or `MultiImageDPY`, to label new images with."""
        from dpyseg.collection import Collection

        structure = check_shareable(self.model, self.data)
        if self.data.vocabulary is None:
            raise ValueError("these counts have no vocabulary with which to read a new image")
        assert isinstance(self.model, HierarchicalModel)
        return Collection(
            self.model, self.data.vocabulary, shared_of(self.params, structure), self.options.seed
        )

    @cached_property
    def restarts(self) -> list["Fit"]:
        """This fit, then each of its other starts, run on until it converges."""
        return [self, *(Fit(**vars(other)) for other in restarts(self)[1:])]

    def to_arviz(self, draws: int = 100, seed: int = 0) -> Any:
        """The posterior, prior, predictions, pointwise log likelihood and data, for ArviZ.

        Each of `restarts` is a chain of `draws` draws from its guide, with its labels matched to
        this fit's. Returns an `InferenceData` in ArviZ 0.x, and a `DataTree` in 1.x.
        """
        from dpyseg.analysis.export import to_arviz

        check_count("draws", draws, 10**5)
        return to_arviz(self.restarts, draws, seed)

    def diagnose(self, seed: int = 0) -> Diagnosis:
        """Check the fit, and say in plain sentences what to try next."""
        return diagnose(self.restarts, seed)

    def _repr_html_(self) -> str:
        rows = [
            ["ELBO", f"{self.elbo:.1f} ± {self.elbo_error:.1f}"],
            *([name, f"{value:.1f}"] for name, value in self.terms.items()),
        ]
        rows += [
            ["steps", str(len(self.history))],
            ["converged", "yes" if self.converged else "no"],
            ["seconds", f"{self.seconds:.2f}"],
        ]
        return html_table(["Fit", ""], rows, self.notes)

    def save(self, path: str | os.PathLike) -> None:
        """Write the declaration, the data and the parameters to one file, for `dpyseg.load`."""
        from dpyseg.storage import save_fit

        save_fit(self, path)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged"
        elbo = f"{self.elbo:.1f} ± {self.elbo_error:.1f}"
        return f"Fit(elbo={elbo}, {state} after {len(self.history)} steps)"


def fit(
    model: Program,
    data: Data | Corpus,
    *,
    guide: type[Family] | Program | None = None,
    optim: PyroOptim | None = None,
    loss: Any = None,
    steps: int | None = None,
    init: Init = None,
    tolerance: float = Options.tolerance,
    callback: Callback | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> Fit:
    """Fit a model through `pyro.infer.SVI`, leaving Pyro's store and torch's seed as they were.

    Parameters
    ----------
    model
        A declaration such as ``DPY()``, or any Pyro program that takes `data`.
    data
        What `preprocess` returns or, for `RLDA`, a `Corpus`.
    guide
        A guide or its class. The default is the collection's guide for this kind of model, or
        `AutoNormal` for a model written from scratch.
    optim, loss
        By default several starts race with `NaturalGradient` on `FastELBO`. If you give either,
        one start is run, and the other defaults to Adam or to `TraceEnum_ELBO`.
    steps
        The most steps for any start (300). Adam takes exactly this many (500).
    init
        ``"contours"``, ``"appearance"`` or ``"kmeans"``; an array with a label per superpixel,
        or a list of those; or the `params` of an earlier fit.
    tolerance
        The gain below which a fit has converged: in nats per step and superpixel or, on a corpus,
        per twenty steps and token.
    callback
        Called as ``callback(step, elbo)`` after each step of each start.
    device
        Where to compute. The default is wherever the counts are.
    seed
        The same seed gives the same fit.

    Warns
    -----
    FitWarning
        For each of the fit's `notes`.
    """
    options = Options(
        guide=guide,
        optim=optim,
        loss=loss,
        steps=steps,
        init=init,
        tolerance=tolerance,
        callback=callback,
        seed=seed,
    )
    result = Fit.of(
        **vars(solve(model, data if device is None else data.to(check_device(device)), options))
    )
    for note in result.notes:
        warnings.warn(note, FitWarning, stacklevel=2)
    return result
