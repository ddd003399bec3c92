"""Unsupervised segmentation of natural scenes with Pitman-Yor models, in Pyro."""

import threading
from typing import Any

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, because torch takes seconds.
_import, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_IMPORTING = threading.RLock()


def __getattr__(name: str) -> Any:
    # Two threads that enter the same packages by different modules can each get half of one.
    with _IMPORTING:
        return _import(name)
