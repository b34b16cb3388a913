"""Counts `_seen` again when a screen's shard set is converted without new split options.

A filter or a merge changes which members occur in train, so the stored column cannot be kept.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardify._core.errors import listing
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.outcome import Existing
from shardify._resolve.splits.groups import Groups
from shardify._resolve.splits.methods import TRAIN
from shardify._tables.block_table import BlockTable


def count_again(
    obs: BlockTable,
    screens: Sequence[Mapping[str, Any]],
    splits: np.ndarray,
    controls: np.ndarray | None,
    existing: Existing | None,
    diagnostics: Diagnostics,
) -> np.ndarray | None:
    """Return `_seen` for every row, or warn and return None if it cannot be known.

    Args:
        screens: The result of `Kept.screens`.
        controls: Whether each row satisfies this conversion's own `--train-where`.
    """
    (column, separator), *others = dict.fromkeys((s["column"], s["separator"]) for s in screens)
    values = {value for screen in screens for value in screen["controls"]}
    cause = None
    if others:
        cause = "the shard sets have different columns or separators of combinations"
    elif column not in obs.columns:
        cause = f"there is no obs column {column!r}"
    elif existing and existing.texts_of(column) is not None:
        cause = "the shard set that is appended to has no --combination-separator"
    elif values and not any(value in text for text in obs.texts(column) for value in values):
        cause = f"{column!r} no longer names its controls, {listing(sorted(values), 3)}"
    if cause:
        diagnostics.warn(
            f"_seen is left out, since {cause}. To get it back, split again with --split-by and "
            "--combination-separator."
        )
        return None
    values.update(() if controls is None else obs.texts(column, controls))
    found = {"column": column, "separator": separator, "controls": sorted(values)}
    diagnostics.findings["combinations"] = found
    return Groups(obs, (column,), None, separator, values).seen(splits == TRAIN)
