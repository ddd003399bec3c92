"""Recognising a factor that is a sum of costs on comparisons of labels, as a Potts prior is.

The model is run with each ``labels[a] != labels[b]`` replaced by numbers that carry gradients. The
factor's gradient then gives the cost of every comparison at once. That reading is only accepted if
it predicts the factor for other labellings.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dpyseg.models.isolation import seeded
from dpyseg.models.tracing.cuts import Cuts
from dpyseg.models.tracing.dependencies import log_density
from dpyseg.models.tracing.structure import ImageStructure, Program, Site, Structure, retrace
from dpyseg.preprocessing.data import Data

#: Operations that only pick or rearrange the entries of their first argument.
SELECTIONS = {"getitem", "index_select", "gather", "take", "view", "reshape", "flatten", "squeeze"}
SELECTIONS |= {"unsqueeze", "expand", "roll", "flip", "transpose", "t", "contiguous", "clone"}


class _Comparison(NamedTuple):
    outcome: Tensor  #: 1 or 0
    sign: int  #: 1 if an outcome of 1 means equal, and -1 if it means unequal
    superpixels: Tensor  #: whose labels are on one side
    other: Tensor  #: what is on the other side
    paired: bool  #: whether `other` holds superpixels, or else labels


class _Watcher(TorchFunctionMode):
    def __init__(self, labels: Tensor, only_pairs: bool) -> None:
        super().__init__()
        self.only_pairs = only_pairs
        self.found: list[_Comparison] = []
        # Each tensor is kept beside its superpixels, so that its id is not used again.
        self._origins = {id(labels): (labels, torch.arange(len(labels), device=labels.device))}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__.strip("_"), kwargs or {}
        if args and any(args[0] is each.outcome for each in self.found):
            if name in ("invert", "logical_not"):
                return 1 - args[0]
            if name == "where":
                return args[0] * args[1] + (1 - args[0]) * args[2]
        result = function(*args, **kwargs)
        sides = [self._origins[id(x)][1] if id(x) in self._origins else None for x in args[:2]]
        known = [side for side in sides if side is not None]
        if name in SELECTIONS and sides and sides[0] is not None:
            self._origins[id(result)] = result, function(sides[0], *args[1:], **kwargs)
        elif name in ("eq", "ne") and len(known) > self.only_pairs:
            paired, result = len(known) == 2, result.float().requires_grad_()
            other = known[1] if paired else torch.as_tensor(args[sides[1] is None])
            here, there = (
                side.to(result.device).expand_as(result).flatten() for side in (known[0], other)
            )
            self.found.append(_Comparison(result, 1 if name == "eq" else -1, here, there, paired))
        return result


def read_comparisons(model: Program, data: Data, structure: Structure, site: Site) -> bool:
    """Add a factor to the potentials and cuts of its image, if it consists of those."""
    for image in structure.images:
        for only_pairs in (False, True):  # another factor may need its comparison to stay Boolean
            with suppress(RuntimeError, TypeError, IndexError):
                table, cuts = _costs(model, data, structure, site, image, only_pairs)
                offsets = _offsets(model, data, structure, site, image, table, cuts)
                scale = table.abs().amax(1).sum() + cuts.costs.abs().sum()
                if offsets.max() - offsets.min() <= 1e-3 + 1e-6 * scale:
                    image.potentials.extend([table] if table.any() else [])
                    image.cuts.extend([cuts] if len(cuts.costs) else [])
                    structure.constants.append(offsets[0].item())
                    return True
    return False


def _costs(
    model: Program, data: Data, structure: Structure, site: Site, image: ImageStructure, pairs: bool
) -> tuple[Tensor, Cuts]:
    labels = image.labels.value.clone()
    with torch.enable_grad():
        with _Watcher(labels, pairs) as watcher:
            again = retrace(model, data, structure, {image.labels.name: labels})
        outcomes = [each.outcome for each in watcher.found]
        slopes = torch.autograd.grad(
            log_density(again[site.name]).sum(), outcomes, allow_unused=True
        )
    table = outcomes[0].new_zeros(len(labels), image.size)
    ends, costs = [labels.new_zeros(2, 0)], [table.new_zeros(0)]
    for (_, sign, superpixels, other, paired), slope in zip(watcher.found, slopes, strict=True):
        if slope is None:
            continue
        gains = sign * slope.flatten()  # for being equal
        kept = (gains != 0) & (
            superpixels != other if paired else (other >= 0) & (other < image.size)
        )
        if paired:
            ends.append(torch.stack([superpixels, other])[:, kept])
            costs.append(gains[kept])
        else:
            table.index_put_((superpixels[kept], other[kept].long()), gains[kept], accumulate=True)
    return table - table.amax(1, keepdim=True), Cuts(torch.cat(ends, 1), torch.cat(costs))


def _offsets(
    model: Program,
    data: Data,
    structure: Structure,
    site: Site,
    image: ImageStructure,
    table: Tensor,
    cuts: Cuts,
) -> Tensor:
    """The factor less what the costs predict, for several labellings of all images."""
    offsets = []
    for seed, most in enumerate((1, 2, 3, image.size)):
        with seeded(seed):
            labels = {
                i.labels.name: torch.randint_like(i.labels.value, min(most, i.size))
                for i in structure.images
            }
        own = labels[image.labels.name]
        cut = own[cuts.ends[0]] != own[cuts.ends[1]]
        predicted = table.double().gather(1, own[:, None]).sum() - cuts.costs[cut].double().sum()
        factor = log_density(retrace(model, data, structure, labels)[site.name])
        offsets.append(factor.double().sum() - predicted)
    return torch.stack(offsets)
