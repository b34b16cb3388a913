"""What the collators of cells share: the options for values, and the mask of measured genes."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

import numpy as np

from shardify._collate.arrays import bind_arrays, rows_are_independent
from shardify._collate.base import (
    Collation,
    Collator,
    Samples,
    ShardSetInfo,
    check_choice,
    check_keys,
)
from shardify._collate.dtypes import DTYPES, dtype_name
from shardify._collate.kernels import Scaling
from shardify._core.errors import InputError, warn
from shardify._core.units import by_number, counted
from shardify._schema.classes import UNKNOWN

Builder = Callable[[Samples, str, np.ndarray], Any]
"""Makes a sparse field's entry in a batch, from the samples, its name and the cells' depths."""


@dataclass(frozen=True, kw_only=True)
class CellCollator(Collator):
    """The options that `Dense`, `Sparse` and `Tokens` share. `Dense` documents them."""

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
        """The argument for `rescale`, or None if values stay as they are."""
        if not self.normalize and not self.log1p:
            return None
        return float(self.normalize or 0), 1 / math.log(2) if self.log1p == 2 else float(self.log1p)

    @property
    def _needs_obs(self) -> tuple[str, ...]:
        return () if self.depth is None else (self.depth,)

    def _check_counts(self, info: ShardSetInfo) -> None:
        """Refuse values that are not counts, and a `depth` column that holds no numbers."""
        name = type(self).__name__
        if info.values != "counts" and not self.assume_counts:
            raise InputError(
                f"{name} is set to normalise, log or rank, but these values are not counts: they "
                "may be normalised or logged already. Convert the counts (--counts raw, or a "
                f"layer's name), or pass {name}(assume_counts=True)."
            )
        if self.depth is not None and self.depth in info.schema().encoders:
            raise InputError(
                f"depth={self.depth!r} is a column of categories. Name a column of total counts."
            )

    def _depths(self, samples: Samples) -> np.ndarray:
        """Return each cell's depth as float64: its recorded total, or its value of `depth`."""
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


@dataclass(frozen=True, kw_only=True)
class MatrixCollator(CellCollator):
    """The base of `Dense` and `Sparse`, which differ only in the `_builder` of their matrices."""

    measured: bool | Literal["panel"] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("measured", self.measured, (None, True, False, "panel"))
        if self.depth is not None and self.normalize is None:
            raise InputError(f"depth={self.depth!r} has no effect without normalize=. Add it.")

    @abstractmethod
    def _builder(self, info: ShardSetInfo) -> tuple[Builder, int]:
        """Return the matrix builder, and the extra bytes a row needs beyond its decoded size."""

    def bind(self, info: ShardSetInfo) -> Collation:
        other_fields = bind_arrays(info)
        names = [field.name for field in info.fields if field.kind == "sparse"]
        if not names:
            raise InputError(
                f"{type(self).__name__}'s options are for cells, and no sparse field is being "
                "loaded. Leave collate= out, or use Pad."
            )
        if self._scaling:
            self._check_counts(info)
        build, row_bytes = self._builder(info)
        panels, numbers_panels = self._panels(info), self.measured == "panel"
        if numbers_panels:
            check_keys(["panel"], info)
        row_bytes = len(names) * row_bytes + (0 if panels is None else panels.shape[1])

        def collate(samples: Samples) -> dict[str, Any]:
            depths = self._depths(samples) if self.normalize else np.zeros(len(samples))
            batch = {name: build(samples, name, depths) for name in names}
            if panels is not None:
                mask = samples.empty((len(samples), panels.shape[1]), np.bool_)
                # Nothing is clipped: mode="clip" only stops `take` from using a temporary array.
                batch["measured"] = panels.take(samples.panels(), axis=0, out=mask, mode="clip")
            if numbers_panels:
                batch["panel"] = samples.panels()
            return batch | other_fields(samples)

        return Collation(
            collate,
            needs_totals=bool(self.normalize) and self.depth is None,
            needs_obs=self._needs_obs,
            row_bytes=row_bytes if rows_are_independent(info) else None,
            padding={"panel": UNKNOWN} if numbers_panels else {},
        )

    def _panels(self, info: ShardSetInfo) -> np.ndarray | None:
        """Return each panel's row of the `measured` mask, or None if batches get no mask."""
        if self.measured in (False, "panel"):
            return None
        panels = info.loaded_panels()
        if self.measured is None:
            if not (missing := int(np.count_nonzero(~panels.all(axis=0)))):
                return None
            warn(
                f"{missing:,} of the {counted(panels.shape[1], 'gene')} being loaded "
                f"{by_number(missing, 'was', 'were')} not measured in every input. An unmeasured "
                "gene reads as 0, and batch['measured'] is False there. To silence this, pass "
                f"collate={type(self).__name__}(measured=True), False to drop the mask, or "
                "'panel' for a number in place of each cell's mask."
            )
        check_keys(["measured"], info)
        return np.ascontiguousarray(panels)


def batch_columns_of(info: ShardSetInfo) -> tuple[np.ndarray | None, int]:
    """Return an int32 map from stored columns to batch columns, and the batch's width.

    A column that is not loaded maps to -1. Without `genes=` the map is None, and batches have the
    stored columns.
    """
    if info.genes is None:
        return None, info.n_genes
    if len(np.unique(info.genes)) < len(info.genes):
        raise InputError("genes= repeats a gene, perhaps by its id and its symbol. Name each once.")
    columns = np.full(info.n_genes, -1, np.int32)
    columns[info.genes] = np.arange(len(info.genes))
    return columns, len(info.genes)
