"""Dense SIFT as word counts: the data of recursive LDA."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.checks import check_count, make_plain
from dpyseg.preprocessing.exclusion import public
from dpyseg.preprocessing.filters import brightness

ORIENTATIONS = 8  # V, the words
CELLS = 4  # along each side of a descriptor
FULL_CONTRAST = 0.06  # a descriptor whose norm is below this gets fewer tokens
MOST_DESCRIPTORS = 256  # in a document


@dataclass(frozen=True)
class DenseSIFT:
    """Gradient orientations, counted in the 4×4 cells of patches, and grouped into documents.

    A document is a descriptor, a grid of descriptors, a grid of such grids, and so on.
    """

    #: The side of the grid at each layer above the first. () makes each descriptor a document.
    groups: tuple[int, ...] = (4,)
    cell: int = 4  #: pixels along a cell, so that a patch is 16×16
    stride: int = 6  #: pixels between descriptors
    tokens: int = 100  #: the count that a descriptor's largest value becomes
    side: int = 300  #: an image with a longer side than this is shrunk to it

    def __post_init__(self) -> None:
        object.__setattr__(self, "groups", tuple(self.groups))
        make_plain(self)
        for name, most in {"cell": 32, "stride": 32, "tokens": 255, "side": 1024}.items():
            check_count(name, getattr(self, name), most)
        for side in self.groups:
            check_count("each of groups", side, 16)
        if self.span**2 > MOST_DESCRIPTORS:
            raise ValueError(
                f"groups {self.groups} put {self.span**2:,} descriptors in a document; "
                f"the limit is {MOST_DESCRIPTORS}"
            )

    @property
    def span(self) -> int:
        """Descriptors along the side of a document."""
        return math.prod(self.groups)

    def check_layers(self, count: int) -> None:
        """Refuse a number of topic layers that does not match `groups`."""
        if count != len(self.groups) + 1:
            raise ValueError("features need one layer more than DenseSIFT has groups")

    @public
    def descriptors(self, rgb: np.ndarray) -> Tensor:
        """(rows, columns, 16, 8) uint8 counts, on a grid that spans the image.

        An image too small for one document is extended by its edge pixels.
        """
        grey = Image.fromarray(brightness(rgb))
        grey.thumbnail((self.side, self.side), Image.Resampling.LANCZOS)
        margins = []
        for length in (grey.height, grey.width):
            count = max(round(length / self.stride), self.span)
            extra = max((count - 1) * self.stride + CELLS * self.cell - length, 0)
            margins.append((extra // 2, extra - extra // 2))
        energy = _orientations(np.pad(gaussian_filter(np.asarray(grey), 0.7), margins, "edge"))
        return _as_counts(self._pooled(energy), self.tokens)

    @public
    def members(self, rows: int, columns: int, step: int = 1) -> Tensor:
        """(D, X_L, ..., X_1): the descriptor numbers of a document at every `step`-th place."""

        def corners(length: int) -> Tensor:
            room = length - self.span
            return torch.linspace(0, room, -(-room // step) + 1).round().long()

        index, pitch = (corners(rows)[:, None] * columns + corners(columns)).flatten(), self.span
        for side in reversed(self.groups):
            pitch //= side
            places = pitch * torch.arange(side)
            index = index[..., None] + (places[:, None] * columns + places).flatten()
        return index

    @public
    def filled(self, descriptors: Tensor, members: Tensor) -> Tensor:
        """(D,): whether each document of `members` has any token."""
        return (descriptors.flatten(2).amax(2) > 0).flatten()[members.view(len(members), -1)].any(1)

    def _pooled(self, energy: Tensor) -> Tensor:
        """Share each pixel's energy between its nearest cells, and cut those into descriptors."""
        reach = self.cell // 2
        offsets = torch.arange(-reach, self.cell + reach) - (self.cell - 1) / 2
        tent = (1 - offsets.abs() / self.cell).to(energy) / self.cell
        unit = math.gcd(self.cell, self.stride)  # cells begin only at multiples of this
        kernel = torch.outer(tent, tent).expand(ORIENTATIONS, 1, -1, -1)
        cells = F.conv2d(energy[None], kernel, stride=unit, padding=reach, groups=ORIENTATIONS)[0]
        gap = self.cell // unit
        for axis in (1, 2):
            cells = cells.unfold(axis, (CELLS - 1) * gap + 1, self.stride // unit)[..., ::gap]
        return cells.permute(1, 2, 3, 4, 0).flatten(2, 3)


def _orientations(grey: np.ndarray) -> Tensor:
    """(8, h, w): each gradient's size, shared between its two nearest directions."""
    down, right = torch.gradient(torch.from_numpy(grey))
    turn = torch.atan2(down, right) * (ORIENTATIONS / (2 * math.pi))
    below, size = turn.floor(), torch.hypot(down, right)
    bins = torch.stack([below, below + 1]).long().bitwise_and_(ORIENTATIONS - 1)  # a fast modulo
    shares = torch.stack([below + 1 - turn, turn - below])
    return size.new_zeros(ORIENTATIONS, *size.shape).scatter_(0, bins, shares * size)


def _as_counts(values: Tensor, tokens: int) -> Tensor:
    norms = torch.linalg.vector_norm(values, dim=(-2, -1), keepdim=True)
    clipped = torch.minimum(values, 0.2 * norms)  # Lowe's guard against a single strong edge
    largest = clipped.amax((-2, -1), keepdim=True).clamp(min=1e-12)
    return (clipped * (tokens * (norms / FULL_CONTRAST).clamp(max=1) / largest)).round().byte()
