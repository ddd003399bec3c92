"""From the records of a study's fits to its table."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from dpyseg.analysis.footing import Scored, mismatch, same_constant
from dpyseg.analysis.study import Study
from dpyseg.api.study.tasks import Record
from dpyseg.api.study.variants import Variant


class Cell(NamedTuple):
    """Which fit of a study."""

    variant: str
    image: str
    seed: int


def study_of(
    records: Mapping[Cell, Record],
    variants: Mapping[str, Variant],
    held_out: str | None,
    copies: Mapping[str, str],
) -> Study:
    groups, notes = _elbo_groups(records, variants)
    rows = [
        cell._asdict() | record | {"elbo_group": groups.get(cell.variant)}
        for cell, record in records.items()
    ]
    if copies:
        copy, first = next(iter(copies.items()))
        more = f", and so are {len(copies) - 1} more copies" * (len(copies) > 1)
        notes.append(f"{copy} is a copy of {first}, and is left out{more}.")
    if held_out:
        notes.append(f"Held out: {held_out}, in nats per word or, for values, per superpixel.")
    return Study(pd.DataFrame(rows).drop(columns="tables", errors="ignore"), notes)


def _elbo_groups(
    records: Mapping[Cell, Record], variants: Mapping[str, Variant]
) -> tuple[dict[str, str], list[str]]:
    """For each variant the first one whose ELBOs it can be set against, and why groups differ."""
    tables: dict[str, dict[str, dict[str, Scored]]] = {}
    unnormalised = set()
    for cell, record in records.items():
        if "tables" in record:
            own = {title.removesuffix(" in image 0"): x for title, x in record["tables"].items()}
            tables.setdefault(cell.variant, {})[cell.image] = {t: Scored(*own[t]) for t in own}
            unnormalised |= {cell.variant} if record["unnormalised"] else set()

    def reason(one: str, other: str) -> str | None:
        shared = [image for image in tables[one] if image in tables[other]]
        found = (mismatch(tables[one][image], tables[other][image]) for image in shared)
        with_factors = sorted(unnormalised & {one, other})
        if with_factors and not same_constant(variants[one].model, variants[other].model):
            return f"{with_factors[0]} has factors that are not normalised"
        return next(filter(None, found), None)

    members: dict[str, list[str]] = {}
    notes = []
    for name in filter(tables.__contains__, variants):
        # Against every member, since the first may have failed on the images that tell them apart.
        against = {
            first: next(filter(None, (reason(each, name) for each in group)), None)
            for first, group in members.items()
        }
        first = next((first for first, why in against.items() if why is None), name)
        if members and first == name:
            leader, why = next(iter(against.items()))
            notes.append(f"The ELBOs of {leader} and {name} are not compared: {why}.")
        members.setdefault(first, []).append(name)
    return {name: first for first, group in members.items() for name in group}, notes
