"""The small U-Net that finds contours. ``training/train_contours.py`` makes its weights."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTHS = (16, 32, 56, 80, 96)  # channels at strides 2, 4, 8, 16 and 32
EMBEDDING_STRIDE = 4
EMBEDDING_SIZE = 12
TOKEN_STRIDE = 8
TOKEN_SIZE = 384


class Convolution(nn.Conv2d):
    """Rounds alike on any number of threads, since a fit can magnify a contour's last digit.

    Torch would leave oneDNN for a routine that does not, on small inputs and on one thread.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.training or not (input.is_cpu and torch.backends.mkldnn.is_available()):
            return super().forward(input)
        layout: Any = self.padding, self.stride, self.dilation, self.groups
        return torch.mkldnn_convolution(input, self.weight, self.bias, *layout)


def pointwise(inputs: int, outputs: int) -> Convolution:
    return Convolution(inputs, outputs, 1)


def _unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    # A 4x4 kernel keeps a strided output centred on its inputs, as upsampling assumes.
    convolution = Convolution(inputs, outputs, 2 + stride, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Decoder(nn.Module):
    """From features at five strides to contour logits (B, H, W) and an embedding (B, 12, H/4, W/4).

    Two pixels at squared distance d in the embedding share a segment with probability exp(-d).
    """

    def __init__(self) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(pointwise(coarse, fine) for fine, coarse in pairwise(WIDTHS))
        self.merge = nn.ModuleList(_unit(width, width) for width in WIDTHS[:-1])
        self.contour = nn.Sequential(pointwise(WIDTHS[0], 4), nn.PixelShuffle(2))
        self.embedding = pointwise(WIDTHS[1], EMBEDDING_SIZE)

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

    def encode(self, images: Tensor, depth: int = len(WIDTHS)) -> list[Tensor]:
        """The first levels of (B, 3, H, W) RGB in [0, 1], with H and W multiples of 2 ** depth."""
        features = (images - 0.45) * 4
        levels = []
        for enter, refine in list(zip(self.enter, self.refine, strict=True))[:depth]:
            features = enter(features)
            features = features + refine(features)
            levels.append(features)
        return levels

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.decode(self.encode(images))


class GuidedDecoder(Decoder):
    """A second decoder for the same encoder, which also sees DINOv2-small's patch features."""

    weights = Path(__file__).with_name("guided_weights.npz")

    def __init__(self, token_size: int = TOKEN_SIZE) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Dropout2d(0.15), pointwise(token_size, 60))
        self.read = _unit(64, WIDTHS[2])
        self.hints = nn.ModuleList(pointwise(WIDTHS[2], width) for width in WIDTHS[1:4])

    def forward(self, levels: list[Tensor], tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Decode the encoder's levels, given (B, D, H/8, W/8) patch features."""
        tokens = F.normalize(tokens, dim=1)
        # How fast the features change means the same for any object, seen in training or not.
        likeness = []
        for r in (1, 2):
            padded = F.pad(tokens, (r, r, r, r), "replicate")
            likeness.append((padded[..., 2 * r :, r:-r] * padded[..., : -2 * r, r:-r]).sum(1))
            likeness.append((padded[..., r:-r, 2 * r :] * padded[..., r:-r, : -2 * r]).sum(1))
        content = self.project(tokens * tokens.shape[1] ** 0.5)
        change = 1 - torch.stack(likeness, 1)
        read = self.read(torch.cat([content, 8 * change], 1))
        levels = list(levels)
        for level, hint in enumerate(self.hints, 1):
            size = levels[level].shape[2:]
            levels[level] = levels[level] + F.interpolate(hint(read), size, mode="bilinear")
        return self.decode(levels)
