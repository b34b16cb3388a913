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


def check_mask(mask: np.ndarray, rows: int, argument: str = "where") -> None:
    if mask.dtype != bool or mask.shape != (rows,):
        raise InputError(
            f"{argument}= takes an expression, or a boolean for each of the {counted(rows, 'row')} "
            f"of obs, not {mask.dtype} of shape {mask.shape}."
        )


def row_numbers(rows: Any, size: int) -> np.ndarray:
    """Return the numbers of the rows that a slice, a mask or numbers choose, as NumPy would."""
    if isinstance(rows, slice):
        return np.arange(*rows.indices(size))
    numbers = np.asarray(rows.cpu() if hasattr(rows, "cpu") else rows)
    if numbers.dtype == bool and numbers.shape == (size,):
        return np.flatnonzero(numbers)
    if numbers.ndim > 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise InputError(
            f"rows= takes row numbers, a slice, an expression, or a boolean for each of the "
            f"{counted(size, 'row')} of obs, not {numbers.dtype} of shape {numbers.shape}."
        )
    for row in map(int, (numbers.min(), numbers.max()) if numbers.size else ()):
        if not -size <= row < size:
            raise InputError(f"obs has rows 0 to {size - 1:,}, and no row {row:,}.")
    return numbers.astype(np.int64).reshape(-1) % size
