"""Unsupervised segmentation of natural scenes with Pitman-Yor models, in Pyro.

>>> import dpyseg, skimage.data
>>> dpyseg.segment(skimage.data.coffee()).labels.shape
(400, 600)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpyseg.analysis.comparison import compare as compare
    from dpyseg.archive import FormatError as FormatError
    from dpyseg.collection import Collection as Collection
    from dpyseg.discovering import discover as discover
    from dpyseg.discovery import Discovery as Discovery
    from dpyseg.estimator import TopicFeatures as TopicFeatures
    from dpyseg.extractor import Extractor as Extractor
    from dpyseg.extractor import Topics as Topics
    from dpyseg.fitting import Fit as Fit
    from dpyseg.fitting import FitWarning as FitWarning
    from dpyseg.fitting import fit as fit
    from dpyseg.inference.gibbs import gibbs as gibbs
    from dpyseg.preprocessing import NO_SEGMENT as NO_SEGMENT
    from dpyseg.preprocessing import ImageError as ImageError
    from dpyseg.preprocessing import preprocess as preprocess
    from dpyseg.segmenting import Segmentation as Segmentation
    from dpyseg.segmenting import segment as segment
    from dpyseg.storage import load as load
    from dpyseg.topics import TopicFit as TopicFit
    from dpyseg.topics import learn_features as learn_features

# Importing torch takes seconds, which `dpyseg --help` should not wait for.
_HOMES = {
    "Collection": "collection",
    "Discovery": "discovery",
    "Extractor": "extractor",
    "Fit": "fitting",
    "FitWarning": "fitting",
    "FormatError": "archive",
    "ImageError": "preprocessing",
    "NO_SEGMENT": "preprocessing",
    "Segmentation": "segmenting",
    "TopicFeatures": "estimator",
    "TopicFit": "topics",
    "Topics": "extractor",
    "compare": "analysis.comparison",
    "discover": "discovering",
    "fit": "fitting",
    "gibbs": "inference.gibbs",
    "learn_features": "topics",
    "load": "storage",
    "preprocess": "preprocessing",
    "segment": "segmenting",
}
__all__ = list(_HOMES)
_SUBPACKAGES = ("analysis", "guides", "inference", "models", "plots", "preprocessing")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"dpyseg.{name}")
    if name in _HOMES:
        return getattr(import_module(f"dpyseg.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'dpyseg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
