"""The arithmetic of recursive LDA on counts. Its cost does not depend on the number of tokens.

A token's topics have the posterior q(z_L, ..., z_0) ~ theta[z_L] phi_L[z_L, x_L, z_L-1] ...
phi_0[z_0, x_0, w], which is a chain, and is the same for all tokens with one (x, w). So every
expected count is a product of a message from above and one from below, each a matrix product.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from dpyseg.guides.base import expected_log
from dpyseg.models.rlda import expansions

TINY = 1e-30


def geometric_mean(concentration: Tensor) -> Tensor:
    """exp E ln phi, floored so that products stay clear of the slow subnormal numbers."""
    return expected_log(concentration).clamp(min=-20).exp()


def _exp_digamma(x: Tensor) -> Tensor:
    """Close to exp(digamma(x)), and several times faster. It steers only, and is in no bound."""
    return (x + 0.5 + (24 * x + 16.3).reciprocal_()) * x.clamp(min=0.05).reciprocal_().neg_().exp_()


def _ratios(documents: Tensor, predicted: Tensor) -> Tensor:
    """The counts over their prediction, which is overwritten."""
    return torch.div(documents.reshape_as(predicted), predicted.add_(TINY), out=predicted)


class TopicTable:
    """Layers of topics, from the bottom up, that are held fixed. Documents are (B, S) counts."""

    def __init__(self, layers: Sequence[Tensor]) -> None:
        self.layers, self.expanded = layers, expansions(layers)

    @torch.no_grad()
    def top_counts(self, documents: Tensor, alpha: Tensor | float, iterations: int) -> Tensor:
        """(B, T_L): the tokens of each top topic, by LDA's fixed-point iteration.

        Each change is applied twice over, so ten iterations are as good as a hundred plain ones.
        """
        words, totals = self.expanded[-1], documents.sum(1, keepdim=True)
        counts = guess = (documents / (words.sum(0) + TINY)) @ words.T
        for _ in range(iterations):
            weights = _exp_digamma(guess + alpha)
            ratios = _ratios(documents, weights @ words)
            previous, counts = counts, (ratios @ words.T).mul_(weights)
            guess = ((counts + 1e-6) / (previous + 1e-6)).clamp_(max=8).mul_(counts)
            guess *= totals / (guess.sum(1, keepdim=True) + TINY)
        return counts

    def log_evidence(self, documents: Tensor, weights: Tensor) -> Tensor:
        """The sum over tokens of ln sum_z weights[z_L] phi_L ... phi_0."""
        return (documents * (weights @ self.expanded[-1] + TINY).log()).sum(dtype=torch.float64)

    def activations(self, documents: Tensor, weights: Tensor) -> list[Tensor]:
        """For each layer, (B X_L ... X_l+1, T_l): its topics' expected tokens at each position."""
        from_above, from_below = self._messages(documents, weights)
        arriving = [*from_below[1:], from_below[-1] @ self.layers[-1].T]
        pairs = zip(from_above, arriving, strict=True)
        return [above * below.view_as(above) for above, below in pairs]

    def statistics(self, documents: Tensor, weights: Tensor) -> list[Tensor]:
        """For each layer, (T_l, X_l T_l-1): the expected tokens by topic, position and symbol."""
        messages = zip(self.layers, *self._messages(documents, weights), strict=True)
        return [layer * (above.T @ below) for layer, above, below in messages]

    def _messages(self, documents: Tensor, weights: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """For each layer, (N, T_l) from above and (N, X_l T_l-1) from below, at its N places."""
        from_above = [weights]
        for layer, lower in zip(self.layers[:0:-1], self.layers[-2::-1], strict=True):
            from_above.insert(0, (from_above[0] @ layer).view(-1, len(lower)))
        from_below = [_ratios(documents, from_above[0] @ self.layers[0])]
        for layer, upper in pairwise(self.layers):
            from_below.append((from_below[-1] @ layer.T).view(-1, upper.shape[1]))
        return from_above, from_below
