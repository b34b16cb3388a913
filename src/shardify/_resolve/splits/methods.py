"""The ways to split single samples: by a column, by blocks, or at random within each class."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from shardify._core.blocks import count_codes
from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.obs import InputSamples
from shardify._resolve.random_keys import choose_rows, random_keys, shuffled
from shardify._schema.classes import SPLITS, UNKNOWN

TRAIN, VAL, TEST, GAP = range(len(SPLITS))

_SPELLINGS = {name: code for code, name in enumerate(SPLITS)}
_SPELLINGS |= {"training": TRAIN, "valid": VAL, "validation": VAL, "dev": VAL, "testing": TEST}
_MAX_BLOCK = 10**12


def splits_from_column(
    samples: InputSamples, column: str, mask: np.ndarray, *, required: bool
) -> np.ndarray:
    """Return the split that a column names for each row. Only those of `mask` must have one.

    Unless `required`, blank means train.
    """
    text = samples.obs.text(column)
    known = [_SPELLINGS.get(name.strip().lower(), UNKNOWN) for name in text.categories]
    splits = np.array([*known, UNKNOWN if required else TRAIN], np.int8)[text.codes]
    if (bad := mask & (splits == UNKNOWN)).any():
        values = pd.unique(text[bad].dropna())
        found = f"holds {listing(values)}" if len(values) else "is blank"
        raise InputError(
            f"The split column {column!r} {found}, not train, val or test, for "
            f"{counted(int(bad.sum()), 'sample')}, such as {samples.describe_first(bad)}. Correct "
            "the column, or leave such samples out with --where."
        )
    return splits


def splits_from_blocks(samples: InputSamples, blocks: Sequence[int], seed: int) -> np.ndarray:
    """Repeat train, gap, val, gap, test, gap along each source, from a random offset for each.

    Blocks count the source's own rows, so a filter changes no sample's split.
    """
    if max(blocks) > _MAX_BLOCK:
        raise InputError(f"--split-blocks takes lengths of at most {_MAX_BLOCK:,}.")
    train, val, test, gap = blocks
    ends = np.cumsum([train, gap, val, gap, test, gap])
    offsets = random_keys(np.arange(len(samples.names)), seed, "blocks") % np.uint64(ends[-1])
    pattern = np.array([TRAIN, GAP, VAL, GAP, TEST, GAP], np.int8)
    splits = np.empty(len(samples.obs), np.int8)
    for rows in samples.obs.row_blocks():
        places = offsets.astype(np.int64)[samples.source_of(np.arange(rows.start, rows.stop))]
        places += samples.obs.series("_row", rows).to_numpy()
        splits[rows] = pattern[np.searchsorted(ends, places % ends[-1], side="right")]
    return splits


def hold_out_samples(
    pool: np.ndarray, labels: np.ndarray, wanted: int, in_train: np.ndarray, seed: int, purpose: str
) -> np.ndarray:
    """Return a mask of `wanted` random rows of `pool`, with the same fraction of every stratum.

    Each stratum (class) leaves at least one sample for training, unless `wanted` cannot be reached
    otherwise, or `in_train` says that it already has stored training samples.
    """
    sizes = count_codes(labels, len(in_train) - 1, pool)
    wanted = min(wanted, int(sizes.sum()))
    order = shuffled(len(sizes), seed, f"{purpose} ties")
    spare = np.maximum(sizes - ~in_train, 0)
    counts = _apportion(min(wanted, int(spare.sum())), sizes, spare, order)
    rest = sizes - counts
    counts += _apportion(wanted - int(counts.sum()), rest, rest, order)
    return choose_rows(pool, labels, counts, seed, purpose)


def _apportion(total: int, weights: np.ndarray, room: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Share out `total` in proportion to `weights`, giving entry `i` at most `room[i]`.

    This is the largest remainder method. `order` breaks ties.
    """
    counts = np.zeros_like(room)
    while left := total - int(counts.sum()):
        unfilled = order[(counts < room)[order]]
        whole, remainder = np.divmod(left * weights[unfilled], weights[unfilled].sum())
        counts[unfilled] = np.minimum(counts[unfilled] + whole, room[unfilled])
        ranked = unfilled[np.argsort(-remainder, kind="stable")]
        counts[ranked[(counts < room)[ranked]][: left - int(whole.sum())]] += 1
    return counts
