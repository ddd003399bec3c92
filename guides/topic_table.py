"""The arithmetic of recursive LDA on counts. Its cost does not depend on the number of tokens.

A token's topics have the posterior q(z_L, ..., z_0) ~ theta[z_L] phi_L[z_L, x_L, z_L-1] ...
phi_0[z_0, x_0, w], which is a chain, and is the same for all tokens with one (x, w). So every
expected count is a product of a message from above and one from below, each a matrix product.
"""

from collections.abc import Iterator, Sequence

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
            previous, counts = counts, weights * (self._ratios(documents, weights) @ words.T)
            guess = ((counts + 1e-6) / (previous + 1e-6)).clamp_(max=8).mul_(counts)
            guess *= totals / (guess.sum(1, keepdim=True) + TINY)
        return counts

    def log_evidence(self, documents: Tensor, weights: Tensor) -> Tensor:
        """The sum over tokens of ln sum_z weights[z_L] phi_L ... phi_0."""
        return (documents * (weights @ self.expanded[-1] + TINY).log()).sum(dtype=torch.float64)

    def activations(self, documents: Tensor, weights: Tensor) -> list[Tensor]:
        """For each layer, (B X_L ... X_l+1, T_l): its topics' expected tokens at each position."""
        ratios = self._ratios(documents, weights)
        pairs = zip(self._from_above(weights), reversed(self.expanded), strict=True)
        return [above * (ratios.view(len(above), -1) @ words.T) for above, words in pairs][::-1]

    def statistics(self, documents: Tensor, weights: Tensor) -> list[Tensor]:
        """For each layer, (T_l, X_l T_l-1): the expected tokens by topic, position and symbol."""
        ratios = self._ratios(documents, weights)
        from_below = [ratios, *(ratios.view(-1, w.shape[1]) @ w.T for w in self.expanded[:-1])]
        from_above = list(self._from_above(weights))[::-1]
        return [
            layer * (above.T @ below.view(len(above), -1))
            for layer, above, below in zip(self.layers, from_above, from_below, strict=True)
        ]

    def _ratios(self, documents: Tensor, weights: Tensor) -> Tensor:
        predicted = (weights @ self.expanded[-1]).add_(TINY)
        return torch.div(documents, predicted, out=predicted)

    def _from_above(self, weights: Tensor) -> Iterator[Tensor]:
        yield weights
        for layer, below in zip(self.layers[:0:-1], self.layers[-2::-1], strict=True):
            weights = (weights @ layer).view(-1, len(below))
            yield weights
