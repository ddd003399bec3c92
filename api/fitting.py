"""`fit`: the one entrance to the segmentation models and to recursive LDA."""

import warnings
from typing import Any, overload

import torch
from pyro.optim import PyroOptim

from dpyseg.api.features.topic_fit import TopicFit
from dpyseg.api.segmentation_fit import SegmentationFit
from dpyseg.guides import RLDAGuide
from dpyseg.guides.base import BaseGuide
from dpyseg.inference.options import Init, Options
from dpyseg.inference.record import FitWarning
from dpyseg.inference.run import Callback
from dpyseg.models.isolation import isolated
from dpyseg.models.rlda import RLDA
from dpyseg.models.tracing.rlda import topics_of
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing import Corpus, Data
from dpyseg.preprocessing.checks import check_device
from dpyseg.preprocessing.corpus import check_corpus
from dpyseg.preprocessing.exclusion import public


@overload
def fit(model: Program, data: Data, **options: Any) -> SegmentationFit: ...
@overload
def fit(model: Program, data: Corpus, **options: Any) -> TopicFit: ...
@public  # type: ignore[misc]
def fit(
    model: Program,
    data: Data | Corpus,
    *,
    guide: type[BaseGuide] | Program | None = None,
    optim: PyroOptim | None = None,
    loss: Any = None,
    steps: int | None = None,
    init: Init = None,
    tolerance: float = Options.tolerance,
    callback: Callback | None = None,
    device: str | torch.device | None = None,
    seed: int = 0,
) -> SegmentationFit | TopicFit:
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

    Returns
    -------
    Fit
        A `TopicFit` for a topic model, and a `SegmentationFit` for any other.

    Warns
    -----
    FitWarning
        For each of the fit's `notes`.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> data = dpyseg.preprocess(skimage.data.coffee())
    >>> fit = dpyseg.fit(dpyseg.models.DPY(detail=0.5), data)
    >>> fit.converged, fit.labels[0].shape
    (True, (400, 600))
    """
    options = Options(guide, optim, loss, steps, init, tolerance, callback, seed)
    record = record_for(model, guide, data)
    result = record.solve(model, data.to(check_device(device)) if device else data, options)
    for note in result.notes:
        warnings.warn(note, FitWarning, stacklevel=3)  # past the wrapper of `public`
    return result


def record_for(model: Program, guide: Any, data: Any) -> type[SegmentationFit | TopicFit]:
    """The class of the fit, whose methods then do all that differs for recursive LDA."""
    if isinstance(model, type):
        raise TypeError(f"pass a model, such as {model.__name__}(), and not its class")
    if isinstance(data, Data) and not isinstance(model, RLDA):
        return SegmentationFit
    if not isinstance(data, Data | Corpus) and not isinstance(model, RLDA):
        kind = type(data).__name__
        raise TypeError(f"data must be what dpyseg.preprocess returns, or a Corpus, not {kind}")
    check_corpus(data)
    if guide is None:
        with isolated():
            return TopicFit if topics_of(model, data.batch(slice(2))) else SegmentationFit
    family = guide if isinstance(guide, type) else type(guide)
    return TopicFit if issubclass(family, RLDAGuide) else SegmentationFit
