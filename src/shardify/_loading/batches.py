"""Making batches from the samples that have been read. This runs on the loader's threads."""

import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import DTypeLike

from shardify._collate.base import Collation, Collator, ShardSetInfo
from shardify._collate.collators import as_collator
from shardify._collate.dense import Dense
from shardify._collate.dtypes import BFLOAT16
from shardify._core.cgroups import memory_limit
from shardify._core.cores import ranks_on_node
from shardify._core.errors import InputError, ShardifyWarning
from shardify._core.shared import node_shared
from shardify._loading.buffers import BufferPool
from shardify._loading.options import BatchOptions
from shardify._loading.per_sample import PerSampleSteps
from shardify._loading.readers import WindowRequest
from shardify._loading.transforms import Transform
from shardify._sampling.orders.base import SetLayout
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._schema.fields import Field
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.encoded_rows import EncodedRows

T = TypeVar("T")

_MAX_CACHED_COLLATIONS = 64
_GROUP_SAMPLES, _GROUP_BYTES = 2048, 32 << 20
_GROUPS_IN_MEMORY = 128
"""A group is made smaller if this many would not fit in the rank's share of the memory."""

_WARNINGS_LOCK = threading.Lock()
"""`warnings.catch_warnings` changes global state, so only one thread at a time may use it."""


