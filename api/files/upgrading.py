"""Files of format version 1, brought into the present form."""

from collections.abc import Mapping
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np
from torch import Tensor

from dpyseg.api.files.archive import nested
from dpyseg.api.files.damage import FLOATS, Arrays, take, take_all
from dpyseg.api.files.declarations import to_json
from dpyseg.guides.hyperparameters import LOC, SCALE_TRIL
from dpyseg.models import ContourKernel, GraphKernel, Model, Observers
from dpyseg.models.base import REDECLARE
from dpyseg.models.layers import LayeredModel
from dpyseg.models.tracing.structure import Program, Structure
from dpyseg.preprocessing.contours.maps import GUIDE_PATCHES

#: By class, the settings that version 1 lacked, at the values that change nothing.
_ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    **{
        model: {
            "likelihoods": [],
            "label_terms": [],
            "feature_weights": [],
            "borders": None,
            "observers": to_json(Observers()),
        }
        for model in ("DPY", "ThesisDPY", "HPY", "MultiImageDPY")
    },
    **{kernel: {"on": None} for kernel in ("Matern", "SquaredExponential")},
    "Watershed": {"patches": GUIDE_PATCHES, "steps": False},
}


def upgrade_declarations(header: dict[str, Any], arrays: Arrays) -> None:
    """All that can be done, in place, before the model is known."""
    for part in header.keys() & {"model", "superpixels"}:
        header[part] = _with_added_settings(header[part])
    header["weights"] = 1
    if header["kind"] == "collection":
        header |= {"names": [], "smooth": False}
        arrays["appearance"] = take(arrays, "words", FLOATS, None)


def _with_added_settings(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    settings = {name: _with_added_settings(item) for name, item in value.items()}
    return settings | _ADDED_SETTINGS.get(value["class"], {})


def as_it_was(model: Program) -> Program:
    """A declaration that a caller passes again, without the defaults that version 1 lacked."""
    if not isinstance(model, Model):
        return _with_old_defaults(model)
    model = replace(model, feature_weights=(), borders=None)
    if isinstance(model, LayeredModel) and model.kernel == GraphKernel():
        return replace(model, kernel=ContourKernel())
    return model


def _with_old_defaults(program: Program) -> Program:
    @wraps(program, updated=())
    def old(data: Any) -> Any:
        token = REDECLARE.set(as_it_was)
        try:
            return program(data)
        finally:
            REDECLARE.reset(token)

    return old


def upgrade_params(
    arrays: Arrays, prefix: str, structure: Structure, initial: Mapping[str, Tensor]
) -> None:
    """Convert one start's parameters in place, given those with which the guide now begins.

    Version 1 gave every added site a Normal of its own, and passed no messages to the labels.
    """
    params = take_all(arrays, prefix)
    for name in structure.unused:  # it now keeps its prior
        for role in ("loc", "scale"):
            params.pop(f"{name}.{role}", None)
    if LOC in initial:
        loc, tril = (initial[name].detach().numpy().copy() for name in (LOC, SCALE_TRIL))
        for place, name in enumerate(structure.hyperparameters):
            # Version 1 could overlook a site inside a kernel, which then starts from its prior.
            if f"{name}.loc" in params:
                loc[place] = take(params, f"{name}.loc", FLOATS, [])
                tril[place, place] = take(params, f"{name}.scale", FLOATS, [])
        params |= {LOC: loc, SCALE_TRIL: tril}
    for name in (f"{image.labels.name}.messages" for image in structure.images):
        if name in initial:
            params[name] = np.zeros(initial[name].shape, np.float32)
    arrays |= nested(prefix, params)
