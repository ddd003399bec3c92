"""The small U-Net that finds contours. ``training/train_contours.py`` makes its weights."""

from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional as F

from dpyseg.preprocessing.exclusion import exclusive

WIDTHS = (16, 32, 56, 80, 96)  # channels at strides 2, 4, 8, 16 and 32
EMBEDDING_STRIDE = 4
EMBEDDING_SIZE = 12
TOKEN_STRIDE = 8
TOKEN_SIZE = 384
GUIDE_PATCHES = 782  # about this many of DINOv2's cover an image


def _unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    # A 4x4 kernel keeps a strided output centred on its inputs, as upsampling assumes.
    convolution = nn.Conv2d(inputs, outputs, 2 + stride, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _pointwise(inputs: int, outputs: int) -> nn.Conv2d:
    """A 1 x 1 convolution that rounds alike on any number of threads.

    On one thread torch would use another routine, unless there is a dilation, which has no other
    effect here. A fit can magnify the last digit of the contours into another border.
    """
    return nn.Conv2d(inputs, outputs, 1, dilation=2)


class Decoder(nn.Module):
    """From features at five strides to contour logits (B, H, W) and an embedding (B, 12, H/4, W/4).

    Two pixels at squared distance d in the embedding share a segment with probability exp(-d).
    """

    def __init__(self) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(_pointwise(coarse, fine) for fine, coarse in pairwise(WIDTHS))
        self.merge = nn.ModuleList(_unit(width, width) for width in WIDTHS[:-1])
        self.contour = nn.Sequential(_pointwise(WIDTHS[0], 4), nn.PixelShuffle(2))
        self.embedding = _pointwise(WIDTHS[1], EMBEDDING_SIZE)

    def decode(self, levels: list[Tensor]) -> tuple[Tensor, Tensor]:
        levels = list(levels)
        for level in reversed(range(len(self.merge))):
            context = self.narrow[level](levels[level + 1])
            context = F.interpolate(context, scale_factor=2, mode="bilinear")
            levels[level] = self.merge[level](levels[level] + context)
        return self.contour(levels[0])[:, 0], self.embedding(levels[1])


class ContourNetwork(Decoder):
    """Predicts where people would draw a boundary, and which pixels they would group."""

    weights = Path(__file__).with_name("contour_weights.npz")

    def __init__(self) -> None:
        super().__init__()
        self.enter = nn.ModuleList(
            [_unit(3, WIDTHS[0], stride=2)]
            + [nn.Sequential(nn.AvgPool2d(2), _unit(*widths)) for widths in pairwise(WIDTHS)]
        )
        self.refine = nn.ModuleList(_unit(width, width) for width in WIDTHS)

    def encode(self, images: Tensor) -> list[Tensor]:
        """The features of (B, 3, H, W) RGB in [0, 1], with H and W multiples of 32."""
        features = (images - 0.45) * 4
        levels = []
        for enter, refine in zip(self.enter, self.refine, strict=True):
            features = enter(features)
            features = features + refine(features)
            levels.append(features)
        return levels

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.decode(self.encode(images))


class GuidedDecoder(Decoder):
    """A second decoder for the same encoder, which also sees DINOv2-small's patch features."""

    weights = Path(__file__).with_name("guided_weights.npz")

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Dropout2d(0.15), nn.Conv2d(TOKEN_SIZE, 60, 1))
        self.read = _unit(64, WIDTHS[2])
        self.hints = nn.ModuleList(nn.Conv2d(WIDTHS[2], width, 1) for width in WIDTHS[1:4])

    def forward(self, levels: list[Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Decode the encoder's levels, given (B, 384, H/8, W/8) patch features."""
        tokens = F.normalize(tokens, dim=1)
        # How fast the features change means the same for any object, seen in training or not.
        likeness = []
        for r in (1, 2):
            padded = F.pad(tokens, (r, r, r, r), "replicate")
            likeness.append((padded[..., 2 * r :, r:-r] * padded[..., : -2 * r, r:-r]).sum(1))
            likeness.append((padded[..., r:-r, 2 * r :] * padded[..., r:-r, : -2 * r]).sum(1))
        content, change = self.project(tokens * TOKEN_SIZE**0.5), 1 - torch.stack(likeness, 1)
        read = self.read(torch.cat([content, 8 * change], 1))
        levels = list(levels)
        for level, hint in enumerate(self.hints, 1):
            size = levels[level].shape[2:]
            levels[level] = levels[level] + F.interpolate(hint(read), size, mode="bilinear")
        return self.decode(levels)


def save_weights(network: nn.Module, path: Path) -> None:
    """Write plain arrays, with the convolution kernels in half precision."""
    state = network.state_dict().items()
    arrays = {name: (value.half() if value.ndim == 4 else value).numpy() for name, value in state}
    np.savez_compressed(path, **arrays)


@cache
@exclusive()
def trained(kind: type[ContourNetwork | GuidedDecoder]) -> Any:
    """A network with its shipped weights, ready for inference."""
    with torch.random.fork_rng(devices=[]):  # initialising the layers draws random numbers
        network = kind()
    with np.load(kind.weights, allow_pickle=False) as arrays:
        network.load_state_dict({name: torch.from_numpy(arrays[name]) for name in arrays})
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)


class Maps(NamedTuple):
    #: (h, w): the predicted share of people who would draw a boundary at each pixel.
    contours: np.ndarray
    #: (h/4, w/4, 12): vectors that lie close together within a segment.
    embedding: np.ndarray


@exclusive()
@torch.no_grad()
def predict(rgb: np.ndarray, tokens: Tensor | None = None) -> Maps:
    """The maps of (h, w, 3) uint8 pixels, guided by any (384, rows, columns) patch features."""
    height, width = rgb.shape[:2]
    padded = np.pad(rgb, ((0, -height % 32), (0, -width % 32), (0, 0)), "reflect")
    network = trained(ContourNetwork)
    levels = network.encode(torch.from_numpy(padded)[None].permute(0, 3, 1, 2).float() / 255)
    if tokens is None:
        logits, embedding = network.decode(levels)
    else:  # the patches span the image without its padding
        down, across = (
            torch.arange(TOKEN_STRIDE / 2, wide, TOKEN_STRIDE, dtype=torch.float32) * 2 / own - 1
            for wide, own in zip(padded.shape, (height, width), strict=False)
        )
        grid = torch.stack(torch.meshgrid(across, down, indexing="xy"), -1)
        tokens = F.grid_sample(tokens[None], grid[None], "bilinear", "reflection", False)
        logits, embedding = trained(GuidedDecoder)(levels, tokens)
    rows, columns = -(-height // EMBEDDING_STRIDE), -(-width // EMBEDDING_STRIDE)
    return Maps(
        expit(logits[0, :height, :width].numpy()),  # torch's rounding depends on the threads
        embedding[0, :, :rows, :columns].permute(1, 2, 0).numpy(),
    )
