"""The numbers that users pass, and checks on them. Each message names the setting."""

import math
from dataclasses import fields
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch


def plain(value: Any) -> Any:
    """A NumPy scalar, or a tuple of them, in Python's own types. Anything else stays as it is.

    NumPy's numbers overflow, round to their own precision, and are refused by torch and JSON.
    """
    if type(value) is tuple:
        return tuple(map(plain, value))
    return value.item() if isinstance(value, np.generic) else value


def make_plain(settings: Any) -> None:
    """Apply `plain` to each field of a frozen dataclass."""
    for name in (each.name for each in fields(settings) if each.init):
        object.__setattr__(settings, name, plain(getattr(settings, name)))


def check_positive(name: str, value: object) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a positive number, not {value!r}")


def check_count(name: str, value: object, most: int, least: int = 1) -> None:
    if not (isinstance(value, Integral) and least <= int(value) <= most):
        raise ValueError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")


def check_seed(seed: object) -> None:
    check_count("seed", seed, 2**63 - 1, least=0)


def check_device(device: str | torch.device) -> torch.device:
    try:
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError, NotImplementedError, ImportError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"cannot use the device {str(device)!r}: {cause}") from error
