"""The `where=` argument: an expression over obs, or a boolean for each of its rows."""

from typing import Any

import numpy as np

from shardify._core.errors import InputError

Where = str | np.ndarray | None


def checked_where(where: Any) -> Where:
    """A mask is copied, since it is used later, when the user's own array may have changed."""
    if where is None or isinstance(where, str):
        return where
    mask = np.array(where)
    mask.flags.writeable = False
    return mask


def check_mask(mask: np.ndarray, rows: int) -> None:
    if mask.dtype != bool or mask.shape != (rows,):
        raise InputError(
            f"where= takes an expression, or a boolean for each of the {rows:,} rows of obs, not "
            f"{mask.dtype} of shape {mask.shape}."
        )
