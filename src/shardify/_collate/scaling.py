"""What every cell collator can do to values: normalise, take logs, change type."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np

from shardify._collate.base import Collator, Samples, ShardSetInfo
from shardify._collate.checks import check_choice
from shardify._collate.dtypes import DTYPES, dtype_name
from shardify._core.errors import InputError
from shardify._native.kernels import inner_kernel, u64

Scaling = tuple[float, float]
"""The total to scale to, and what to multiply natural logs by. Either is 0 to skip that step."""

_MEMO = 128
"""Logs that `rescale` remembers in a cell: enough for every whole count under 32."""


@dataclass(frozen=True, kw_only=True)
class CellCollator(Collator):
    """Options that `Dense`, `Sparse` and `Tokens` share.

    Attributes:
        normalize: Scale each cell by `normalize / depth`, as `scanpy.pp.normalize_total` does.
        log1p: True for `log(1 + x)`, or 2 for `log2(1 + x)`, after any scaling.
        depth: A numeric obs column. By default, the cell's total over all of its input's genes.
        dtype: `float32`, `float64`, `float16` or `bfloat16`.
        assume_counts: Scale, log or rank values that were not found to be counts.
    """

    normalize: float | None = None
    log1p: bool | Literal[2] = False
    depth: str | None = None
    dtype: str = "float32"
    assume_counts: bool = False

    def __post_init__(self) -> None:
        total = self.normalize
        if total is not None and (
            isinstance(total, bool) or not isinstance(total, Real) or not 0 < total < math.inf
        ):
            raise InputError(
                f"normalize is the total to scale each cell to, such as 1e4, not {total!r}."
            )
        check_choice("log1p", self.log1p, (False, True, 2))
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        check_choice("dtype", self.dtype, DTYPES)

    @property
    def _scaling(self) -> Scaling | None:
        if not self.normalize and not self.log1p:
            return None
        return float(self.normalize or 0), 1 / math.log(2) if self.log1p == 2 else float(self.log1p)

    @property
    def _needs_obs(self) -> tuple[str, ...]:
        return () if self.depth is None else (self.depth,)

    def _check_counts(self, context: ShardSetInfo) -> None:
        name = type(self).__name__
        if context.values != "counts" and not self.assume_counts:
            raise InputError(
                f"{name} is set to normalise, log or rank, but these values are not counts: they "
                "may be normalised or logged already. Convert the counts (--counts raw, or a "
                f"layer's name), or pass {name}(assume_counts=True)."
            )
        if self.depth is not None and self.depth in context.schema().encoders:
            raise InputError(
                f"depth={self.depth!r} is a column of categories. Name a column of total counts."
            )

    def _depths(self, samples: Samples) -> np.ndarray:
        if self.depth is None:
            return samples.totals()
        depths = np.array(samples.obs(self.depth), dtype=np.float64)
        usable = (depths >= 0) & (depths < math.inf)
        if not usable.all():
            raise InputError(
                f"obs column {self.depth!r} holds {depths[~usable][0]}, which cannot be a cell's "
                "depth. Fill the column in, or leave depth= out to use the recorded totals."
            )
        return depths


def new_memo() -> np.ndarray:
    """Scratch for `rescale`."""
    return np.empty(2 * _MEMO, np.uint32)


@inner_kernel
def rescale(values: np.ndarray, depth: float, scaling: Scaling, memo: np.ndarray) -> None:
    """Normalise and log one cell's float32 values in place.

    A cell of depth 0 is not scaled, as in scanpy.
    """
    total, log_factor = scaling
    scale = total / depth if total > 0 and depth > 0 else 1.0
    if log_factor == 0:
        for j in range(len(values)):
            values[j] *= scale
        return
    # A cell has few distinct values, so logs are cached by bit pattern. Zeros say log1p(0) = 0.
    for j in range(2 * _MEMO):
        memo[j] = 0
    words = values.view(np.uint32)
    for j in range(len(words)):
        bits = words[j]
        slot = u64(bits >> 19 & _MEMO - 1)
        answer = slot + u64(_MEMO)
        if memo[slot] != bits:
            memo[slot] = bits
            memo[answer] = np.float32(math.log1p(values[j] * scale) * log_factor).view(np.uint32)
        words[j] = memo[answer]
