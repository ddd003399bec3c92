"""Checks on what a saved file holds."""

import math
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

Arrays = dict[str, np.ndarray]

FLOATS = ("float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
POSITIVE = float(np.finfo(np.float32).smallest_subnormal)


class FormatError(ValueError):
    """A file that is damaged, is not dpyseg's, or comes from a newer version."""


class Damage(FormatError):
    """What is wrong with a file. `read_archive` adds which file it is."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Damage(problem)


def take(
    arrays: Arrays,
    name: str,
    types: Sequence[str],
    shape: Sequence[int | None] | None,
    least: float = -math.inf,
    most: float = math.inf,
) -> np.ndarray:
    """Remove a finite array and return it. None stands for any length, or for any shape."""
    require(name in arrays, f"{name!r} is missing")
    array = arrays.pop(name)
    require(str(array.dtype) in types, f"{name!r} has the type {array.dtype}")
    if shape is not None:
        alike = all(n in (None, own) for n, own in zip(shape, array.shape, strict=False))
        require(alike and array.ndim == len(shape), f"{name!r} has the shape {array.shape}")
    for extreme in (float(array.min()), float(array.max())) if array.size else ():
        require(math.isfinite(extreme) and least <= extreme <= most, f"{name!r} holds {extreme}")
    return array


def take_all(arrays: Arrays, prefix: str) -> Arrays:
    """Remove the arrays that were `nested` under a prefix, and return them without it."""
    names = [name for name in arrays if name.startswith(f"{prefix}/")]
    return {name.removeprefix(f"{prefix}/"): arrays.pop(name) for name in names}


def require_taken(arrays: Arrays) -> None:
    require(not arrays, f"{next(iter(arrays), None)!r} does not belong in it")


def require_types(values: dict[str, Any], types: dict[str, Any]) -> None:
    """Require exactly these keys of a part of a header, with values of these annotated types."""
    require(values.keys() == types.keys(), f"it has the settings {[*values]}, not {[*types]}")
    for name, value in values.items():
        require(_is_a(value, types[name]), f"its {name} is not of the right kind")


def _is_a(value: Any, kind: Any) -> bool:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_is_a(value, part) for part in parts)
    if kind is Any:  # the class checks it
        return True
    if origin is tuple and ... not in parts:
        alike = isinstance(value, list | tuple) and len(value) == len(parts)
        return alike and all(map(_is_a, value, parts, strict=False))
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(_is_a(item, parts[1]) for item in value.values())
    if origin is not None:
        return isinstance(value, list | tuple) and all(_is_a(item, parts[0]) for item in value)
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    return value in (False, True) if kind is bool else isinstance(value, kind)
