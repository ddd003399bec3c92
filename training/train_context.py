"""Train the context network, which stands in for DINOv2, on top of the shipped contour network.

    python training/train_context.py BSDS500_FOLDER UNLABELLED_FOLDER --cache FOLDER

The second folder holds any JPEG photographs. The shipped weights saw those of Caltech-101. The
context first learns only to imitate DINOv2-small's features. It then also guides a decoder of
contours, which learns from the labels of BSDS500's `train` split and, on the other images, from the
shipped guided decoder. Only the context is kept.
"""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from crops import Changes, Example, Targets, labelled_examples, random_batch, random_cells
from muon import Muon
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from tqdm import tqdm
from train_contours import as_the_plain_decoder, distances, label_loss, save_weights

from dpyseg.preprocessing.contours.context import CONTENT_SIZE, FREE_SIZE, Context, gathered
from dpyseg.preprocessing.contours.maps import trained
from dpyseg.preprocessing.contours.network import ContourNetwork, GuidedDecoder
from dpyseg.preprocessing.contours.transformer import DEFAULT_MODEL, patch_features

SIDES = (192, 192, 192, 288)  # the larger crops have cells that lie far from any frame
BATCH_PIXELS = 16 * 192**2
#: DINOv2's features were found for the image as it is, and would tell if it had changed much.
CHANGES = Changes(turned=0.08, swapped=0.02)
TRAIN_SHARE = 0.3  # of the crops, which come from BSDS500
MOST_BLANK = 0.15  # of a photograph that is pure white or black. More makes it a cut-out
IMITATION_WEIGHT = 0.08  # beside the loss on the labels


def unlabelled_examples(folder: Path) -> list[Example]:
    examples = []
    for path in sorted(folder.rglob("*.jpg")):
        image = Image.open(path).convert("RGB")
        image.thumbnail((481, 481))
        pixels = np.array(image)
        if np.mean((pixels.min(2) > 245) | (pixels.max(2) < 10)) <= MOST_BLANK:
            examples.append(Example(path, pixels))
    if not examples:
        raise SystemExit(f"{folder}: no photographs")
    return examples


def with_tokens(example: Example, patch_side: int, cache: Path) -> Example:
    file = cache / f"{example.path.parent.name}-{example.path.stem}.npy"
    if not file.exists():
        patches = round(example.pixels[..., 0].size / patch_side**2)
        np.save(file, patch_features(example.pixels, DEFAULT_MODEL, patches).half().numpy())
    return replace(example, tokens=(torch.from_numpy(np.load(file)),))


class Pupil(nn.Module):
    """The context, and a decoder of contours that it guides."""

    def __init__(self) -> None:
        super().__init__()
        self.context = Context()
        self.decoder = as_the_plain_decoder(GuidedDecoder(CONTENT_SIZE + FREE_SIZE))
        self.context.late[-1].get_parameter("weight").data.mul_(0.1)
        self.to(memory_format=torch.channels_last)


