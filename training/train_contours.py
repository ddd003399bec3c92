"""Train the contour network on the `train` split of BSDS500.

    python training/train_contours.py BSDS500_FOLDER

The folder holds `images/train` and `groundTruth/train`. The weights replace the shipped ones
unless `--out` names another file. `--guided` trains the decoder that `--pretrained` uses, on top
of the shipped network; train it again whenever that changes.
"""

import argparse
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.io import loadmat
from torch import Tensor
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

from dpyseg.preprocessing.contours.network import (
    EMBEDDING_STRIDE,
    GUIDE_PATCHES,
    TOKEN_STRIDE,
    ContourNetwork,
    GuidedDecoder,
    save_weights,
    trained,
)
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL, patch_features

CROP = 192
BATCH = 6
POINTS = 192  # pixels per crop whose pairs train the embedding
EMBEDDING_LOSS_WEIGHT = 0.15


@dataclass(frozen=True)
class Example:
    planes: Tensor  # (4, H, W): RGB, and the share of people who drew a boundary within a pixel
    segments: Tensor  # (people, H, W)
    tokens: list[Tensor]  # for the guided decoder, patch features of the image and of its mirror


def load_examples(folder: Path, guided: bool) -> list[Example]:
    examples = []
    for path in sorted((folder / "groundTruth/train").glob("*.mat")):
        people = loadmat(path)["groundTruth"][0]
        lines, segments = (
            torch.from_numpy(np.stack([person[field][0, 0] for person in people]).astype("f4"))
            for field in ("Boundaries", "Segmentation")
        )
        target = F.max_pool2d(lines, 3, stride=1, padding=1).mean(0, keepdim=True)
        pixels = np.array(Image.open(folder / f"images/train/{path.stem}.jpg"))
        rgb = torch.from_numpy(pixels).permute(2, 0, 1) / 255
        tokens = []
        if guided:
            mirrored = patch_features(pixels[:, ::-1], DEFAULT_MODEL, GUIDE_PATCHES).flip(-1)
            tokens = [patch_features(pixels, DEFAULT_MODEL, GUIDE_PATCHES), mirrored]
        examples.append(Example(torch.cat([rgb, target]), segments, tokens))
    if not examples:
        raise SystemExit(f"{folder}: no .mat files in groundTruth/train")
    return examples


def random_grid(height: int, width: int, rng: np.random.Generator) -> Tensor:
    """Sampling positions of a crop that is zoomed, turned and mirrored at random."""
    angle = rng.normal(0, 0.15) if rng.random() < 0.6 else rng.uniform(-math.pi, math.pi)
    cos, sin = math.cos(angle), math.sin(angle)
    zoom = np.exp(rng.uniform(-0.3, 0.4) + rng.normal(0, 0.07, 2)) * [rng.choice([-1, 1]), 1]
    linear = np.array([[cos, -sin], [sin, cos]]) * zoom * CROP / np.array([[width], [height]])
    shift = rng.uniform(-1, 1, 2) * np.clip(1.1 - np.abs(linear).sum(1), 0.1, None)
    affine = torch.tensor(np.column_stack([linear, shift]), dtype=torch.float32)
    return F.affine_grid(affine[None], [1, 1, CROP, CROP], align_corners=False)


def recolour(rgb: Tensor, rng: np.random.Generator) -> Tensor:
    """Vary hue, saturation, white balance, gamma and noise; one crop in 20 turns grey."""
    if rng.random() < 0.2:
        rgb = rgb[rng.permutation(3)]
    gains = torch.tensor(np.exp(rng.normal(0, 0.12) + rng.normal(0, 0.05, 3)), dtype=torch.float32)
    rgb = rgb * gains[:, None, None]
    saturation = 0.0 if rng.random() < 0.05 else rng.uniform(0.65, 1.35)
    rgb = torch.lerp(rgb.mean(0, keepdim=True), rgb, saturation)
    if rng.random() < 0.15:
        rgb = rgb + torch.randn_like(rgb) * rng.uniform(0, 0.03)
    return rgb.clamp(1e-4, 1) ** math.exp(rng.normal(0, 0.18))


