"""Costs on pairs of labels, under a guide whose labels are independent given the other draws."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpyseg.inference.bounds.terms import total
from dpyseg.models.tracing.cuts import Cuts
from dpyseg.models.tracing.structure import ImageStructure


def expected_cost(cuts: Sequence[Cuts], conditionals: Tensor) -> Tensor | float:
    """In nats, given (S, N, T) probabilities of the labels under each of S draws."""
    if not cuts:
        return 0.0
    # Without the floor, products would be subnormal, and so slow.
    rows = conditionals.transpose(0, 1).flatten(1).clamp(min=1e-15)
    saved = sum(total((rows * each.neighbour_sums(rows)).sum(1)) for each in cuts)
    return sum(total(each.costs) for each in cuts) - saved / (2 * len(conditionals))


def neighbour_messages(image: ImageStructure, responsibilities: Tensor) -> Tensor:
    """(N, T): the cost that each label would save, given what the other superpixels believe."""
    sums = [cuts.neighbour_sums(responsibilities) for cuts in image.cuts]
    return sum(sums[1:], sums[0]) if sums else torch.zeros_like(responsibilities)
