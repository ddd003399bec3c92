"""The data that topic models observe."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dpyseg.preprocessing.checks import check_count, make_plain, plain
from dpyseg.preprocessing.data import whole_counts
from dpyseg.preprocessing.exclusion import exclusive, public
from dpyseg.preprocessing.images.picture import Picture
from dpyseg.preprocessing.images.raster import ImageError
from dpyseg.preprocessing.images.reading import ImageSource
from dpyseg.preprocessing.sift import DenseSIFT

MOST_COUNTS = 2**29  # entries of a sampled corpus: 2 GB


def check_corpus(value: object) -> None:
    if not isinstance(value, Corpus):
        kind = type(value).__name__
        raise TypeError(f"RLDA takes a Corpus, as from Corpus.of(images), not {kind}")


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Documents of word counts, in which each token has a position at every layer."""

    #: (D, X_L, ..., X_0, V): for each document, how often each word lies at each position.
    counts: Tensor
    sift: DenseSIFT | None = None  #: how the words were counted; None for a user's own
    total: int | None = None  #: in a minibatch, the documents of the whole corpus

    def __post_init__(self) -> None:
        make_plain(self)
        counts = whole_counts("counts", self.counts).contiguous()
        if counts.ndim < 2 or counts.numel() == 0:
            shape = tuple(counts.shape)
            raise ValueError(f"counts must be (documents, positions..., words), not {shape}")
        object.__setattr__(self, "counts", counts)

    @classmethod
    def of(
        cls,
        images: ImageSource | Iterable[ImageSource],
        sift: DenseSIFT = DenseSIFT(),
        documents: int = 10_000,
        seed: int = 0,
        on_error: Callable[[ImageError], None] | None = None,
    ) -> Corpus:
        """About so many documents from random places, as many from each image. None is blank."""
        sources = [images] if isinstance(images, ImageSource) else list(images)
        if not sources:
            raise ValueError("a corpus needs at least one image")
        documents = plain(documents)
        check_count("documents", documents, MOST_COUNTS // (128 * sift.span**2))
        rng, parts = np.random.default_rng(seed), []
        shares = np.diff(np.linspace(0, documents, len(sources) + 1).round().astype(int))
        for source, share in ((s, n) for s, n in zip(sources, shares, strict=True) if n):
            try:
                grid = sift.descriptors(Picture.read(source).rgb)
            except ImageError as error:
                if on_error is None:
                    raise
                on_error(error)
                continue
            members, descriptors = sift.members(*grid.shape[:2]), grid.flatten(0, 1)
            with exclusive():
                filled = sift.filled(grid, members)
                parts.append(descriptors[members[rng.permutation(np.flatnonzero(filled))[:share]]])
        if not sum(map(len, parts)):
            raise ValueError("the images are blank or unreadable: they have nothing to learn from")
        return cls(torch.cat(parts), sift)

    def __len__(self) -> int:
        return len(self.counts)

    def __repr__(self) -> str:
        *positions, words = self.counts.shape[1:]
        return f"Corpus({len(self):,} documents, positions {tuple(positions)}, {words} words)"

    @property
    def size(self) -> int:
        """The documents that this stands for."""
        return self.total or len(self)

    def named_measurements(self) -> list[tuple[str, str, Tensor]]:
        """As `Data.named_measurements`. A corpus has one histogram, called "tokens"."""
        return [("tokens", "'tokens'", self.counts)]

    def select(self, index: Tensor | slice) -> Corpus:
        """Some documents, as a corpus of their own."""
        return Corpus(self.counts[index], self.sift)

    def batch(self, index: Tensor | slice) -> Corpus:
        """Some documents, as a minibatch that stands for all."""
        return Corpus(self.counts[index], self.sift, self.size)

    def batches(self, size: int) -> Iterator[Corpus]:
        return (self.batch(slice(first, first + size)) for first in range(0, len(self), size))

    @public
    def split(self, share: float, seed: int = 0) -> tuple[Corpus, Corpus]:
        """The tokens that remain, and a random share that is held out, of every document."""
        counts = self.counts.cpu().numpy().astype(np.int64)
        hidden = torch.from_numpy(np.random.default_rng(seed).binomial(counts, share))
        hidden = hidden.to(self.counts)
        return replace(self, counts=self.counts - hidden), replace(self, counts=hidden)

    def to(self, device: str | torch.device) -> Corpus:
        return replace(self, counts=self.counts.to(device))
