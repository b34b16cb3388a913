"""From a batch's samples to what the training loop gets."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shardify._collate.base import Collation, Collator, ShardSetInfo
from shardify._collate.collators import as_collator
from shardify._collate.dtypes import BFLOAT16
from shardify._core.errors import InputError, ShardifyWarning
from shardify._loading.per_sample import PerSample
from shardify._loading.samples import Drawn
from shardify._schema.columns import SparseRows
from shardify._schema.fields import Field

_MOST_BINDINGS = 64
_JOINT_SAMPLES, _JOINT_BYTES = 1024, 9 << 20
_MUTING = threading.Lock()

Make = Callable[[Drawn, list[int]], tuple[list[Any], int]]
"""From some batches' samples and their edges to the batches, and their size in bytes."""


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Binding warns about genes, and once is enough. Two threads would garble the filters."""
    with _MUTING, warnings.catch_warnings(action="ignore", category=ShardifyWarning):
        yield


@dataclass(frozen=True, eq=False)
class Recipe:
    """How a batch is made. `wds_loader` documents the options."""

    collate: str | Collator
    obs: tuple[str, ...]
    per_sample: PerSample
    output: str
    transform: Callable[[dict[str, Any]], Any] | None

    def __post_init__(self) -> None:
        if self.output not in ("torch", "numpy"):
            raise InputError(f"output is 'torch' or 'numpy', not {self.output!r}.")
        if self.transform is not None and not callable(self.transform):
            raise InputError(f"transform is a function of the batch, not {self.transform!r}.")


class BatchMaker:
    """Threads call it at once. A copy in another process binds its collator again."""

    def __init__(self, recipe: Recipe, context: ShardSetInfo) -> None:
        self.recipe, self.context = recipe, context
        recipe.per_sample.check(context)
        self.collator = as_collator(recipe.collate, context.fields)
        self._bound = {context.fields: self.collator.bind(context)}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_bound": {}}

    def collation(self, fields: tuple[Field, ...] | None = None) -> Collation:
        fields = self.context.fields if fields is None else fields
        collation = self._bound.get(fields)
        if collation is None:
            collation = self.bind_quietly(self.collator, fields)
            if len(self._bound) < _MOST_BINDINGS:
                self._bound[fields] = collation
        return collation

    def bind_quietly(self, collator: Collator, fields: tuple[Field, ...]) -> Collation:
        with _muted() if any(f.kind == "sparse" for f in fields) else contextlib.nullcontext():
            return collator.bind(replace(self.context, fields=fields))

    def at_once(self, sample_bytes: int) -> int:
        """How many samples to collate together, in whole batches, or 0 for a batch at a time.

        The Python around the kernels costs as much as they do, for a small batch.
        """
        row_bytes = self.collation().row_bytes
        if row_bytes is None or self.recipe.per_sample or self.recipe.transform:
            return 0
        return min(_JOINT_BYTES // max(row_bytes, sample_bytes, 1), _JOINT_SAMPLES)

    def maker(self) -> Make:
        recipe, collate = self.recipe, self.collation().collate
        wrap = _as_tensor if recipe.output == "torch" else _as_numpy
        per_sample = bool(recipe.per_sample)
        _silence_beta_notice()

        def make(drawn: Drawn, edges: list[int]) -> tuple[list[Any], int]:
            if per_sample:
                samples, others = recipe.per_sample.apply(drawn, self.context)
                entries = self.collation(samples.fields).collate(samples) if samples.fields else {}
                entries |= others
            else:
                entries = collate(drawn)
            size = sum(map(_size, entries.values()))
            entries.setdefault("label", drawn.labels.copy())
            entries["index"] = drawn.rows.copy()
            obs = {name: _widened(drawn.obs(name)) for name in recipe.obs}
            batches = []
            for start, stop in pairwise(edges):
                rows = slice(start, stop) if len(edges) > 2 else None
                batch = {name: wrap(_cut(value, rows)) for name, value in entries.items()}
                if obs:
                    batch["obs"] = {name: wrap(_cut(value, rows)) for name, value in obs.items()}
                batches.append(recipe.transform(batch) if recipe.transform else batch)
            return batches, size

        return make


def _cut(value: Any, rows: slice | None) -> Any:
    if rows is None:
        return value
    if not isinstance(value, SparseRows):
        return value[rows]
    indptr = value.indptr[rows.start : rows.stop + 1]
    own = slice(indptr.item(0), indptr.item(-1))
    return SparseRows(indptr - own.start, value.indices[own], value.values[own], value.width)


def _size(value: Any) -> int:
    if isinstance(value, SparseRows):
        return value.indices.nbytes + value.values.nbytes
    if isinstance(value, list):
        # A few stand for all: this runs for every batch.
        some = value[:: -(-len(value) // 8)]
        return sum(map(_size, some)) * len(value) // len(some)
    return len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)


def _widened(values: np.ndarray) -> np.ndarray:
    """Codes are held as narrowly as they allow, and delivered as int64."""
    return values.astype(np.int64) if values.dtype.kind == "i" else values


@cache
def _silence_beta_notice() -> None:
    """Torch says once a process that CSR tensors are in beta, which our users cannot act on."""
    with warnings.catch_warnings(action="ignore"):
        _as_tensor(SparseRows(np.zeros(1, np.int32), np.zeros(0, np.int32), np.zeros(0), 1))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if value.dtype == BFLOAT16:
            return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(value)
    if isinstance(value, SparseRows):
        indptr, indices, values, width = value
        return torch.sparse_csr_tensor(
            torch.from_numpy(indptr),
            torch.from_numpy(indices.astype(indptr.dtype, copy=False)),
            _as_tensor(values),
            (len(indptr) - 1, width),
            check_invariants=False,
        )
    if isinstance(value, list) and not isinstance(value[0], bytes):
        return [_as_tensor(item) if isinstance(item, np.ndarray) else item for item in value]
    return value


def _as_numpy(value: Any) -> Any:
    values = value.values if isinstance(value, SparseRows) else value
    if isinstance(values, np.ndarray) and values.dtype == BFLOAT16:
        raise InputError("NumPy has no bfloat16. Use float16 or float32 with output='numpy'.")
    if isinstance(value, SparseRows):
        from scipy.sparse import csr_array

        if value.values.dtype == np.float16:
            raise InputError("SciPy has no sparse float16. Use float32 with output='numpy'.")
        shape = len(value.indptr) - 1, value.width
        return csr_array((value.values, value.indices, value.indptr), shape)
    return value


def obs_arrays(frame: Any, encoders: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Columns as a batch holds them: numbers as they are unless encoded, and all else as codes."""
    from shardify._schema.encoders import Encoder

    arrays = {}
    for name, column in frame.items():
        kind = column.dtype.kind
        if name in encoders or kind not in "biuf":
            encoder = encoders[name] if name in encoders else Encoder.of(column)
            arrays[name] = encoder.encode(column).astype(np.min_scalar_type(-len(encoder) - 1))
        elif kind == "f" or column.hasnans:
            single = kind == "f" and column.dtype.itemsize <= 4
            arrays[name] = column.to_numpy(np.float32 if single else np.float64, na_value=np.nan)
        elif kind == "b":
            arrays[name] = column.to_numpy(bool)
        else:
            arrays[name] = column.to_numpy(np.int64 if int(column.max()) < 2**63 else np.uint64)
    return arrays
