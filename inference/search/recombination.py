"""Taking each image's labels from the run that fits that image best.

Images that share a hyperparameter race together, so the winner may have a poor start for some.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from dpyseg.inference.bounds.trials import Trials
from dpyseg.inference.run import Run
from dpyseg.inference.search.starts import Labelling
from dpyseg.models.tracing.structure import Structure


def recombined(winner: Run, runs: Sequence[Run], structure: Structure) -> Labelling | None:
    """None if the winner is best everywhere, or the images share more than hyperparameters."""
    appearances = sum(len(image.observations) for image in structure.images)
    tied = structure.gradient_sites or len(structure.appearances) < appearances
    if tied or len(structure.images) == 1 or structure.images[0].categories:
        return None
    fits = [_by_image(run, structure) for run in (winner, *(r for r in runs if r is not winner))]
    best = [max(each, key=lambda fit: fit[0])[1] for each in zip(*fits, strict=True)]
    found = Labelling(best)
    return None if found.same_as(Labelling([labels for _, labels in fits[0]])) else found


@torch.no_grad()
def _by_image(run: Run, structure: Structure) -> list[tuple[float, np.ndarray]]:
    """Each image's own part of the ELBO, and its likeliest labels."""
    found = []
    with run.scope():
        centred = run.guide.centred(run.data, structure)
        for image in centred.images:
            alone = replace(centred, images=[image])
            trials = Trials(run.model, run.guide, run.data, alone, local=False, stepping=False)
            evaluation = trials.evaluate({})[0]
            level = evaluation.elbo - evaluation.terms["added sites"]
            found.append((level.item(), evaluation.responsibilities[0].argmax(1).cpu().numpy()))
    return found