class Lessons:
    """The losses on random batches."""

    def __init__(self, labelled: list[Example], unlabelled: list[Example], seed: int) -> None:
        self.labelled, self.unlabelled, self.rng = labelled, unlabelled, np.random.default_rng(seed)
        some = [x.tokens[0][:, ::2, ::2].flatten(1) for x in labelled + unlabelled[::4]]
        points = F.normalize(torch.cat(some, 1).float(), dim=0)
        variances, axes = torch.linalg.eigh(points.cov())
        self.centre = points.mean(1)
        self.axes = axes.flip(1)[:, :CONTENT_SIZE] / variances[-CONTENT_SIZE:].sum().sqrt()

    def imitation_loss(self, content: Tensor, tokens: Tensor) -> Tensor:
        """The share of the principal components' variance that the content misses."""
        tokens = F.normalize(F.avg_pool2d(tokens, 2), dim=1).movedim(1, -1)
        return (content.movedim(1, -1) - (tokens - self.centre) @ self.axes).square().sum(-1).mean()

    def imitation(self, pupil: Pupil) -> Tensor:
        images, tokens, _ = self._batch(with_labels=False)
        encoder = trained(ContourNetwork)
        content = pupil.context(gathered(encoder, images, encoder.encode(images)))
        return self.imitation_loss(content[:, :CONTENT_SIZE], tokens)

    def everything(self, pupil: Pupil) -> Tensor:
        images, tokens, targets = self._batch(with_labels=True)
        encoder, known = trained(ContourNetwork), len(targets.cells)
        levels = encoder.encode(images)
        logits, embedding = trained(GuidedDecoder)([x[known:] for x in levels], tokens[known:])
        cells = torch.stack([random_cells(images.shape[-1], self.rng) for _ in logits])
        taught = logits.sigmoid(), cells, torch.exp(-distances(embedding, cells))
        targets = Targets(*map(torch.cat, zip(targets, taught, strict=True)))
        own = pupil.context(gathered(encoder, images, levels))
        logits, embedding = pupil.decoder(levels, F.interpolate(own, None, 2, "bilinear"))
        imitation = self.imitation_loss(own[:, :CONTENT_SIZE], tokens)
        return label_loss(logits, embedding, targets) + IMITATION_WEIGHT * imitation

    def _batch(self, with_labels: bool) -> tuple[Tensor, Tensor, Targets]:
        side = int(self.rng.choice(SIDES))
        count = BATCH_PIXELS // side**2
        known = round(TRAIN_SHARE * count)
        own = [self.labelled[n] for n in self.rng.choice(len(self.labelled), known)]
        own = own if with_labels else [replace(example, contours=None) for example in own]
        others = [self.unlabelled[n] for n in self.rng.choice(len(self.unlabelled), count - known)]
        return random_batch(own + others, side, CHANGES, self.rng)


def descend(
    pupil: Pupil,
    loss: Callable[[Pupil], Tensor],
    progress: Iterable[float],
    rates: tuple[float, float],
) -> Pupil:
    """Take a step for each value of `progress`, which rises to 1. Returns the weights' average.

    The learning rate goes from the first of the `rates` to the second.
    """
    kernels = [x for x in pupil.parameters() if x.ndim == 4 and min(x.shape[:2]) >= 16]
    others = [x for x in pupil.parameters() if not any(x is kernel for kernel in kernels)]
    muon, adam = Muon(kernels, 0.1), torch.optim.AdamW(others, betas=(0.9, 0.99), fused=True)
    average = AveragedModel(pupil, multi_avg_fn=get_ema_multi_avg_fn(0.98), use_buffers=True)
    for share in progress:
        pupil.zero_grad()
        loss(pupil).backward()
        torch.nn.utils.clip_grad_norm_(pupil.parameters(), 0.5)
        rate = float(np.interp(share, [0, 0.02, 1], [0, *rates]))
        adam.param_groups[0]["lr"] = rate
        adam.step()
        muon.step(rate)
        average.update_parameters(pupil)
    pupil.load_state_dict(average.module.state_dict())
    return pupil


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bsds500", type=Path, help="the folder with images/ and groundTruth/")
    parser.add_argument("unlabelled", type=Path)
    parser.add_argument("--cache", type=Path, required=True, help="for DINOv2's features")
    parser.add_argument("--steps", type=int, nargs=2, default=(1200, 1500), help="of each stage")
    parser.add_argument("--out", type=Path, default=Context.weights)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    lessons = Lessons(
        [with_tokens(x, 14, options.cache) for x in tqdm(labelled_examples(options.bsds500))],
        [with_tokens(x, 16, options.cache) for x in tqdm(unlabelled_examples(options.unlabelled))],
        seed=0,
    )
    first, second = (tqdm(np.linspace(0, 1, n).tolist(), mininterval=10) for n in options.steps)
    pupil = descend(Pupil(), lessons.imitation, first, (4e-3, 1.5e-3))
    save_weights(descend(pupil, lessons.everything, second, (2e-3, 0)).context, options.out)


if __name__ == "__main__":
    main()
