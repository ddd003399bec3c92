"""A hash of everything that a setting consists of, so that no cache outlives a change to it.

A user's own feature or kernel may keep a setting anywhere: in a field, on its class, in a closure
or in a global. So its code is followed, as far as the installed libraries, whose versions count.
"""

import hashlib
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from dpyseg.preprocessing import Pretrained
from dpyseg.preprocessing.contours.model_files import weights_digest

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("purelib", "platlib"))


def fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value, {}):
        digest.update(b"%d:" % len(part) + part)
    return digest.hexdigest()[:32]


def _parts(value: Any, open_values: dict[int, int]) -> Iterator[bytes]:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bytes | int | float | complex | None):
        yield ascii(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype} {value.shape}".encode(), value.tobytes())
    elif id(value) in open_values:  # it contains itself
        yield b"up %d" % open_values[id(value)]
    else:
        open_values[id(value)] = len(open_values)
        yield b"("
        for part in _contents(value):
            yield from _parts(part, open_values)
        yield b")"
        del open_values[id(value)]


def _contents(value: Any) -> Any:
    """The values that this one consists of."""
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return value.items()
    if type(value) in (set, frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, Tensor):
        return [value.detach().cpu().double().numpy()]
    if isinstance(value, ModuleType | type | FunctionType):
        return _definition(value)
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod | cached_property):
        return [value.func if isinstance(value, cached_property) else value.__func__]
    weights = [weights_digest(value.model)] if isinstance(value, Pretrained) else []
    if is_dataclass(value) and type(value).__module__.startswith("dpyseg."):
        return type(value), [getattr(value, field.name) for field in fields(value)], weights
    with suppress(Exception):  # an object may refuse this with any error
        recipe = value.__reduce_ex__(4)  # what pickle would rebuild it from
        parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
        return parts, getattr(value, "__wrapped__", None), weights
    return [uuid.uuid4().hex]  # it cannot be looked into, so nothing made with it is used again


def _definition(value: Any) -> Any:
    """A module, class or function: by name and version if it is installed, or else in full."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    title = getattr(value, "__qualname__", "")
    if isinstance(value, ModuleType) or (_is_library(name) and "<locals>" not in title):
        package = sys.modules.get(name.partition(".")[0])
        return name, title, package and str(vars(package).get("__version__"))
    if isinstance(value, type):
        own = {k: v for k, v in vars(value).items() if k == "__call__" or not _is_plumbing(k)}
        return title, value.__bases__, own
    names = _names_in(value.__code__)
    used = {name: value.__globals__[name] for name in names if name in value.__globals__}
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    modules = [each for each in (*used.values(), *cells) if isinstance(each, ModuleType)]
    spaces = [vars(module) for module in modules if not _is_library(module.__name__)]
    attributes = [{name: space[name] for name in names if name in space} for space in spaces]
    return value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, attributes


def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    known = package == "dpyseg" or package in sys.stdlib_module_names
    return known or (package != "__main__" and file.startswith(_INSTALLED))


def _is_plumbing(attribute: str) -> bool:
    return attribute.startswith(("__", "_abc_"))


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return sorted({*code.co_names}.union(*inner))
