"""The factors that a collection's images share, as the header and arrays of an archive."""

from typing import Any

import torch

from dpyseg.api.files.damage import FLOATS, POSITIVE, Arrays, require, take
from dpyseg.inference.bounds.categories import SharedFactors
from dpyseg.models.hierarchical import HierarchicalModel
from dpyseg.models.likelihoods.base import Blocks, ConjugateLikelihood
from dpyseg.preprocessing import Vocabulary


def shared_arrays(shared: SharedFactors) -> dict[str, Any]:
    return {"appearance": shared.appearance, "sticks": shared.sticks}


def shared_from(arrays: Arrays, blocks: Blocks, count: int) -> SharedFactors:
    """The reverse of `shared_arrays`, for `count` categories. It removes its arrays."""
    table = take(arrays, "appearance", FLOATS, [None, sum(blocks.sizes)])
    require(len(table) == count, f"it has {len(table)} categories, unlike this model")
    sticks = take(arrays, "sticks", FLOATS, [count - 1, 2], POSITIVE)
    appearance = torch.tensor(table).double()
    for likelihood, natural in blocks.split(appearance):
        for role, value in likelihood.parameters(natural).items():
            valid = likelihood.factor_type.arg_constraints[role].check(value).all()
            require(valid, f"a category's {role} is out of its range")
    return SharedFactors(appearance, torch.tensor(sticks).double(), blocks)


def blocks_of(model: HierarchicalModel, vocabulary: Vocabulary) -> Blocks:
    """The likelihoods through which a model observes any scene that has this vocabulary."""
    tables = {
        name: (kind, columns)
        for kind in ("counts", "values")
        for name, columns in vocabulary.columns(kind).items()
    }
    likelihoods, sizes = [], []
    for name in model.histograms or tables:
        kind, columns = tables[name]
        likelihood = model.likelihood(name, kind)
        if not isinstance(likelihood, ConjugateLikelihood):
            raise ValueError(f"the likelihood of {name!r} is not conjugate")
        likelihoods.append(likelihood)
        sizes.append(likelihood.statistics(torch.zeros(0, columns), torch.ones(0)).shape[1])
    return Blocks(tuple(likelihoods), tuple(sizes))
