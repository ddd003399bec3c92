"""The data that models observe."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import NO_SEGMENT, bounds, enlarge, filled, stretch
from dpyseg.preprocessing.vocabulary import Vocabulary


@exclusive(keep_no_grad=True)
def whole_counts(name: str, value: ArrayLike | Tensor) -> Tensor:
    """As float32, checked."""
    counts = (value if isinstance(value, Tensor) else torch.tensor(np.array(value))).float()
    if counts.numel() and counts.min() < 0:
        raise ValueError(f"{name} has negative counts")
    if counts.frac().any():  # true of NaN and infinity too
        raise ValueError(f"{name} must be whole numbers")
    return counts.clone() if counts.is_inference() else counts  # those cannot enter a gradient


@dataclass(frozen=True, eq=False)
class Scene:
    """One image: its superpixel graph, and an (N, V) matrix of word counts per histogram."""

    graph: Graph
    counts: Mapping[str, Tensor]
    size: tuple[int, int] | None = None  #: height and width of the input, if not the graph's
    rgb: np.ndarray | None = None  #: the pixels, at the graph's size
    #: At the input's size, False where there is no segment. The graph spans its bounds.
    mask: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not self.counts:
            raise ValueError("counts must hold at least one histogram")
        checked = {name: self._checked(name, value) for name, value in self.counts.items()}
        object.__setattr__(self, "counts", checked)

    def __len__(self) -> int:
        return len(self.graph)

    def __repr__(self) -> str:
        words = ", ".join(f"{name}: {x.shape[1]} words" for name, x in self.counts.items())
        return f"Scene({len(self)} superpixels, {words})"

    @property
    def device(self) -> torch.device:
        return next(iter(self.counts.values())).device

    @property
    def input_size(self) -> tuple[int, ...]:
        """The height and width of the input."""
        return self.spanned_size if self.mask is None else self.mask.shape

    def paint(self, ids: np.ndarray, rgb: np.ndarray | None = None) -> np.ndarray:
        """(H, W): one id per superpixel, over its pixels at the input's size.

        Enlarged borders are smooth and, given the input's pixels, follow its edges.
        """
        ids, window = np.asarray(ids), bounds(self.mask)
        if ids.dtype.kind == "f":
            return self.place(self.graph.spread(ids, 0), 0)
        labels = self.graph.spread(ids)
        if labels.shape != self.spanned_size:
            labels = filled(labels, self.graph.index >= 0)
            labels = enlarge(labels, self.spanned_size, None if rgb is None else rgb[window])
        return self._framed(labels, NO_SEGMENT)

    def place(self, grid: np.ndarray, outside: float) -> np.ndarray:
        """(H, W): a map at the working size, stretched over the input."""
        return self._framed(
            stretch(filled(grid, self.graph.index >= 0), self.spanned_size), outside
        )

    @property
    def spanned_size(self) -> tuple[int, ...]:
        """The height and width of the part of the input that the graph spans."""
        if self.mask is None:
            return self.size or self.graph.index.shape
        return self.mask[bounds(self.mask)].shape

    def _framed(self, grid: np.ndarray, outside: float) -> np.ndarray:
        if self.mask is None:
            return grid
        whole, window = np.full(self.mask.shape, outside, grid.dtype), bounds(self.mask)
        np.copyto(whole[window], grid, where=self.mask[window])
        return whole

    def _checked(self, name: str, value: ArrayLike | Tensor) -> Tensor:
        counts = whole_counts(f"counts[{name!r}]", value)
        if counts.ndim != 2 or len(counts) != len(self) or counts.shape[1] == 0:
            raise ValueError(
                f"counts[{name!r}] needs a row for each of {len(self)} superpixels "
                f"and a column per word, not shape {tuple(counts.shape)}"
            )
        return counts


@dataclass(frozen=True, eq=False)
class Data:
    """One or more scenes whose histograms count the same words."""

    scenes: Sequence[Scene]
    #: How the words were counted. None for a user's own counts.
    vocabulary: Vocabulary | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scenes", tuple(self.scenes))
        if not self.scenes:
            raise ValueError("data needs at least one image")
        words = [{name: x.shape[1] for name, x in scene.counts.items()} for scene in self]
        for number, found in enumerate(words):
            if found != words[0]:
                raise ValueError(f"image {number} has the histograms {found}, not {words[0]}")

    def __len__(self) -> int:
        return len(self.scenes)

    def __iter__(self) -> Iterator[Scene]:
        return iter(self.scenes)

    def __getitem__(self, number: int) -> Scene:
        return self.scenes[number]

    @property
    def size(self) -> int:
        """The superpixels of all images."""
        return sum(map(len, self))

    def named_counts(self) -> list[tuple[str, str, Tensor]]:
        """For each histogram of each image: its name, how messages refer to it, and its counts."""
        each = [(n, name, x) for n, scene in enumerate(self) for name, x in scene.counts.items()]
        return [(name, f"{name!r} in image {n}", x) for n, name, x in each]

    def with_counts(self, counts: Sequence[Mapping[str, Tensor]]) -> "Data":
        """The same images with other counts."""
        scenes = [replace(scene, counts=new) for scene, new in zip(self, counts, strict=True)]
        return replace(self, scenes=scenes)

    def to(self, device: str | torch.device) -> "Data":
        """The same data with its counts on `device`. Models compute wherever the counts are."""
        return self.with_counts([{k: x.to(device) for k, x in s.counts.items()} for s in self])
