"""Checks of the `where=` argument, which is an expression or a boolean for each row of obs."""

from typing import Any

import numpy as np

from shardify._core.errors import InputError
from shardify._core.units import counted


def checked_where(where: Any) -> str | np.ndarray | None:
    """Return `where` in a form that is safe to keep: a mask becomes a read-only copy."""
    if where is None or isinstance(where, str):
        return where
    mask = np.array(where)
    mask.flags.writeable = False
    return mask


def check_mask(mask: np.ndarray, rows: int) -> None:
    if mask.dtype != bool or mask.shape != (rows,):
        raise InputError(
            f"where= takes an expression, or a boolean for each of the {counted(rows, 'row')} of "
            f"obs, not {mask.dtype} of shape {mask.shape}."
        )
