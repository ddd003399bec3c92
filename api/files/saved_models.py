"""A model's declaration in a file of its own."""

import os
from typing import Any

from dpyseg.api.files.archive import write_archive
from dpyseg.api.files.damage import Arrays, require, require_taken
from dpyseg.api.files.declarations import from_json, to_json
from dpyseg.models import Model
from dpyseg.preprocessing.exclusion import public


@public
def save_model(model: Model, path: str | os.PathLike) -> None:
    """Write a declaration, such as `learn` returns, for `load` and ``dpyseg segment --model``.

    Raises
    ------
    ValueError
        If the model has a part of your own, since a file holds no code.

    Examples
    --------
    >>> import dpyseg
    >>> from dpyseg.models import DPY
    >>> dpyseg.save_model(DPY(detail=2.0), "fine.npz")
    >>> dpyseg.load("fine.npz") == DPY(detail=2.0)
    True
    """
    if not isinstance(model, Model):
        raise TypeError(f"save_model takes a model such as DPY(), not {type(model).__name__}")
    if (declaration := to_json(model)) is None:
        raise ValueError(
            "this model has a part of your own, and a file holds no code: "
            "print the model, and declare it with those settings"
        )
    write_archive(path, {"kind": "model", "model": declaration}, {})


def saved_model(header: dict[str, Any], arrays: Arrays) -> Model:
    """The reverse of `save_model`."""
    require_taken(arrays)
    model = from_json(header["model"])
    require(isinstance(model, Model), "it declares no model")
    return model
