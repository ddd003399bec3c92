"""The collapsed Gibbs sampler of recursive LDA (equations 32 to 45 of the paper's supplement).

With theta and phi integrated out, the topic z_l of a token has the conditional::

    p(z_l = t | rest)  ~  (#(context, t) + prior) (#(t, symbol) + beta) / (#(t) + S beta)

The symbol is (x_l, z_l-1), or (x_0, w) at the bottom. The context is (z_l+1, x_l+1), or the
document at the top. So every layer is LDA, given the others, and one kernel sweeps each in turn.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy.special import gammaln
from torch import Tensor

from dpyseg.guides.base import prior_concentration
from dpyseg.models.isolation import isolated
from dpyseg.models.tracing.rlda import topics_of
from dpyseg.models.tracing.structure import Program
from dpyseg.preprocessing.checks import check_count, check_seed
from dpyseg.preprocessing.compiling import compiled
from dpyseg.preprocessing.corpus import Corpus
from dpyseg.preprocessing.exclusion import public

MOST_TOKENS = 10**8
SETTLING_SWEEPS = 8
BLOCK = 8  # topics whose weights are summed together, so that a draw scans few


@compiled(inline="always")
def _weight(in_context: float, with_symbol: float, in_all: float) -> float:
    return in_context * with_symbol / in_all


@compiled(fastmath=True, error_model="numpy")
def _sweep(
    contexts: np.ndarray,
    symbols: np.ndarray,
    topics: np.ndarray,
    by_context: np.ndarray,
    by_symbol: np.ndarray,
    rng: np.random.Generator,
) -> None:
    """Draw each token's topic in turn. The tables hold counts plus priors, and are kept so.

    Between tokens of the same context and symbol, only the weights of two topics change.
    """
    count = by_symbol.shape[1]
    totals = by_symbol.sum(0)
    blocks = np.zeros(-(-count // BLOCK))
    weights = np.zeros(len(blocks) * BLOCK)
    token = 0
    while token < len(topics):
        here, what = contexts[token], symbols[token]
        context, symbol = by_context[here], by_symbol[what]
        for each in range(count):
            weights[each] = _weight(context[each], symbol[each], totals[each])
        total = 0.0
        for block in range(len(blocks)):
            part = 0.0
            for offset in range(BLOCK):
                part += weights[np.uint64(block * BLOCK + offset)]
            blocks[block] = part
            total += part
        while token < len(topics) and contexts[token] == here and symbols[token] == what:
            old = np.uint64(topics[token])
            stay = _weight(context[old] - 1, symbol[old] - 1, totals[old] - 1)
            others = total - weights[old]
            target = (others + stay) * rng.random()
            if target < others:  # most tokens stay, and then nothing needs to be written
                blocks[old // np.uint64(BLOCK)] -= weights[old]
                total, weights[old] = others, 0.0
                topics[token] = new = np.uint64(min(_draw(weights, blocks, target), count - 1))
                for topic, change in ((old, -1.0), (new, 1.0)):
                    context[topic] += change
                    symbol[topic] += change
                    totals[topic] += change
                    gain = _weight(context[topic], symbol[topic], totals[topic]) - weights[topic]
                    weights[topic] += gain
                    blocks[topic // np.uint64(BLOCK)] += gain
                    total += gain
            token += 1


@compiled(inline="always")
def _draw(weights: np.ndarray, blocks: np.ndarray, target: float) -> int:
    """The index at which the running sum passes `target`. Counting beats a branch per entry."""
    block, running, before = 0, 0.0, 0.0
    for number in range(len(blocks) - 1):
        running += blocks[number]
        block += running <= target
        before = running if running <= target else before
    index = block * BLOCK
    for offset in range(BLOCK - 1):
        before += weights[np.uint64(block * BLOCK + offset)]
        index += before <= target
    return index


@compiled()
def _tally(rows: np.ndarray, topics: np.ndarray, table: np.ndarray) -> np.ndarray:
    for token in range(len(topics)):
        table[rows[token], topics[token]] += 1
    return table


def _log_evidence(counted: np.ndarray, prior: np.ndarray) -> float:
    """ln p of ordered draws from Dirichlet-multinomial rows, given counts plus priors."""
    prior = np.broadcast_to(prior, counted.shape)
    rows = gammaln(prior.sum(1)) - gammaln(counted.sum(1))
    moved = counted > prior + 0.5
    return float(rows.sum() + (gammaln(counted[moved]) - gammaln(prior[moved])).sum())


class GibbsSampler:
    """The state of one chain. `topics[l]` holds each token's topic at layer l."""

    def __init__(self, model: Program, corpus: Corpus, seed: int = 0) -> None:
        check_seed(seed)
        with isolated():
            structure = topics_of(model, corpus)
        if (
            structure is None
            or structure.fallback_reasons
            or any(s.observed for s in structure.layers)
        ):
            raise ValueError("Gibbs sampling needs RLDA, with nothing changed but its priors")
        counts = corpus.counts.flatten(1).cpu().numpy()
        if counts.sum(dtype=float) > MOST_TOKENS:
            raise ValueError(
                f"Gibbs sampling takes up to {MOST_TOKENS:,} tokens: use fewer, or SVI"
            )
        self.names = [site.name for site in structure.layers]
        self.priors = [prior_concentration(s).cpu().double().numpy() for s in structure.layers]
        alpha = prior_concentration(structure.mixtures).cpu().double().numpy()
        self.alpha = np.broadcast_to(alpha, (len(counts), alpha.shape[-1]))
        self.rng = np.random.default_rng(seed)

        cells = np.nonzero(counts)
        self.documents, rest = (
            np.repeat(c.astype(np.int32), counts[cells].astype(int)) for c in cells
        )
        #: For each layer, each token's position times the topics below; at the bottom, its symbol.
        self.offsets = []
        for number, prior in enumerate(self.priors):
            symbols = len(self.priors[number - 1]) if number else 1
            rest, position = np.divmod(rest, prior.shape[1] // symbols)
            self.offsets.append(position * symbols)
        self.topics = [
            self.rng.integers(len(p), size=len(rest), dtype=np.int32) for p in self.priors
        ]

    def settle(self, params: Mapping[str, Tensor]) -> None:
        """Move to a state that suits the given topics, by sweeping with them as the prior."""
        given = [
            params.get(f"{name}.concentration", torch.empty(0)).detach().cpu().double().numpy()
            for name in self.names
        ]
        if [x.shape for x in given] != [x.shape for x in self.priors]:
            raise ValueError(f"init needs topics of shapes {[x.shape for x in self.priors]}")
        own, self.priors = (
            self.priors,
            [x * max(100 * len(self.documents) / x.sum(), 1) for x in given],
        )
        for _ in range(SETTLING_SWEEPS):
            self.sweep()
        self.priors = own

    def symbols(self, layer: int) -> np.ndarray:
        return self.offsets[layer] + self.topics[layer - 1] if layer else self.offsets[0]

    def by_symbol(self, layer: int) -> np.ndarray:
        """(S_l, T_l): counts plus beta."""
        return _tally(self.symbols(layer), self.topics[layer], self.priors[layer].T.copy())

    def by_context(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """Each token's context, and for each context and topic the counts plus their prior."""
        if layer == len(self.priors) - 1:
            return self.documents, _tally(self.documents, self.topics[layer], self.alpha.copy())
        count, above = len(self.priors[layer]), self.priors[layer + 1]
        contexts = (self.topics[layer + 1] * above.shape[1] + self.offsets[layer + 1]) // count
        return contexts, _tally(contexts, self.topics[layer], above.reshape(-1, count).copy())

    def conditional(self, layer: int, token: int) -> np.ndarray:
        """(T_l,): the distribution from which a sweep would draw this token's topic now."""
        (contexts, by_context), by_symbol = self.by_context(layer), self.by_symbol(layer)
        context, symbol = by_context[contexts[token]], by_symbol[self.symbols(layer)[token]]
        for row in (context, symbol):
            row[self.topics[layer][token]] -= 1
        weights = np.array(list(map(_weight, context, symbol, by_symbol.sum(0), strict=False)))
        return weights / weights.sum()

    def sweep(self) -> float:
        """Draw every topic once, from the top down. Returns the log joint that results."""
        tables = []
        for layer in reversed(range(len(self.priors))):
            (contexts, by_context), by_symbol = self.by_context(layer), self.by_symbol(layer)
            _sweep(
                contexts, self.symbols(layer), self.topics[layer], by_context, by_symbol, self.rng
            )
            tables.append(by_context)
        return self._log_joint([*tables, by_symbol.T])

    def log_joint(self) -> float:
        """ln p(words, positions, topics): the product of equations 10, 21 and 31."""
        tables = [self.by_context(layer)[1] for layer in reversed(range(len(self.priors)))]
        return self._log_joint([*tables, self.by_symbol(0).T])

    def _log_joint(self, tables: list[np.ndarray]) -> float:
        pairs = zip(tables, [self.alpha, *reversed(self.priors)], strict=True)
        return sum(_log_evidence(table.reshape(prior.shape), prior) for table, prior in pairs)

    @property
    def params(self) -> dict[str, Tensor]:
        """The topics' Dirichlet posteriors given this state, named as `RLDAGuide` names them."""
        return {
            f"{name}.concentration": torch.from_numpy(self.by_symbol(layer).T.astype(np.float32))
            for layer, name in enumerate(self.names)
        }


@dataclass(frozen=True, eq=False)
class Chain:
    """The end of a run of the sampler."""

    sampler: GibbsSampler = field(repr=False)  #: which can go on sweeping
    log_joint: list[float] = field(repr=False)  #: after each sweep
    params: dict[str, Tensor] = field(repr=False)  #: which `dpyseg.fit` takes as `init`


@public
def gibbs(
    model: Program,
    corpus: Corpus,
    sweeps: int = 200,
    *,
    init: Mapping[str, Tensor] | None = None,
    callback: Callable[[int, float], None] | None = None,
    seed: int = 0,
) -> Chain:
    """Sample from random topics, or from `init`: the `params` of a fit or of another chain.

    `callback(sweep, log_joint)` is called after each sweep.

    Examples
    --------
    >>> import dpyseg, skimage.data
    >>> corpus = dpyseg.preprocessing.Corpus.of(skimage.data.camera(), documents=10)
    >>> chain = dpyseg.gibbs(dpyseg.models.RLDA((8, 4)), corpus, sweeps=5)
    >>> chain.log_joint[-1] > chain.log_joint[0]
    True
    """
    check_count("sweeps", sweeps, 10**9)
    sampler, trace = GibbsSampler(model, corpus, seed), []
    if init is not None:
        sampler.settle(init)
    for number in range(sweeps):
        trace.append(sampler.sweep())
        if callback:
            callback(number, trace[-1])
    return Chain(sampler, trace, sampler.params)
