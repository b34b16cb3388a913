"""From runs of samples to the population of sets: the groups, the controls and what is dropped."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import by_number, counted
from shardify._loading.selection import Selection
from shardify._loading.sets.options import Sets
from shardify._loading.sets.runs import SampleRuns
from shardify._sampling.arithmetic import edges_of
from shardify._sampling.orders.shares import NamedShares, set_shares
from shardify._sampling.population import Naming, Population
from shardify._sampling.set_population import SetPopulation
from shardify._schema.classes import UNKNOWN
from shardify._tables.values import text_of

MakeNaming = Callable[[tuple[str, ...], tuple[Any, ...]], Callable[[], Naming]]
"""Given some obs columns and classes of their values, returns a population's `naming`."""


@dataclass(frozen=True, eq=False)
class SetGroups:
    """The population of sets, and what the loader tells its user about it.

    Attributes:
        table: `loader.groups`, the values of each group.
        keys: For each group, its values as text and whether it is of controls, and its shard set.
        run_labels: The stored class of each run of `population.samples`.
        warnings: Messages for the user, by topic.
    """

    population: SetPopulation
    table: pd.DataFrame
    keys: list[tuple[tuple[Any, bool], int]]
    run_labels: np.ndarray
    warnings: dict[str, str]


def make_groups(
    runs: SampleRuns,
    sets: Sets,
    selection: Selection,
    naming: MakeNaming,
    shares: NamedShares | None,
) -> SetGroups:
    """Return the groups. With `shares`, each shard set of a mix has groups of its own."""
    run_sets = runs.shard_sets if shares else np.zeros_like(runs.shard_sets)
    warnings: dict[str, str] = {}
    is_member = runs.in_split & runs.passes & (sets.control_groups | ~runs.is_control)
    if not is_member.any():
        raise InputError(_no_members_message(runs, selection))
    controls, matches = None, np.zeros(len(is_member), np.int64)
    if sets.controls is not None:
        controls, matches = _controls(runs, sets, selection)
        if (unmatched := is_member & (matches == UNKNOWN)).any():
            warnings["unmatched"] = _unmatched_message(runs, sets, is_member, unmatched)
            is_member &= ~unmatched

    by = runs.values[sets.by_columns] if sets.by else runs.class_values
    samples = _samples_by_group(runs, by, is_member, run_sets)
    if selection.subset is not None:
        samples = samples.subset(selection.subset, selection.seed)
    if sets.short == "drop":
        samples = _without_small_groups(samples, sets.size, warnings)

    # From here on, arrays are by run of `samples` or by group.
    origins = runs.holding(samples.run_starts)
    firsts = origins[samples.first_runs[:-1]]
    table = by.iloc[firsts].reset_index(drop=True)
    keys = list(zip(_texts(table), runs.is_control[firsts].tolist(), strict=True))
    names, is_known = _names(keys), _combinations(table)[1]
    run_groups = np.repeat(np.arange(len(firsts)), np.diff(samples.first_runs))
    if selection.balance_by:
        rated_by = selection.balance_by
        values = runs.values[list(rated_by)].iloc[origins]
        rated_classes, rated_codes = _values_by_group(values, run_groups, names)
    else:
        rated_by = tuple(table.columns)
        rated_classes, rated_codes = _rated_groups(names, is_known, () if sets.by else runs.classes)

    # The plan's classes are the groups, sorted so that those of one stratum follow each other.
    strata = [run_sets[firsts]] * bool(shares) + [rated_codes + 1] * bool(selection.balance_by)
    order = np.lexsort([np.arange(len(firsts)), *reversed(strata)])
    run_classes = np.argsort(order)[run_groups]
    samples = runs.population(run_classes, samples.run_starts, samples.run_counts)
    origins = runs.holding(samples.run_starts)
    sizes = samples.sizes // sets.size if sets.short == "drop" else -(-samples.sizes // sets.size)
    population = SetPopulation(
        classes=names,
        codes=order,
        first_runs=np.arange(len(order) + 1),
        run_starts=edges_of(sizes)[:-1],
        run_counts=sizes,
        naming=naming(rated_by, rated_classes),
        sets=set_shares(shares, strata[0][order]) if shares else None,
        strata=tuple(level[order] for level in strata),
        set_size=sets.size,
        short=sets.short,
        samples=samples,
        controls=controls,
        run_matches=matches[origins],
        rated_classes=rated_classes,
        rated_codes=rated_codes,
        is_balanced_by=bool(selection.balance_by),
        options=sets.identity(),
    )
    keys_by_set = list(zip(keys, run_sets[firsts].tolist(), strict=True))
    return SetGroups(population, table, keys_by_set, runs.labels[origins], warnings)


