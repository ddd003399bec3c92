"""Train the contour network on the `train` split of BSDS500.

    python training/train_contours.py BSDS500_FOLDER

The folder holds `images/train` and `groundTruth/train`. The weights replace the shipped ones
unless `--out` names another file. `--guided` trains the decoder that `--pretrained` uses, on top
of the shipped network; train it, and the context, again whenever that changes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from crops import Batch, Changes, Example, Targets, labelled_examples, random_batch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import trange

from dpyseg.preprocessing.contours.maps import GUIDE_PATCHES, trained
from dpyseg.preprocessing.contours.network import ContourNetwork, GuidedDecoder
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL, patch_features

CROP = 192
BATCH = 6
EMBEDDING_LOSS_WEIGHT = 0.15


def with_tokens(example: Example) -> Example:
    """With the patch features of the image, and those of its mirror image."""
    plain, mirrored = (
        patch_features(example.pixels[:, ::step], DEFAULT_MODEL, GUIDE_PATCHES) for step in (1, -1)
    )
    return replace(example, tokens=(plain, mirrored.flip(-1)))


def distances(embedding: Tensor, cells: Tensor) -> Tensor:
    """(B, POINTS, POINTS): squared, between some cells of an embedding."""
    points = embedding.flatten(2).mT.take_along_dim(cells[..., None], dim=1)
    norms = points.square().sum(-1, keepdim=True)
    return (norms + norms.mT - 2 * points @ points.mT).clamp(min=0) + 0.01


def label_loss(logits: Tensor, embedding: Tensor, targets: Targets) -> Tensor:
    apart, together = distances(embedding, targets.cells), targets.together
    grouping = together * apart - (1 - together) * torch.log(-torch.expm1(-apart))
    contours = F.binary_cross_entropy_with_logits(logits, targets.contours)
    return contours + EMBEDDING_LOSS_WEIGHT * grouping.mean()


def batch_loss(network: ContourNetwork | GuidedDecoder, batch: Batch, bf16: bool) -> Tensor:
    with torch.autocast("cpu", enabled=bf16):
        if isinstance(network, GuidedDecoder):
            logits, embedding = network(trained(ContourNetwork).encode(batch.images), batch.tokens)
        else:
            logits, embedding = network(batch.images)
    return label_loss(logits.float(), embedding.float(), batch.targets)


def save_weights(network: nn.Module, path: Path) -> None:
    """Write plain arrays, with the convolution kernels in half precision."""
    state = network.state_dict().items()
    arrays = {name: (value.half() if value.ndim == 4 else value).numpy() for name, value in state}
    np.savez_compressed(path, **arrays)


def as_the_plain_decoder(decoder: GuidedDecoder) -> GuidedDecoder:
    """Let a guided decoder begin by all but ignoring its guide."""
    decoder.load_state_dict(trained(ContourNetwork).state_dict(), strict=False)
    for parameter in decoder.hints.parameters():
        parameter.data.mul_(0.1)
    return decoder


def untrained(guided: bool) -> ContourNetwork | GuidedDecoder:
    if guided:
        return as_the_plain_decoder(GuidedDecoder())
    network = ContourNetwork()
    network.get_parameter("contour.0.bias").data.fill_(-3.0)  # one pixel in 20 is on a boundary
    network.embedding.weight.data.mul_(0.3)
    return network


def train(folder: Path, guided: bool, steps: int | None, bf16: bool, out: Path | None) -> None:
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    examples, steps = labelled_examples(folder), steps or (4000 if guided else 16000)
    examples = [with_tokens(example) if guided else example for example in examples]
    network = untrained(guided).to(memory_format=torch.channels_last)
    average = AveragedModel(network, multi_avg_fn=get_ema_multi_avg_fn(0.995), use_buffers=True)
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 4e-3, steps, pct_start=0.04)
    progress = trange(1, steps + 1, mininterval=10)
    for step in progress:
        chosen = [examples[number] for number in rng.choice(len(examples), BATCH)]
        loss = batch_loss(network, random_batch(chosen, CROP, Changes(), rng), bf16)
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
