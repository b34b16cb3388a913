"""Splits that each row's own values decide: a column, or its place in repeating blocks."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.obs import InputSamples
from shardify._resolve.random_keys import draw
from shardify._schema.classes import SPLITS, UNKNOWN
from shardify._schema.encoders import text_of

TRAIN, VAL, TEST, GAP = range(len(SPLITS))

_SPELLINGS = {name: code for code, name in enumerate(SPLITS)} | {
    "training": TRAIN,
    "valid": VAL,
    "validation": VAL,
    "dev": VAL,
    "testing": TEST,
}
_LONGEST_BLOCK = 10**12


def from_column(
    samples: InputSamples, column: str, rows: np.ndarray, *, required: bool
) -> np.ndarray:
    """The split that a column names for each row. Unless `required`, none means train."""
    text = text_of(samples.obs[column])
    known = [_SPELLINGS.get(name.strip().lower(), UNKNOWN) for name in text.categories]
    splits = np.array([*known, UNKNOWN if required else TRAIN], np.int8)[text.codes[rows]]
    if len(bad := rows[splits == UNKNOWN]):
        values = pd.unique(text[bad].dropna())
        found = f"holds {listing(values)}" if len(values) else "is blank"
        raise InputError(
            f"The split column {column!r} {found}, not train, val or test, for "
            f"{counted(len(bad), 'sample')}, such as {samples.describe(bad[0])}. Correct it, or "
            "leave them out with --where."
        )
    return splits


def from_blocks(
    samples: InputSamples, blocks: Sequence[int], rows: np.ndarray, seed: int
) -> np.ndarray:
    """Repeat train, gap, val, gap, test, gap along each source, from an offset of its own.

    Blocks follow the source's own rows, so a filter moves no sample's split.
    """
    if max(blocks) > _LONGEST_BLOCK:
        raise InputError(f"--split-blocks takes lengths of at most {_LONGEST_BLOCK:,}.")
    train, val, test, gap = blocks
    ends = np.cumsum([train, gap, val, gap, test, gap])
    offsets = draw(np.arange(len(samples.names)), seed, "blocks") % np.uint64(ends[-1])
    places = samples.obs["_row"].to_numpy()[rows]
    places += offsets.astype(np.int64)[samples.source_of(rows)]
    pattern = np.array([TRAIN, GAP, VAL, GAP, TEST, GAP], np.int8)
    return pattern[np.searchsorted(ends, places % ends[-1], side="right")]