def _combinations(frame: pd.DataFrame, *more: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the rows' combinations of values in sorted order. Also say which are wholly known.

    An unknown value counts as one more value, which sorts last.
    """
    codes, is_known = np.zeros(len(frame), np.int64), np.ones(len(frame), bool)
    for own in [*(text_of(column).codes for _, column in frame.items()), *more]:
        count = int(own.max()) + 2
        codes = np.unique(codes * count + own.astype(np.int64) % count, return_inverse=True)[1]
        is_known &= own != UNKNOWN
    return codes, is_known


def _texts(frame: pd.DataFrame) -> list[Any]:
    """Return each row's values as a class's name: text, or a tuple of it."""
    columns = [text_of(column) for _, column in frame.items()]
    texts = [np.array([*c.categories, "(unknown)"], object)[c.codes].tolist() for c in columns]
    return texts[0] if len(texts) == 1 else list(zip(*texts, strict=True))


def _controls(runs: SampleRuns, sets: Sets, selection: Selection) -> tuple[Population, np.ndarray]:
    """Return the controls by match, and the index of each run's match among them, or -1."""
    if not runs.is_control.any():
        splits = " or ".join(dict.fromkeys([selection.split, "train"]))
        where = "" if selection.split == "all" else f" of the {splits} split"
        given = f"controls={sets.controls!r}" if isinstance(sets.controls, str) else "controls="
        raise InputError(
            f"No sample{where} satisfies {given}. Check it, or keep the controls in the train "
            "split by converting with --train-where."
        )
    codes, is_known = _combinations(runs.values[sets.match_columns])
    drawn = runs.is_control & is_known
    controls = runs.population(codes[drawn], runs.starts[drawn], runs.counts[drawn])
    places = np.full(len(codes), UNKNOWN)
    places[controls.codes] = np.arange(len(controls.codes))
    return controls, places[codes]


def _unmatched_message(
    runs: SampleRuns, sets: Sets, is_member: np.ndarray, unmatched: np.ndarray
) -> str:
    """Return the warning about samples that no control matches, or raise if they may not drop."""
    count, total = int(runs.counts[unmatched].sum()), int(runs.counts[is_member].sum())
    values = dict.fromkeys(_texts(runs.values[sets.match_columns].iloc[np.flatnonzero(unmatched)]))
    problem = (
        f"{count:,} of {counted(total, 'sample')} {by_number(count, 'has', 'have')} no control "
        f"with the same {' and '.join(map(repr, sets.match_columns))}: {listing(values, 4)}."
    )
    if sets.unmatched == "drop" and count < total:
        return f"{problem} unmatched='drop' leaves {by_number(count, 'it', 'them')} out."
    drop = ", or pass unmatched='drop' to leave those samples out" if count < total else ""
    raise InputError(
        f"{problem} Controls come from the loader's split and from train. Match on fewer columns, "
        f"or keep the controls in train by converting with --train-where{drop}."
    )


def _no_members_message(runs: SampleRuns, selection: Selection) -> str:
    if not (runs.in_split & runs.passes).any():
        return f"No sample of the {selection.split} split satisfies where=. Loosen it."
    passing = "" if selection.where is None else " that satisfies where="
    return (
        f"Every sample of the {selection.split} split{passing} is a control, so there is no group. "
        "Check controls=, or pass control_groups=True."
    )


def _samples_by_group(
    runs: SampleRuns, by: pd.DataFrame, is_member: np.ndarray, run_sets: np.ndarray
) -> Population:
    """Return the groups' samples. Controls never share a group with other samples."""
    members = np.flatnonzero(is_member)
    codes, _ = _combinations(by.iloc[members], runs.is_control[members], run_sets[members])
    return runs.population(codes, runs.starts[members], runs.counts[members])


def _without_small_groups(samples: Population, size: int, warnings: dict[str, str]) -> Population:
    """For `short="drop"`: leave out the groups that fill no set, and warn of all that drops."""
    is_small = samples.sizes < size
    if is_small.all():
        raise InputError(
            f"short='drop' leaves no set of {size:,}: the largest group has "
            f"{counted(int(samples.sizes.max()), 'sample')}. Use smaller sets, or short='pad'."
        )
    if dropped := int((samples.sizes % size).sum()):
        small = int(is_small.sum())
        whole = f", including all of {counted(small, 'group')} with no full set" if small else ""
        warnings["short"] = (
            f"short='drop' leaves {dropped:,} of {counted(len(samples), 'sample')} out of each "
            f"epoch{whole}. short='pad' or 'repeat' keeps them."
        )
    runs_by_group = np.diff(samples.first_runs)
    kept = np.repeat(~is_small, runs_by_group)
    return replace(
        samples,
        codes=samples.codes[~is_small],
        first_runs=edges_of(runs_by_group[~is_small]),
        run_starts=samples.run_starts[kept],
        run_counts=samples.run_counts[kept],
    )


def _names(keys: list[tuple[Any, bool]]) -> tuple[Any, ...]:
    """Return the groups' names. `ratios` must tell controls from a group with the same values."""
    taken = {name for name, is_control in keys if not is_control}
    return tuple(
        (*(name if isinstance(name, tuple) else [name]), "control")
        if is_control and name in taken
        else name
        for name, is_control in keys
    )


def _rated_groups(
    names: Sequence[Hashable], is_known: np.ndarray, classes: Sequence[Hashable]
) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return the names that `ratios` may use, which include `classes`, and each group's code."""
    known = [names[group] for group in np.flatnonzero(is_known).tolist()]
    code_of = {name: code for code, name in enumerate(dict.fromkeys([*classes, *known]))}
    codes = np.full(len(names), UNKNOWN)
    codes[is_known] = [code_of[name] for name in known]
    return tuple(code_of), codes


def _values_by_group(
    values: pd.DataFrame, run_groups: np.ndarray, names: Sequence[Hashable]
) -> tuple[tuple[Any, ...], np.ndarray]:
    """Return the values of `balance_by` and each group's code, given the values of each run."""
    codes, is_known = _combinations(values)
    firsts = np.unique(run_groups, return_index=True)[1]
    if len(mixed := np.unique(run_groups[codes != codes[firsts][run_groups]])):
        raise InputError(
            f"balance_by= weighs whole groups, but {listing(values.columns)} varies within "
            f"{listing((names[group] for group in mixed.tolist()), 3)}. Add it to the by= of Sets, "
            "or balance by columns that are constant in a group."
        )
    known = firsts[is_known[firsts]]
    _, examples, places = np.unique(codes[known], return_index=True, return_inverse=True)
    by_group = np.full(len(firsts), UNKNOWN)
    by_group[is_known[firsts]] = places
    return tuple(_texts(values.iloc[known[examples]])), by_group
