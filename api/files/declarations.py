"""Declarations as JSON. Only dpyseg's classes, and the hyperpriors listed here, are rebuilt."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from pyro import distributions

from dpyseg import models, preprocessing
from dpyseg.api.files.archive import nested
from dpyseg.api.files.damage import (
    FLOATS,
    Arrays,
    FormatError,
    require_types,
    take,
    take_all,
)
from dpyseg.preprocessing import (
    HSV,
    Colour,
    Content,
    Embedding,
    Feature,
    Mean,
    Palette,
    Patches,
    Pattern,
    Superpixels,
    Texture,
    Vocabulary,
)
from dpyseg.preprocessing.checks import check_count
from dpyseg.preprocessing.contours.context import CONTENT_SIZE
from dpyseg.preprocessing.contours.maps import WEIGHTS
from dpyseg.preprocessing.contours.network import EMBEDDING_SIZE
from dpyseg.preprocessing.images.picture import WORKING_PIXELS
from dpyseg.preprocessing.palette import SHADES
from dpyseg.preprocessing.patches import SIDE
from dpyseg.preprocessing.vocabulary import MOST_WORKING, check_methods

_CLASSES = {
    name: getattr(module, name)
    for module in (models, preprocessing)
    for name in module.__all__
    if is_dataclass(getattr(module, name))
}
#: The Pyro distributions that are saved as hyperpriors, and the numbers that define each.
_HYPERPRIORS = {
    "Beta": ("concentration1", "concentration0"),
    "Chi2": ("df",),
    "Exponential": ("rate",),
    "Gamma": ("concentration", "rate"),
    "HalfCauchy": ("scale",),
    "HalfNormal": ("scale",),
    "InverseGamma": ("concentration", "rate"),
    "Kumaraswamy": ("concentration1", "concentration0"),
    "LogNormal": ("loc", "scale"),
    "Pareto": ("scale", "alpha"),
    "Uniform": ("low", "high"),
    "Weibull": ("scale", "concentration"),
}
_DESCRIPTOR_LENGTHS = {Colour: 3, HSV: 3, Texture: 26, Pattern: 14, Embedding: EMBEDDING_SIZE}
_DESCRIPTOR_LENGTHS |= {Patches: SIDE**2, Palette: 3 * SHADES, Content: CONTENT_SIZE}


class _UserDefined(Exception):
    pass


def to_json(value: Any) -> Any:
    """A declaration as plain values, or None if any part of it is a user's own."""
    try:
        return _encode(value)
    except _UserDefined:
        return None


def _encode(value: Any) -> Any:
    kind = type(value).__name__
    if kind in _HYPERPRIORS and getattr(distributions, kind) is type(value):
        numbers = {name: getattr(value, name).float().item() for name in _HYPERPRIORS[kind]}
        return {"class": kind, **numbers}
    if _CLASSES.get(kind) is type(value):
        settings = {f.name: _encode(getattr(value, f.name)) for f in fields(value) if f.init}
        return {"class": kind, **settings}
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    raise _UserDefined


def from_json(value: Any) -> Any:
    if isinstance(value, dict):
        settings = {name: from_json(item) for name, item in value.items() if name != "class"}
        if value["class"] in _HYPERPRIORS:
            require_types(settings, dict.fromkeys(_HYPERPRIORS[value["class"]], float))
            numbers = {name: float(number) for name, number in settings.items()}
            return getattr(distributions, value["class"])(**numbers, validate_args=True)
        kind = _CLASSES[value["class"]]
        require_types(settings, {f.name: f.type for f in fields(kind) if f.init})
        return kind(**settings)
    return tuple(map(from_json, value)) if isinstance(value, list) else value


def given_or_saved(argument: str, given: Any, saved: Any) -> Any:
    if given is None and saved is None:
        raise FormatError(f"this was saved with your own {argument}: pass {argument}=... to load")
    return from_json(saved) if given is None else given


def vocabulary_parts(vocabulary: Vocabulary) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its entries in a header, and its arrays."""
    header = {name: to_json(getattr(vocabulary, name)) for name in ("superpixels", "features")}
    header |= {"working_size": vocabulary.working_size, "weights": WEIGHTS}
    return header, nested("vocabulary", vocabulary.centres)


def vocabulary_from(
    header: dict[str, Any],
    arrays: Arrays,
    superpixels: Superpixels | None,
    features: Sequence[Feature] | None,
) -> Vocabulary:
    """The reverse of `vocabulary_parts`. It removes its arrays from `arrays`."""
    stored = take_all(arrays, "vocabulary")
    features = tuple(given_or_saved("features", features, header["features"]))
    if {f.name: sum(f.sizes) for f in features} != {name: len(c) for name, c in stored.items()}:
        raise FormatError(f"the features {features!r} are not those saved: {list(stored)}")
    method = given_or_saved("superpixels", superpixels, header["superpixels"])
    check_methods(method, features)
    centres = {f.name: take(stored, f.name, FLOATS, [None, _length_of(f)]) for f in features}
    check_count("working_size", size := header.get("working_size", WORKING_PIXELS), MOST_WORKING)
    if type(weights := header["weights"]) is not int or weights != WEIGHTS:
        raise FormatError(f"its words belong to weights number {weights!r}, which dpyseg lacks")
    return Vocabulary(method, features, centres, size)


def _length_of(feature: Feature) -> int | None:
    """That of its descriptors, where it is known."""
    if type(feature) is Mean:
        return _length_of(feature.feature)
    return _DESCRIPTOR_LENGTHS.get(type(feature))
