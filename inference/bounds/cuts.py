"""Costs on pairs of labels, under a guide whose labels are independent given the other draws."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dpyseg.inference.bounds.terms import total
from dpyseg.models.tracing.structure import Cuts, ImageStructure


def expected_cost(cuts: Sequence[Cuts], conditionals: Tensor) -> Tensor | float:
    """In nats, given (S, N, T) probabilities of the labels under each of S draws."""
    cost: Tensor | float = 0.0
    conditionals = conditionals.clamp(min=1e-15)  # products would be subnormal, and so slow
    for (first, second), costs in cuts:
        same = (conditionals.index_select(1, first) * conditionals.index_select(1, second)).sum(-1)
        cost = cost + total(costs * (1 - same.mean(0)))
    return cost


def neighbour_messages(image: ImageStructure, responsibilities: Tensor) -> Tensor:
    """(N, T): the cost that each label would save, given what the other superpixels believe."""
    messages = torch.zeros_like(responsibilities)
    for ends, costs in image.cuts:
        for here, there in (ends, ends.flip(0)):
            messages.index_add_(0, here, costs[:, None] * responsibilities.index_select(0, there))
    return messages