class BatchMaker:
    """Applies `BatchOptions` to samples. Several threads make batches at once."""

    def __init__(
        self,
        options: BatchOptions,
        info: ShardSetInfo,
        read_obs: Callable[[list[str]], dict[str, np.ndarray]],
    ) -> None:
        self.options, self.info = options, info
        self.fields = {field.name: field for field in info.fields}
        self._per_sample = PerSampleSteps(options, info) if options.has_per_sample_steps else None
        self.collator = as_collator(options.collate, info.fields)
        # In a mix, sorting a row's mapped columns takes time, and a dense row needs no order.
        self.sorts_columns = options.has_per_sample_steps or type(self.collator) is not Dense
        self._collations = {info.fields: self.collator.bind(info)}
        columns = list(dict.fromkeys([*options.obs, *self.collation().needs_obs]))
        self.obs = read_obs(columns) if columns else {}
        # Keep unused memory blocks a long time: freeing and reallocating them fragments the heap.
        self.pool = BufferPool(max_idle=4096)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the collations, which may not pickle. The copy binds its collator again."""
        return self.__dict__ | {"_collations": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Share the obs columns again, which pickling has copied."""
        self.__dict__.update(state)
        if "obs" in state:  # The pickles of release 0.1 have other attributes.
            self.obs = {name: node_shared(values) for name, values in self.obs.items()}

    def collation(self, fields: tuple[Field, ...] | None = None) -> Collation:
        """Return the collator bound to the loaded fields, or to those that transforms have made."""
        fields = self.info.fields if fields is None else fields
        collation = self._collations.get(fields)
        if collation is None:
            collation = self.bind_quietly(self.collator, fields)
            if len(self._collations) < _MAX_CACHED_COLLATIONS:
                self._collations[fields] = collation
        return collation

    def bind_quietly(self, collator: Collator, fields: tuple[Field, ...]) -> Collation:
        """Bind a collator without repeating the first binding's warnings about genes."""
        info = replace(self.info, fields=fields)
        if not any(field.kind == "sparse" for field in fields):
            return collator.bind(info)
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore", category=ShardifyWarning):
            return collator.bind(info)

    def group_size(self, sample_bytes: int) -> int:
        """Return how many samples may be collated in one call, or 0 for one batch at a time.

        For a small batch, the Python around the kernels costs as much as they do. So where it gives
        the same result, a group of batches is collated as one and then cut apart.
        """
        row_bytes = self.collation().row_bytes
        if row_bytes is None or self._per_sample or self.options.transform:
            return 0
        most_bytes = min(_GROUP_BYTES, memory_limit() // ranks_on_node() // _GROUPS_IN_MEMORY)
        return min(most_bytes // max(row_bytes, sample_bytes, 1), _GROUP_SAMPLES)

    def make_function(self) -> "MakeBatches":
        """Return the function that makes batches, with all look-ups done once for an iteration."""
        options, per_sample, collate = self.options, self._per_sample, self.collation().collate
        wrap = _as_tensor if options.output == "torch" else _as_numpy
        transform = Transform(options.transform, "transform") if options.transform else None
        sets, padding = options.sets, self.collation().padding
        _silence_beta_notice()

        def make(samples: BatchSamples, offsets: list[int]) -> tuple[list[Any], int]:
            if per_sample:
                changed, uncollated = per_sample.apply(samples, samples.rows)
                entries = self.collation(changed.fields).collate(changed) if changed.fields else {}
                entries |= uncollated
            else:
                entries = collate(samples)
            size = sum(map(_nbytes, entries.values()))
            entries.setdefault("label", samples.labels.copy())
            entries["index"] = samples.rows.copy()
            obs = {name: _widened(samples.obs(name)) for name in options.obs}
            if sets:
                entries = sets.blanked(entries, obs, samples.layout(), padding)
            batches = []
            for start, stop in pairwise(offsets):
                if sets:
                    batch = sets.shape(entries, obs, samples.layout(), slice(start, stop), wrap)
                else:
                    rows = slice(start, stop) if len(offsets) > 2 else None
                    batch = {name: wrap(_cut(value, rows)) for name, value in entries.items()}
                    if obs:
                        batch["obs"] = {name: wrap(_cut(v, rows)) for name, v in obs.items()}
                # With a transform, `group_size` is 0, so the samples are those of one batch.
                batches.append(transform(batch, samples.seeds()) if transform else batch)
            return batches, size

        return make


@dataclass(slots=True)
class BatchSamples:
    """Some consecutive `draws` of a window, as the `Samples` that collators take."""

    maker: BatchMaker
    buffer: SampleBuffer
    request: WindowRequest
    window_seeds: np.ndarray
    draws: slice
    window_layout: SetLayout | None = None

    def __len__(self) -> int:
        return self.draws.stop - self.draws.start

    @property
    def labels(self) -> np.ndarray:
        return self.request.labels[self.draws]

    @property
    def rows(self) -> np.ndarray:
        return self.request.rows[self.draws]

    def seeds(self) -> np.ndarray:
        return self.window_seeds[self.draws]

    def layout(self) -> SetLayout:
        assert self.window_layout
        return self.window_layout.take(self.draws)

    def totals(self) -> np.ndarray:
        assert self.request.totals is not None
        return self.request.totals[self.draws]

    def panels(self) -> np.ndarray:
        return self.request.panels_of(self.rows)

    def obs(self, column: str) -> np.ndarray:
        return self.maker.obs[column][self.rows]

    def sparse(self, field: str) -> SparseRows:
        maker, picks = self.maker, self.request.picks[self.draws]
        width, empty, sort = maker.info.n_genes, maker.pool.empty, maker.sorts_columns
        return self.buffer.sparse(maker.fields[field], picks, width, empty=empty, sort=sort)

    def use_rows(self, field: str, use: Callable[[EncodedRows], T]) -> T:
        maker, picks = self.maker, self.request.picks[self.draws]
        width, sort = maker.info.n_genes, maker.sorts_columns
        return self.buffer.use_rows(maker.fields[field], picks, width, sort, use)

    def arrays(self, field: str) -> Arrays:
        return self.buffer.arrays(self.maker.fields[field], self.request.picks[self.draws])

    def blobs(self, field: str) -> Blobs:
        return self.buffer.blobs(self.maker.fields[field], self.request.picks[self.draws])

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self.maker.pool.empty(shape, dtype)


MakeBatches = Callable[[BatchSamples, list[int]], tuple[list[Any], int]]
"""Returns batches and their size in bytes. Batch i is the samples `offsets[i]:offsets[i + 1]`."""


def _cut(value: Any, rows: slice | None) -> Any:
    """Return a view of some rows of a batch entry. None stands for all rows."""
    if rows is None:
        return value
    return value.cut(rows) if isinstance(value, SparseRows) else value[rows]


def _nbytes(value: Any) -> int:
    if isinstance(value, SparseRows):
        return value.indices.nbytes + value.values.nbytes
    if isinstance(value, list):
        # Estimate from at most eight items, since this runs for every batch.
        some = value[:: -(-len(value) // 8)]
        return sum(map(_nbytes, some)) * len(value) // len(some)
    return len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)


def _widened(values: np.ndarray) -> np.ndarray:
    """Return integers as int64. `batch_values` keeps them in the smallest type that holds them."""
    return values.astype(np.int64) if values.dtype.kind == "i" else values


@cache
def _silence_beta_notice() -> None:
    """Trigger torch's once-per-process "CSR is in beta" warning silently, so users never see it."""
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
