"""The small U-Net that finds contours. ``training/train_contours.py`` makes its weights."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

WEIGHTS = Path(__file__).with_name("contour_weights.npz")
WIDTHS = (16, 32, 56, 80, 96)  # channels at strides 2, 4, 8, 16 and 32
EMBEDDING_STRIDE = 4
EMBEDDING_SIZE = 12


def _unit(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    # A 4x4 kernel keeps a strided output centred on its inputs, as upsampling assumes.
    convolution = nn.Conv2d(inputs, outputs, 2 + stride, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class ContourNetwork(nn.Module):
    """Predicts where people would draw a boundary, and which pixels they would group."""

    def __init__(self) -> None:
        super().__init__()
        steps = list(zip(WIDTHS, WIDTHS[1:], strict=False))
        self.enter = nn.ModuleList(
            [_unit(3, WIDTHS[0], stride=2)]
            + [nn.Sequential(nn.AvgPool2d(2), _unit(fine, coarse)) for fine, coarse in steps]
        )
        self.refine = nn.ModuleList(_unit(width, width) for width in WIDTHS)
        self.narrow = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for fine, coarse in steps)
        self.merge = nn.ModuleList(_unit(fine, fine) for fine, _ in steps)
        self.contour = nn.Sequential(nn.Conv2d(WIDTHS[0], 4, 1), nn.PixelShuffle(2))
        self.embedding = nn.Conv2d(WIDTHS[1], EMBEDDING_SIZE, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, 3, H, W) RGB in [0, 1], with H and W multiples of 32, to two outputs.

        They are contour logits (B, H, W) and an embedding (B, 12, H/4, W/4), in which two
        pixels at squared distance d share a segment with probability exp(-d).
        """
        features = (images - 0.45) * 4
        levels = []
        for enter, refine in zip(self.enter, self.refine, strict=True):
            features = enter(features)
            features = features + refine(features)
            levels.append(features)
        for level in reversed(range(len(self.merge))):
            context = self.narrow[level](levels[level + 1])
            context = F.interpolate(context, scale_factor=2, mode="bilinear")
            levels[level] = self.merge[level](levels[level] + context)
        return self.contour(levels[0])[:, 0], self.embedding(levels[1])


def save_weights(network: nn.Module, path: Path) -> None:
    """Write plain arrays, with the convolution kernels in half precision."""
    state = network.state_dict().items()
    arrays = {name: (value.half() if value.ndim == 4 else value).numpy() for name, value in state}
    np.savez_compressed(path, allow_pickle=False, **arrays)


@cache
def trained_network(path: Path = WEIGHTS) -> ContourNetwork:
    """The network with its trained weights, ready for inference."""
    with torch.random.fork_rng(devices=[]):  # initialising the layers draws random numbers
        network = ContourNetwork().float()
    with np.load(path, allow_pickle=False) as arrays:
        network.load_state_dict({name: torch.from_numpy(arrays[name]) for name in arrays})
    return network.eval().requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
