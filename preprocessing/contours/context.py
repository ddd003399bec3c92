"""A deeper network that stands in for DINOv2. ``training/train_context.py`` makes its weights."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpyseg.preprocessing.contours.network import (
    WIDTHS,
    ContourNetwork,
    Convolution,
    pointwise,
)

CONTENT_STRIDE = 16
CONTENT_SIZE = 96  # the outputs that imitate the principal components of DINOv2's patch features
FREE_SIZE = 32  # those that serve only the decoder that training adds
NEAR, FAR = 192, 256  # channels at strides 16 and 32


class Block(nn.Sequential):
    """Looks around within each channel, and then mixes the channels, as in ConvNeXt."""

    def __init__(self, width: int, reach: int) -> None:
        super().__init__(
            Convolution(width, width, 2 * reach + 1, padding=reach, groups=width, bias=False),
            nn.BatchNorm2d(width),
            pointwise(width, 2 * width),
            nn.ReLU(inplace=True),
            pointwise(2 * width, width),
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


def _doubled(planes: Tensor) -> Tensor:
    return F.interpolate(planes, scale_factor=2, mode="bilinear")


def gathered(network: ContourNetwork, images: Tensor, levels: list[Tensor]) -> Tensor:
    """At stride 16: the images' levels, those of the images at half the size, and their colours."""
    halved = F.avg_pool2d(images, 2)
    smaller = network.encode(halved, depth=4)
    parts = [
        F.pixel_unshuffle(F.avg_pool2d(halved, 2), 4),
        F.avg_pool2d(levels[0], 8),
        F.avg_pool2d(levels[1], 4),
        F.pixel_unshuffle(levels[2], 2),
        levels[3],
        _doubled(levels[4]),
        smaller[2],
        _doubled(smaller[3]),
    ]
    return torch.cat([part.permute(0, 2, 3, 1) for part in parts], 3).permute(0, 3, 1, 2)


class Context(nn.Module):
    """Says what things are from the small network's features."""

    weights = Path(__file__).with_name("context_weights.npz")

    def __init__(self) -> None:
        super().__init__()
        inputs = 3 * 4**2 + sum(WIDTHS) + 4 * WIDTHS[2] + WIDTHS[3]
        self.early = nn.Sequential(
            nn.BatchNorm2d(inputs), pointwise(inputs, NEAR), Block(NEAR, 1), Block(NEAR, 2)
        )
        self.far = nn.Sequential(
            Convolution(NEAR, FAR, 2, stride=2),
            *(Block(FAR, 1) for _ in range(4)),
            pointwise(FAR, NEAR),
        )
        self.late = nn.Sequential(
            Block(NEAR, 2),
            Block(NEAR, 1),
            Block(NEAR, 1),
            nn.BatchNorm2d(NEAR),
            pointwise(NEAR, CONTENT_SIZE + FREE_SIZE),
        )

    def forward(self, features: Tensor) -> Tensor:
        """(B, 128, H/16, W/16), from `gathered` features. The content comes first."""
        features = self.early(features)
        return self.late(features + _doubled(self.far(features)))
