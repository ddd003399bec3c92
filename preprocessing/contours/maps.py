"""What the networks, with their shipped weights, see in an image."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional as F

from dpyseg.preprocessing.contours.context import CONTENT_SIZE, CONTENT_STRIDE, Context, gathered
from dpyseg.preprocessing.contours.network import (
    EMBEDDING_STRIDE,
    TOKEN_STRIDE,
    ContourNetwork,
    GuidedDecoder,
)
from dpyseg.preprocessing.exclusion import exclusive

GUIDE_PATCHES = 782  # about this many of DINOv2's cover an image
#: The number by which saved files name the weights that their words belong to. Other weights for
#: any of these networks need another number, and the old ones must stay for the old files.
WEIGHTS = 1


class Maps(NamedTuple):
    #: (h, w): the predicted share of people who would draw a boundary at each pixel.
    contours: np.ndarray
    #: (h/4, w/4, 12): vectors that lie close together within a segment.
    embedding: np.ndarray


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
def predict(rgb: np.ndarray, tokens: Tensor | None = None) -> Maps:
    """The maps of (h, w, 3) uint8 pixels, guided by any (384, rows, columns) patch features."""
    (height, width), images, network = rgb.shape[:2], _padded(rgb), trained(ContourNetwork)
    levels = network.encode(images)
    if tokens is None:
        logits, embedding = network.decode(levels)
    else:  # the patches span the image without its padding
        down, across = (
            torch.arange(TOKEN_STRIDE / 2, wide, TOKEN_STRIDE, dtype=torch.float32) * 2 / own - 1
            for wide, own in zip(images.shape[2:], (height, width), strict=True)
        )
        grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)
        tokens = F.grid_sample(tokens[None], grid[None], "bilinear", "reflection", False)
        logits, embedding = trained(GuidedDecoder)(levels, tokens)
    return Maps(
        expit(logits[0, :height, :width].numpy()),  # torch's rounding depends on the threads
        _unpadded(embedding, rgb, EMBEDDING_STRIDE).permute(1, 2, 0).numpy(),
    )


@exclusive()
@torch.no_grad()
def content(rgb: np.ndarray) -> Tensor:
    """(96, h/16, w/16): vectors that lie close together for things of one kind, in any image."""
    images, network = _padded(rgb), trained(ContourNetwork)
    features = gathered(network, images, network.encode(images))
    return _unpadded(trained(Context)(features), rgb, CONTENT_STRIDE)[:CONTENT_SIZE]


def _padded(rgb: np.ndarray) -> Tensor:
    """(1, 3, H, W) from 0 to 1, with sides that the networks can halve five times."""
    padded = np.pad(rgb, ((0, -len(rgb) % 32), (0, -rgb.shape[1] % 32), (0, 0)), "reflect")
    return torch.from_numpy(padded)[None].permute(0, 3, 1, 2).float() / 255


def _unpadded(planes: Tensor, rgb: np.ndarray, stride: int) -> Tensor:
    rows, columns = (-(-side // stride) for side in rgb.shape[:2])
    return planes[0, :, :rows, :columns]
