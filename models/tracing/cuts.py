"""Costs on pairs of labels, as the borders and terms such as `Potts` declare them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.exclusion import lazy_property


@dataclass(frozen=True, eq=False)
class Cuts:
    """Pairs of superpixels, and the nats that it costs to label each pair apart."""

    ends: Tensor  #: (2, E)
    costs: Tensor  #: (E,)

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.ends, self.costs))

    def neighbour_sums(self, rows: Tensor) -> Tensor:
        """(N, D): for each superpixel, the sum of its partners' (N, D) rows times the costs."""
        partners, starts, costs = self._by_superpixel
        # This is a product with a sparse matrix, in the form that is quickest and has gradients.
        sums = F.embedding_bag(
            partners, rows.contiguous(), starts, mode="sum", per_sample_weights=costs.to(rows)
        )
        return sums if len(sums) == len(rows) else F.pad(sums, (0, 0, 0, len(rows) - len(sums)))

    @lazy_property
    def _by_superpixel(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each superpixel's partners in turn, where its own begin, and the pairs' costs."""
        owners, order = self.ends.flatten().sort(stable=True)
        counts = torch.bincount(owners, minlength=1)
        partners = self.ends.flip(0).flatten()[order]
        return partners, counts.cumsum(0) - counts, self.costs.repeat(2)[order]
