"""One Newton step on a function of a few numbers, from differences between its values."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

SPACINGS = (0.1, 0.3)  # the least and most between trial values of a number that has no Gaussian
LONGEST_STEP = 1.5


class NewtonStep(NamedTuple):
    point: Tensor
    scale_tril: Tensor
    spacing: Tensor
    gain: float  #: roughly the nats that the step is worth


def newton_step(
    gain: Callable[[Tensor], float], centre: Tensor, scale_tril: Tensor, spacing: Tensor
) -> NewtonStep:
    """`gain` is a log density that is 0 at `centre`.

    The first numbers have a Gaussian, which moves towards the one that fits the density best. Its
    trial values are the nodes of Gauss-Hermite quadrature. Any further numbers seek the maximum,
    from trial values `spacing` away.
    """
    count = len(scale_tril)
    axes = torch.block_diag(3**0.5 * scale_tril, spacing.diag())
    slope, precision = _differences(lambda offset: gain(centre + axes @ offset), len(centre))
    newton = torch.linalg.solve(_at_least(precision, 1e-4), slope)
    move = (axes @ newton).unsqueeze(0).renorm(2, 0, LONGEST_STEP)[0]
    # The mean of a Gaussian need not lie at the mode, so the density may fall a little.
    points = (centre + share * move for share in (1, 0.4, 0.1))
    point = next((p for p in points if newton.norm() < 1 or gain(p) > -0.3 * count), centre)
    own = _at_least(precision[:count, :count], 0.75)
    ratios = 3 / torch.linalg.eigvalsh(own)
    widening = (ratios - 1 - ratios.log()).sum() / 6  # widths settle a step sooner than means
    root = torch.linalg.cholesky(3 * scale_tril @ own.inverse() @ scale_tril.T)
    spacing = (3 * spacing * precision.diagonal()[count:].abs().rsqrt()).clamp(*SPACINGS)
    return NewtonStep(point, root, spacing, float(slope @ newton / 2 + widening))


def _differences(gain: Callable[[Tensor], float], size: int) -> tuple[Tensor, Tensor]:
    """The slope of a function that is 0 at the origin, and minus its second derivatives."""
    units = torch.eye(size)
    ahead, behind = torch.tensor([[gain(unit), gain(-unit)] for unit in units]).T
    curvature = (ahead + behind).diag()
    for i, j in combinations(range(size), 2):
        both = gain(units[i] + units[j]) + gain(-units[i] - units[j])
        curvature[i, j] = curvature[j, i] = (both - curvature[i, i] - curvature[j, j]) / 2
    return (ahead - behind) / 2, -curvature


def _at_least(matrix: Tensor, least: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.abs().clamp(min=least) @ vectors.T
