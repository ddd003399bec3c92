"""Checks on the numbers that users pass. Each message names the setting."""

import math
from numbers import Integral, Real

import torch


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