def random_crop(example: Example, rng: np.random.Generator) -> tuple[Tensor, ...]:
    """A crop, its contour target, some embedding cells, and how often people group each pair.

    Its patch features follow, if the example has any.
    """
    grid = random_grid(example.planes.shape[1], example.planes.shape[2], rng)
    planes = F.grid_sample(example.planes[None], grid, "bilinear", "reflection", False)[0]
    cells = torch.from_numpy(rng.choice((CROP // EMBEDDING_STRIDE) ** 2, POINTS, replace=False))
    centres = F.avg_pool2d(grid[0].permute(2, 0, 1), EMBEDDING_STRIDE).flatten(1).T[cells]
    ids = F.grid_sample(example.segments[None], centres[None, None], "nearest", "reflection", False)
    together = (ids[0] == ids[0].mT).float().mean(0)
    crop = (recolour(planes[:3], rng), planes[3].clamp(0, 1), cells, together)
    if not example.tokens:
        return crop
    coarse = F.avg_pool2d(grid.permute(0, 3, 1, 2), TOKEN_STRIDE).permute(0, 2, 3, 1)
    tokens = example.tokens[rng.integers(2)][None]
    return (*crop, F.grid_sample(tokens, coarse, "bilinear", "reflection", False)[0])


def batch_loss(
    network: ContourNetwork | GuidedDecoder, crops: list[tuple[Tensor, ...]], bf16: bool
) -> Tensor:
    images, targets, cells, together, *tokens = map(torch.stack, zip(*crops, strict=True))
    images, *tokens = (x.contiguous(memory_format=torch.channels_last) for x in (images, *tokens))
    with torch.autocast("cpu", enabled=bf16):
        outputs = (
            network(trained(ContourNetwork).encode(images), *tokens) if tokens else network(images)
        )
    logits, embedding = (output.float() for output in outputs)
    points = embedding.flatten(2).mT.take_along_dim(cells[..., None], dim=1)
    norms = points.square().sum(-1, keepdim=True)
    distance = (norms + norms.mT - 2 * points @ points.mT).clamp(min=0) + 0.01
    grouping = together * distance - (1 - together) * torch.log(-torch.expm1(-distance))
    contours = F.binary_cross_entropy_with_logits(logits, targets)
    return contours + EMBEDDING_LOSS_WEIGHT * grouping.mean()


def untrained(guided: bool) -> ContourNetwork | GuidedDecoder:
    if guided:  # it begins as the plain decoder
        decoder = GuidedDecoder()
        decoder.load_state_dict(trained(ContourNetwork).state_dict(), strict=False)
        for parameter in decoder.hints.parameters():
            parameter.data.mul_(0.1)
        return decoder
    network = ContourNetwork()
    network.get_parameter("contour.0.bias").data.fill_(
        -3.0
    )  # about one pixel in 20 is on a boundary
    network.embedding.weight.data.mul_(0.3)
    return network


def train(folder: Path, guided: bool, steps: int | None, bf16: bool, out: Path | None) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples, steps = load_examples(folder, guided), steps or (4000 if guided else 16000)
    network = untrained(guided).to(memory_format=torch.channels_last)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.995), use_buffers=True)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, steps, pct_start=0.04)
    progress = trange(1, steps + 1, mininterval=10)
    for step in progress:
        crops = [random_crop(examples[i], rng) for i in rng.choice(len(examples), BATCH)]
        loss = batch_loss(network, crops, bf16)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimiser.step()
        schedule.step()
        average.update_parameters(network)
        progress.set_postfix(loss=loss.item(), refresh=False)
        if step % 500 == 0 or step == steps:
            save_weights(average.module, out or network.weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train the contour network on BSDS500 `train`.")
    parser.add_argument("folder", type=Path, metavar="BSDS500")
    parser.add_argument("--guided", action="store_true")
    parser.add_argument("--steps", type=int, help="default 16,000, or 4,000 with --guided")
    parser.add_argument("--bf16", action="store_true", help="faster where the processor has it")
    parser.add_argument("--out", type=Path)
    train(**vars(parser.parse_args()))
