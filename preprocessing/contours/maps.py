"""What the networks, with their shipped weights, see in an image."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.contours.context import CONTENT_STRIDE, Context, gathered
from dpyseg.preprocessing.contours.network import (
    EMBEDDING_STRIDE,
    TOKEN_STRIDE,
    ContourNetwork,
    GuidedDecoder,
)
from dpyseg.preprocessing.exclusion import exclusive

GUIDE_PATCHES = 782  # about this many of DINOv2's cover an image
#: The numbers by which saved files name their weights. What a released one computes never changes.
#: The first is the `ContourNetwork` alone, and the second adds the `Context`.
NETWORKS = FIRST, LATEST = 1, 2


class Maps(NamedTuple):
    #: (h, w): the predicted share of people who would draw a boundary at each pixel.
    contours: np.ndarray
    #: (h/4, w/4, 12): vectors that lie close together within a segment.
    embedding: np.ndarray
    #: (h/16, w/16, 96): vectors that lie close together for things of one kind, in any image. The
    #: guided decoder has none, since DINOv2's own are at hand, and nor has the first network.
    content: np.ndarray | None = None


@cache
@exclusive()
def trained(kind: type[ContourNetwork | GuidedDecoder | Context]) -> Any:
    """A network with its shipped weights, ready for inference."""
    with torch.random.fork_rng(devices=[]):  # initialising the layers draws random numbers
        network = kind()
    with np.load(kind.weights, allow_pickle=False) as arrays:
        network.load_state_dict({name: torch.from_numpy(arrays[name]) for name in arrays})
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


@exclusive()
@torch.no_grad()
def predict(rgb: np.ndarray, number: int, tokens: Tensor | None = None) -> Maps:
    """The maps of (h, w, 3) uint8 pixels, guided by any (384, rows, columns) patch features."""
    height, width = rgb.shape[:2]
    padded = np.pad(rgb, ((0, -height % 32), (0, -width % 32), (0, 0)), "reflect")
    network = trained(ContourNetwork)
    images = torch.from_numpy(padded)[None].permute(0, 3, 1, 2).float() / 255
    levels, content = network.encode(images), None
    if tokens is not None:  # the patches span the image without its padding
        down, across = (
            torch.arange(TOKEN_STRIDE / 2, wide, TOKEN_STRIDE, dtype=torch.float32) * 2 / own - 1
            for wide, own in zip(padded.shape, (height, width), strict=False)
        )
        grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)
        tokens = F.grid_sample(tokens[None], grid[None], "bilinear", "reflection", False)
        logits, embedding = trained(GuidedDecoder)(levels, tokens)
    elif number == FIRST:
        logits, embedding = network.decode(levels)
    else:
        logits, embedding, content = trained(Context)(levels, gathered(network, images, levels))

    def unpadded(planes: Tensor, stride: int) -> np.ndarray:
        return planes[0, :, : -(-height // stride), : -(-width // stride)].permute(1, 2, 0).numpy()

    return Maps(
        expit(logits[0, :height, :width].numpy()),  # torch's rounding depends on the threads
        unpadded(embedding, EMBEDDING_STRIDE),
        None if content is None else unpadded(content, CONTENT_STRIDE),
    )
