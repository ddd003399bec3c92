"""Pictures of topics, as strokes along the edges that they expect."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dpyseg.guides.base import dirichlet_mean
from dpyseg.models.rlda import expansions
from dpyseg.preprocessing import DenseSIFT
from dpyseg.preprocessing.sift import CELLS, ORIENTATIONS

ZOOM = 3


def glyphs(sift: DenseSIFT, layers: Sequence[Tensor], chosen: Tensor) -> np.ndarray:
    """(chosen, side, side), from 0 to 1: topics of the last of some layers, over their pixels."""
    means = [dirichlet_mean(layer) for layer in layers]
    words = expansions([*means[:-1], means[-1][chosen]])[-1].cpu()
    own = DenseSIFT(sift.groups[: len(layers) - 1], sift.cell, sift.stride)
    descriptors, cells = own.members(own.span, own.span).flatten(), torch.arange(CELLS**2)
    rows, columns = (
        (own.stride * d[:, None] + own.cell * c + own.cell // 2).flatten() * ZOOM
        for d, c in (
            (descriptors // own.span, cells // CELLS),
            (descriptors % own.span, cells % CELLS),
        )
    )
    side = ZOOM * ((own.span - 1) * own.stride + CELLS * own.cell)
    # Opposite gradients lie along one edge. What all directions share would only blur the picture.
    edges = words.view(len(words), -1, 2, ORIENTATIONS // 2).sum(2)
    edges = (edges - edges.mean(-1, keepdim=True)).clamp(min=0).mT
    impulses = edges.new_zeros(*edges.shape[:2], side**2)
    impulses.index_add_(2, rows * side + columns, edges)
    strokes = _strokes(ZOOM * own.cell // 2)
    pictures = F.conv2d(impulses.unflatten(2, (side, side)), strokes[None], padding="same")[:, 0]
    return (pictures / pictures.amax((1, 2), keepdim=True).clamp(min=1e-12)).numpy()


def _strokes(radius: int) -> Tensor:
    down, right = torch.from_numpy(np.mgrid[-radius : radius + 1, -radius : radius + 1]).float()
    angles = torch.arange(ORIENTATIONS // 2).float()[:, None, None] * (2 * torch.pi / ORIENTATIONS)
    across = right * angles.cos() + down * angles.sin()
    return torch.exp(-(across**2)) * (down**2 + right**2 <= radius**2)
