"""Programs with added sites and learned settings, and their fits as dpyseg 0.1 saved them.

With that release installed, and `tests` on the path:

    python tests/released/added_sites.py tests/released/added-sites-1
"""

import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pyro
import torch
from planted import halves, painted
from pyro import distributions as dist

import dpyseg
from dpyseg.models import DPY, HPY, Kernel, Learned, PitmanYor

SMALL = DPY(truncation=3, detail=None)


def unused(data):
    pyro.sample("extra", dist.Normal(0.0, 1.0))
    return SMALL(data)


class DrawnSticks(PitmanYor):
    def proportions(self, count, name):
        discount = pyro.sample("discount", dist.Beta(2.0, 3.0))
        concentration = pyro.sample("concentration", dist.Gamma(2.0, 1.0))
        return dist.Beta(1 - discount, concentration + discount * torch.arange(1, count + 1))


def depth(data):
    means = pyro.sample("means", dist.Normal(torch.zeros(3), 2.0).to_event(1))
    drawn = SMALL(data)
    observed = torch.from_numpy(halves(4, 6).ravel()).float()
    with drawn["superpixels"]:
        pyro.sample("depth", dist.Normal(means[drawn["labels"]], 0.5), obs=observed)


def smooth(data):
    labels = SMALL(data)["labels"]
    first, second = torch.from_numpy(data[0].graph.edges).T
    pyro.factor("cuts", -0.2 * (labels[..., first] != labels[..., second]).sum(-1, keepdim=True))


@dataclass(frozen=True)
class DrawnKernel(Kernel):
    def covariance(self, graph):
        centres = torch.from_numpy(graph.centres)
        return (
            -torch.cdist(centres, centres) / pyro.sample("reach", dist.LogNormal(-1.0, 0.3))
        ).exp()


PROGRAMS = {
    "unused": unused,
    "hyperpriors": replace(SMALL, sticks=DrawnSticks()),
    "depth": depth,
    "smooth": smooth,
    "kernel": replace(SMALL, kernel=DrawnKernel(rank=6)),
    "learned": HPY(
        sticks=PitmanYor(Learned(0.3), Learned(1.0)),
        category_sticks=PitmanYor(Learned(0.2)),
        truncation=3,
        category_truncation=3,
        detail=None,
    ),
}

if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    for name, program in PROGRAMS.items():
        data = painted(halves(4, 6), words=4)
        program(data)  # after which that release overlooks the site in the kernel
        dpyseg.fit(program, data, steps=150).save(Path(sys.argv[1]) / f"{name}.npz")
