"""The log of the gamma function, on the large tables that the search on partitions scores."""

import math

import torch
from torch import Tensor

_MANY = 4096  # entries, below which one slow operation beats a dozen quick ones


def summed_log_gamma(x: Tensor) -> Tensor:
    """(...,): the sum of ln Gamma over the last axis of positive numbers.

    torch's own is not vectorised on a CPU. This takes Stirling's series at x + 2, as a continued
    fraction, which is within 2e-5 for the least x and within the rounding of float32 from 2 on.
    """
    if x.dtype != torch.float32 or x.requires_grad or not x.is_cpu or x.numel() < _MANY:
        return x.lgamma().sum(-1)
    z = x + 2
    terms, scratch = z.log().sub_(1), z - 0.5
    terms.mul_(scratch).sub_(torch.addcmul(x, x, x, out=scratch).log_())
    terms.addcdiv_(z, torch.addcmul(z.new_tensor(0.4), z, z, value=12, out=scratch))
    return terms.sum(-1) + x.shape[-1] * (math.log(2 * math.pi) - 1) / 2
