"""The normal distribution function in log space, accurate far into both tails."""

import math

import torch
from torch import Tensor

_FAR = 12.0  # beyond this, erfc comes close to the end of float32


def log_normal_density(x: Tensor) -> Tensor:
    return -0.5 * x.square() - 0.5 * math.log(2 * math.pi)


def log_probit(x: Tensor) -> tuple[Tensor, Tensor]:
    """ln Phi(x) and ln Phi(-x).

    Several times faster than two calls of `torch.special.log_ndtr`, whose float32 gradient
    also drifts in the tail. Past 12 the tail falls as phi(x) / x, which is within 0.007 nats.
    """
    positive = x.detach().sign().add_(1).clamp_(max=1)  # selecting by a mask is far slower
    size = x * (2 * positive - 1) if x.requires_grad else x.abs()  # `abs` has no slope at 0
    tail = torch.erfc(size.clamp(max=_FAR).mul_(math.sqrt(0.5))).div_(2)
    far = size.clamp(min=_FAR)
    small = tail.log().sub_(far.square().sub_(_FAR**2).div_(2)).sub_((far / _FAR).log())
    # This is log1p(-tail), which is slow on tiny numbers: the log, plus what rounding took away.
    rest = 1 - tail
    large = rest.log().add_((1 - rest).sub_(tail))
    return torch.lerp(small, large, positive), torch.lerp(large, small, positive)
