"""The data that models observe."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dpyseg.preprocessing.exclusion import exclusive
from dpyseg.preprocessing.graph import Graph
from dpyseg.preprocessing.images.enlarging import (
    CRUMB,
    NO_SEGMENT,
    absorb_crumbs,
    bounds,
    enlarge,
    filled,
    stretch,
)
from dpyseg.preprocessing.vocabulary import Vocabulary


def _real(name: str, value: ArrayLike | Tensor) -> Tensor:
    """As a tensor, unless casting it to floats would drop a mask or an imaginary part."""
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries: fill them, or leave their rows out")
    given = value if isinstance(value, Tensor) else torch.tensor(np.array(value))
    if given.is_complex():
        raise ValueError(f"{name} must be real, not complex")
    return given


@exclusive(keep_no_grad=True)
def whole_counts(name: str, value: ArrayLike | Tensor) -> Tensor:
    """As float32, checked."""
    counts = _real(name, value).float()
    if counts.numel() and counts.min() < 0:
        raise ValueError(f"{name} has negative counts")
    if counts.frac().any():  # true of NaN and infinity too
        raise ValueError(f"{name} must be whole numbers")
    return counts.clone() if counts.is_inference() else counts  # those cannot enter a gradient


@exclusive(keep_no_grad=True)
def finite_values(name: str, value: ArrayLike | Tensor) -> Tensor:
    """As float32 columns, checked."""
    given = _real(name, value)
    values = given.float()
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite, but has NaN or infinite entries")
    if given.dtype != values.dtype and given.ndim and len(given) > 1 and given.numel():
        spread, centre = torch.std_mean(given.double(), 0)
        # Below the lower limit, the column is a constant with rounding errors.
        if ((1e-13 * centre.abs() < spread) & (spread < 1e-6 * centre.abs())).any():
            warnings.warn(
                f"{name} has a column that varies by less than a millionth of its mean, which is "
                "too little for float32: subtract the mean first",
                stacklevel=2,
            )
    values = values[:, None] if values.ndim == 1 else values
    return values.detach().clone() if values.is_inference() or values.requires_grad else values


@dataclass(frozen=True, eq=False)
class Scene:
    """One image: its superpixel graph, and the counts and real values measured in each superpixel.

    Either `counts` or `values` may be left out.
    """

    graph: Graph
    #: For each histogram, (N, V): how often each word occurs in each superpixel.
    counts: Mapping[str, Tensor] = field(default_factory=dict)
    size: tuple[int, int] | None = None  #: height and width of the input, if not the graph's
    rgb: np.ndarray | None = None  #: the pixels, at the graph's size
    #: At the input's size, False where there is no segment. The graph spans its bounds.
    mask: np.ndarray | None = None
    #: By name, (N, D) real numbers, such as the mean of each spectral band.
    values: Mapping[str, Tensor] = field(default_factory=dict)
    #: (N,): False for superpixels whose counts and values are held out, and so not observed.
    visible: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not (self.counts or self.values):
            raise ValueError("a scene needs at least one histogram in counts, or some values")
        for name in self.counts.keys() & self.values.keys():
            raise ValueError(f"{name!r} names both counts and values")
        for kind, convert in (("counts", whole_counts), ("values", finite_values)):
            given = getattr(self, kind).items()
            checked = {name: self._rows(f"{kind}[{name!r}]", x, convert) for name, x in given}
            object.__setattr__(self, kind, checked)
        if self.visible is not None:
            object.__setattr__(self, "visible", np.array(self.visible, bool))
            if self.visible.shape != (len(self),):
                raise ValueError(
                    f"visible needs an entry for each of {len(self)} superpixels, "
                    f"not shape {self.visible.shape}"
                )

    def __len__(self) -> int:
        return len(self.graph)

    def __repr__(self) -> str:
        parts = [f"{name}: {x.shape[1]} words" for name, x in self.counts.items()]
        parts += [f"{name}: {x.shape[1]} values" for name, x in self.values.items()]
        return f"Scene({len(self)} superpixels, {', '.join(parts)})"

    @property
    def measurements(self) -> dict[str, Tensor]:
        """The counts and the values together."""
        return {**self.counts, **self.values}

    def kind_of(self, name: str) -> str:
        """Whether a name is one of "counts" or of "values"."""
        return "counts" if name in self.counts else "values"

    @property
    def device(self) -> torch.device:
        return next(iter(self.measurements.values())).device

    @property
    def input_size(self) -> tuple[int, ...]:
        """The height and width of the input."""
        return self.spanned_size if self.mask is None else self.mask.shape

    def paint(self, ids: np.ndarray, rgb: np.ndarray | None = None) -> np.ndarray:
        """(H, W): one id per superpixel, over its pixels at the input's size.

        Enlarged borders are smooth and, given the input's pixels, follow its edges.
        """
        ids = np.asarray(ids)
        if ids.dtype.kind == "f":
            return self.place(self.graph.spread(ids, 0), 0)
        return self.enlarged(self.graph.spread(ids), rgb)

    def enlarged(self, labels: np.ndarray, rgb: np.ndarray | None = None) -> np.ndarray:
        """As `paint`, for (h, w) ids at the working size."""
        window = bounds(self.mask)
        if labels.shape == self.spanned_size:
            return self._framed(labels, NO_SEGMENT)
        labels = filled(labels, self.graph.index >= 0)
        labels = enlarge(labels, self.spanned_size, None if rgb is None else rgb[window])
        labels = self._framed(labels, NO_SEGMENT)
        if self.mask is not None and labels[window].size > self.graph.index.size:
            absorb_crumbs(labels, CRUMB * labels[window].size / self.graph.index.size)
        return labels

    def place(self, grid: np.ndarray, outside: float) -> np.ndarray:
        """(H, W): a map at the working size, stretched over the input."""
        return self._framed(
            stretch(filled(grid, self.graph.index >= 0), self.spanned_size), outside
        )

    def working_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """(M, 2): where rows and columns of the input lie at the working size, or would."""
        corner = [side.start or 0 for side in bounds(self.mask)]
        halves = 2 * (pixels - corner) + 1
        return halves * self.graph.index.shape // (2 * np.array(self.spanned_size))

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

    def _rows(self, name: str, given: Any, convert: Callable[[str, Any], Tensor]) -> Tensor:
        table = convert(name, given)
        if table.ndim != 2 or len(table) != len(self) or table.shape[1] == 0:
            raise ValueError(
                f"{name} needs a row for each of {len(self)} superpixels "
                f"and one or more columns, not shape {tuple(table.shape)}"
            )
        return table


@dataclass(frozen=True, eq=False)
class Data:
    """One or more scenes that count the same words and measure the same values."""

    scenes: Sequence[Scene]
    #: How the words were counted. None for a user's own counts.
    vocabulary: Vocabulary | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scenes", tuple(self.scenes))
        if not self.scenes:
            raise ValueError("data needs at least one image")
        for kind in ("counts", "values"):
            sizes = [{name: x.shape[1] for name, x in getattr(s, kind).items()} for s in self]
            for number, found in enumerate(sizes):
                if found != sizes[0]:
                    title = "histograms" if kind == "counts" else kind
                    raise ValueError(f"image {number} has the {title} {found}, not {sizes[0]}")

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

    def named_measurements(self) -> list[tuple[str, str, Tensor]]:
        """The counts and values of each image: a name, how messages refer to it, and the table."""
        each = [(n, name, x) for n, s in enumerate(self) for name, x in s.measurements.items()]
        return [(name, f"{name!r} in image {n}", x) for n, name, x in each]

    def with_counts(self, counts: Sequence[Mapping[str, Tensor]]) -> Data:
        """The same images with other counts."""
        scenes = [replace(scene, counts=new) for scene, new in zip(self, counts, strict=True)]
        return replace(self, scenes=scenes)

    def with_measurements(self, tables: Sequence[Mapping[str, Tensor]]) -> Data:
        """The same images with other counts and values, under names that they already have."""
        scenes = []
        for scene, own in zip(self, tables, strict=True):
            counts = {name: x for name, x in own.items() if name in scene.counts}
            values = {name: x for name, x in own.items() if name in scene.values}
            scenes.append(replace(scene, counts=counts, values=values))
        return replace(self, scenes=scenes)

    def to(self, device: str | torch.device) -> Data:
        """The same data with its tables on `device`. Models compute wherever those are."""
        moved = [{name: x.to(device) for name, x in s.measurements.items()} for s in self]
        return self.with_measurements(moved)
