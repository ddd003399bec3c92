"""Unsupervised segmentation of natural scenes with Pitman-Yor models, in Pyro.

>>> import dpyseg, skimage.data
>>> dpyseg.segment(skimage.data.coffee()).labels.shape
(400, 600)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dpyseg.analysis.comparison import compare
    from dpyseg.fitting import Fit, FitWarning, fit
    from dpyseg.preprocessing import ImageError, preprocess
    from dpyseg.segmenting import Segmentation, segment

__all__ = [
    "Fit",
    "FitWarning",
    "ImageError",
    "Segmentation",
    "compare",
    "fit",
    "preprocess",
    "segment",
]

# Importing torch takes seconds, which `dpyseg --help` should not wait for.
_HOMES = {
    "Fit": "fitting",
    "FitWarning": "fitting",
    "ImageError": "preprocessing",
    "Segmentation": "segmenting",
    "compare": "analysis.comparison",
    "fit": "fitting",
    "preprocess": "preprocessing",
    "segment": "segmenting",
}
_SUBPACKAGES = ("analysis", "guides", "inference", "models", "preprocessing")


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"dpyseg.{name}")
    if name in _HOMES:
        return getattr(import_module(f"dpyseg.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'dpyseg' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
