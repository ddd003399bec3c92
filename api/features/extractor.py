"""Learned topics, ready to describe new images."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.api.files.archive import write_archive
from dpyseg.api.files.damage import (
    FLOATS,
    POSITIVE,
    Arrays,
    require,
    require_types,
    take,
)
from dpyseg.api.files.declarations import from_json, to_json
from dpyseg.guides.topic_table import TopicTable, geometric_mean
from dpyseg.inference.rlda.svi import ITERATIONS, fed_forward
from dpyseg.preprocessing import DenseSIFT, Feature, Picture
from dpyseg.preprocessing.checks import check_count, check_device, check_positive, make_plain
from dpyseg.preprocessing.exclusion import lazy_property, public
from dpyseg.preprocessing.images.reading import ImageSource
from dpyseg.preprocessing.sift import CELLS, ORIENTATIONS

PYRAMID = (1, 2, 4)
FEEDBACK = 0.1  # the weight of what the layers above expect, in a descriptor's prior
#: Entries of the documents that are worked on at once. A GPU takes a whole image of the usual size.
CHUNK_COUNTS, GPU_CHUNK_COUNTS = 2**20, 2**24


@dataclass(frozen=True, eq=False, repr=False)
class Extractor:
    """Turns images into activations: the expected number of tokens that each topic explains."""

    sift: DenseSIFT
    layers: Sequence[Tensor]  #: the topics' Dirichlet parameters, from the bottom up
    alpha: float
    joint: bool = True  #: False for FLDA, in which a layer never hears from the one above
    step: int = 1  #: descriptors between documents; 2 takes a quarter of the time

    def __post_init__(self) -> None:
        make_plain(self)
        check_count("step", self.step, max(self.sift.span, 4))
        self.sift.check_layers(len(self.layers))
        positions = [CELLS**2, *(side**2 for side in self.sift.groups)]
        symbols = [ORIENTATIONS, *map(len, self.layers)]
        if [x.shape[1] for x in self.layers] != [n * symbols[i] for i, n in enumerate(positions)]:
            raise ValueError(f"these topics do not have the shapes that {self.sift} needs")

    def __repr__(self) -> str:
        digest = hashlib.sha256(b"".join(x.cpu().numpy().tobytes() for x in self.layers))
        settings = f"alpha={self.alpha:g}, joint={self.joint}, step={self.step}"
        return f"Extractor({self.sift}, topics={self.sizes}, {settings}, {digest.hexdigest()[:12]})"

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of topics in each layer."""
        return tuple(map(len, self.layers))

    @public
    def to(self, device: str | torch.device) -> Extractor:
        return replace(self, layers=[layer.to(check_device(device)) for layer in self.layers])

    @public
    def __call__(self, image: ImageSource) -> np.ndarray:
        """(21 sum(sizes),): for each layer, the roots of its largest activations in a pyramid.

        Each layer's part has length 1, or is 0 for a blank image.
        """
        return self.from_descriptors(self._descriptors(image))

    @public
    def from_descriptors(self, descriptors: Tensor) -> np.ndarray:
        """An image's features, given what `sift.descriptors` returns for it.

        So other processes can compute the descriptors, and several extractors can share them.
        """
        shape, span = tuple(descriptors.shape), self.sift.span
        if shape[2:] != (CELLS**2, ORIENTATIONS) or min(shape[:2]) < span:
            raise ValueError(
                f"descriptors must be ({span} or more, {span} or more, 16, 8): {shape}"
            )
        parts = []
        for grid in self._maps(descriptors):
            planes = grid[None].permute(0, 3, 1, 2)  # with a batch axis, pooling is vectorised
            cells = [F.adaptive_max_pool2d(planes, n)[0].flatten(1) for n in PYRAMID]
            parts.append(F.normalize(torch.cat(cells, 1).T.flatten().sqrt(), dim=0))
        return torch.cat(parts).cpu().numpy()

    def transform(self, images: Iterable[ImageSource]) -> np.ndarray:
        """One row of features for each image."""
        rows = [self(image) for image in images]
        return np.array(rows, np.float32).reshape(-1, sum(n**2 for n in PYRAMID) * sum(self.sizes))

    @public
    def activations(self, image: ImageSource) -> list[np.ndarray]:
        """For each layer, (rows, columns, T) on the descriptors' grid, which spans the image."""
        descriptors = self._descriptors(image)
        grids = []
        for number, grid in enumerate(self._maps(descriptors)):
            span = math.prod(self.sift.groups[:number])
            for axis, length in enumerate(descriptors.shape[:2]):  # a group belongs at its middle
                place = (np.arange(length) - (span - 1) / 2) / max(length - span, 1)
                nearest = (place.clip(0, 1) * (grid.shape[axis] - 1) + 0.501).astype(int)
                grid = grid.index_select(axis, torch.from_numpy(nearest).to(grid.device))
            grids.append(grid.cpu().numpy())
        return grids

    def _descriptors(self, image: ImageSource) -> Tensor:
        return self.sift.descriptors(Picture.read(image).rgb)

    @torch.no_grad()
    def _maps(self, grid: Tensor) -> list[Tensor]:
        """Each layer's grid. Where documents overlap, a place gets the mean of their beliefs."""
        (rows, columns), device = grid.shape[:2], self.layers[0].device
        members = self.sift.members(rows, columns, self.step)
        filled = self.sift.filled(grid.cpu(), members)  # a blank document activates nothing
        # The visits are counted on the CPU, since sizes that depend on values stall a GPU.
        sizes = [math.prod(self.sift.groups[:number]) ** 2 for number in range(len(self.layers))]
        visits = [torch.bincount(members.flatten()[::n], minlength=rows * columns) for n in sizes]
        places = [seen.nonzero()[:, 0] for seen in visits]
        heights = [len((own // columns).unique_consecutive()) for own in places]
        places = [own.to(device) for own in places]
        visits = [seen.clamp(min=1)[:, None].to(device) for seen in visits]

        descriptors = grid.to(device).flatten(0, 1).float()
        sums = [layer.new_zeros(rows * columns, len(layer)) for layer in self.layers]
        for part, layers in self._infer(descriptors, members[filled].to(device)):
            for total, size, active in zip(sums, sizes, layers, strict=True):
                total.index_add_(0, part.flatten()[::size], active)
        means = [total.div_(seen) for total, seen in zip(sums, visits, strict=True)]
        if self.joint and len(means) > 1:
            # A document's few top topics blur its descriptors, so each gets a mixture of its own.
            prior = self.alpha + FEEDBACK * means[0]
            means[0] = self._bottom.top_counts(descriptors.flatten(1), prior, ITERATIONS - 1)
        return [
            mean.index_select(0, own).unflatten(0, (height, -1))
            for mean, own, height in zip(means, places, heights, strict=True)
        ]

    def _infer(self, descriptors: Tensor, members: Tensor) -> Iterator[tuple[Tensor, list[Tensor]]]:
        if not len(members):
            return
        most = CHUNK_COUNTS if descriptors.is_cpu else GPU_CHUNK_COUNTS
        size = most // (descriptors[0].numel() * self.sift.span**2)
        if not self.joint:
            bottom = fed_forward(descriptors, self._bottom, self.alpha)
        for part in members.split(size):
            if self.joint:
                documents, (table,) = descriptors.index_select(0, part.flatten()), self._tables
                documents = documents.view(len(part), -1)
                top = table.top_counts(documents, self.alpha, ITERATIONS)
                yield part, table.activations(documents, geometric_mean(top + self.alpha))
            else:
                layers = [bottom[part]]
                for table in self._tables[1:]:
                    layers.append(fed_forward(layers[-1], table, self.alpha))
                yield part, [active.flatten(0, -2) for active in layers]

    @lazy_property
    def _bottom(self) -> TopicTable:
        return TopicTable([geometric_mean(self.layers[0])])

    @lazy_property
    def _tables(self) -> list[TopicTable]:
        means = [geometric_mean(layer) for layer in self.layers]
        return [TopicTable(means)] if self.joint else [TopicTable([mean]) for mean in means]

    def save(self, path: str | os.PathLike) -> None:
        """Write one file, which `dpyseg.load` reads."""
        settings = {"alpha": float(self.alpha), "joint": self.joint, "step": int(self.step)}
        header = {"kind": "extractor", "sift": to_json(self.sift), "settings": settings}
        write_archive(path, header, {f"layers/{n}": x for n, x in enumerate(self.layers)})

    @classmethod
    def from_archive(cls, header: dict[str, Any], arrays: Arrays) -> Extractor:
        settings, names = header["settings"], [f"layers/{n}" for n in range(len(arrays))]
        require_types(settings, {"alpha": float, "joint": bool, "step": int})
        check_positive("alpha", settings["alpha"])
        layers = [take(arrays, name, FLOATS, [None, None], POSITIVE) for name in names]
        require(all(x.size for x in layers), "a layer has no topics")
        tables = [torch.from_numpy(x).float() for x in layers]
        return cls(from_json(header["sift"]), tables, **settings)


def check_layer(extractor: Extractor, layer: int) -> None:
    if not isinstance(extractor, Extractor):
        raise TypeError(f"pass an Extractor, such as fit.extractor, not {type(extractor).__name__}")
    if layer not in range(len(extractor.sizes)):
        raise ValueError(f"layer must be from 0 to {len(extractor.sizes) - 1}")


@dataclass(frozen=True)
class Topics(Feature):
    """A histogram of one layer's topics, for the segmentation models to observe."""

    words: int = field(init=False)
    extractor: Extractor = field()
    layer: int = 0
    shares: ClassVar[bool] = True

    def __post_init__(self) -> None:
        make_plain(self)
        check_layer(self.extractor, self.layer)
        object.__setattr__(self, "words", self.extractor.sizes[self.layer])

    @property
    def name(self) -> str:
        return f"topics{self.layer or ''}"

    def describe(self, picture: Picture) -> np.ndarray:
        active = self.extractor.activations(picture.rgb)[self.layer] + 1e-3  # blank is uniform
        return active / active.sum(-1, keepdims=True)
