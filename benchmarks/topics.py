"""One layer of 128 topics on one thread, beside tomotopy's LDA on the same SIFT tokens."""

import argparse
import warnings
from pathlib import Path
from statistics import median

import numpy as np
import tomotopy
import torch
from shared import print_table, timed

import dpyseg
from dpyseg.analysis.rlda import layers_of, perplexity
from dpyseg.inference.rlda.gibbs import GibbsSampler
from dpyseg.models import RLDA
from dpyseg.preprocessing import Corpus, DenseSIFT

MODEL = RLDA(topics=(128,), concentration=0.1, smoothing=0.1)


def peer_of(corpus: Corpus) -> tomotopy.LDAModel:
    peer = tomotopy.LDAModel(k=128, alpha=MODEL.concentration, eta=MODEL.smoothing, seed=1)
    peer.optim_interval = 0  # both keep the same priors
    words = np.arange(corpus.counts[0].numel()).astype(str)
    for counts in corpus.counts.flatten(1).long().numpy():
        peer.add_doc(words.repeat(counts).tolist())
    peer.train(0, workers=1)
    return peer


def topics_of(peer: tomotopy.LDAModel) -> torch.Tensor:
    order = np.argsort([int(word) for word in peer.used_vocabs])
    counts = [peer.get_topic_word_dist(topic, normalize=False) for topic in range(peer.k)]
    return torch.tensor(np.array(counts)[:, order])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Caltech-101")
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--sweeps", type=int, default=200)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", dpyseg.FitWarning)
    paths, sift = sorted(options.folder.glob("*/*.jpg")), DenseSIFT(groups=())
    corpus = Corpus.of(paths[::20], sift, options.documents)
    halves = Corpus.of(paths[10::20], sift, 1000).split(0.5)
    tokens = corpus.counts.sum().item()

    peer, sampler = peer_of(corpus), GibbsSampler(MODEL, corpus)
    GibbsSampler(MODEL, corpus.select(slice(1))).sweep()  # compiles the kernel
    theirs, ours = zip(
        *(
            (timed(peer.train, 1, workers=1)[1], timed(sampler.sweep)[1])
            for _ in range(options.sweeps)
        ),
        strict=True,
    )
    target = perplexity([topics_of(peer)], MODEL.concentration, *halves)
    own = perplexity(list(sampler.params.values()), MODEL.concentration, *halves)
    for steps in (5, 10, 20, 40, 80, 160, 320, 640):
        fit, seconds = timed(dpyseg.fit, MODEL, corpus, steps=steps, tolerance=1e-9)
        reached = perplexity(*layers_of(fit), *halves)
        if reached <= target:
            break
    print(f"{len(corpus):,} documents, {tokens / 1e6:.1f} million tokens")
    print_table(
        ["Method", "Million tokens a second", "Seconds", "Held-out perplexity"],
        [
            *(
                [
                    f"{name}, {len(t)} sweeps",
                    f"{tokens / median(t) / 1e6:.1f}",
                    f"{sum(t):.1f}",
                    f"{p:.2f}",
                ]
                for name, t, p in (("tomotopy", theirs, target), ("`gibbs`", ours, own))
            ),
            [f"`fit`, {len(fit.history)} steps", "", f"{seconds:.1f}", f"{reached:.2f}"],
        ],
    )


if __name__ == "__main__":
    main()
