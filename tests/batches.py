"""In-memory stand-ins for the loader's side of the collators' contract."""

import io
from types import SimpleNamespace

import numpy as np
import pandas as pd
import scipy.sparse as sp

from shardify import DamageError, Field
from shardify._collate.base import ShardSetInfo
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots


def random_counts(seed, cells=24, genes=300):
    """Mostly zeros and ones, with some large counts, an empty cell and a full one."""
    rng = np.random.default_rng(seed)
    counts = rng.geometric(0.6, (cells, genes)) * (
        rng.random((cells, genes)) < rng.random((cells, 1))
    )
    counts *= np.where(rng.random(counts.shape) < 0.02, rng.integers(1, 3000, counts.shape), 1)
    counts[0], counts[1] = 0, counts[1] + 1
    return counts.astype(np.float32)


def make_var(genes, **columns):
    columns = {"symbol": [f"S{i}" for i in range(genes)], "is_gene": True} | columns
    return pd.DataFrame(columns, index=[f"G{i}" for i in range(genes)])


def npy_of(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def raise_damaged(sample):
    raise DamageError(f"sample {sample} is malformed")


class Batch:
    """`Samples` over plain data: a matrix for a sparse field, a list for any other."""

    def __init__(self, data, *, labels=None, totals=None, panels=None, obs=None, seed=0):
        self.data, self.columns, self.seed = data, obs or {}, seed
        self.size = len(next(iter(data.values())))
        self.labels = np.zeros(self.size, np.int64) if labels is None else np.array(labels)
        self.panel_rows = np.zeros(self.size, np.int64) if panels is None else np.array(panels)
        self.recorded = totals
        self.lent = []

    def __len__(self):
        return self.size

    def seeds(self):
        return np.random.SeedSequence(self.seed).generate_state(self.size, np.uint64)

    def totals(self):
        if self.recorded is None:
            return np.nansum(self.data["x"], axis=1, dtype=np.float64)
        return np.array(self.recorded, np.float64)

    def panels(self):
        return self.panel_rows

    def obs(self, column):
        return self.columns[column]

    def sparse(self, field):
        rows = sp.csr_matrix(self.data[field], dtype=np.float32)
        return SparseRows(rows.indptr, rows.indices, rows.data, rows.shape[1])

    def use_rows(self, field, use):
        """Give the rows as plain members, which NumPy writes."""
        indptr, indices, values, width = self.sparse(field)
        members = []
        for row in map(slice, indptr[:-1], indptr[1:]):
            members += [None, npy_of(indices[row].astype(np.uint32)), npy_of(values[row])]
        buffer, starts, sizes = self._pack(members)
        stored = Field(field, "sparse", "float32")
        samples = SampleBuffer(buffer, self.size, MemberSlots([stored]), raise_damaged)
        samples.found[:] = np.column_stack([starts, sizes]).reshape(-1, 3, 2)
        return samples.use_rows(stored, np.arange(self.size), width, True, use)

    def arrays(self, field):
        items = self.data[field]
        first = next(item for item in items if item is not None)
        shapes = [(0,) * first.ndim if item is None else item.shape for item in items]
        buffer, starts, _ = self._pack([None if a is None else a.tobytes() for a in items])
        return Arrays(buffer, starts, np.array(shapes, np.int64), first.dtype)

    def blobs(self, field):
        return Blobs(*self._pack(self.data[field]), np.zeros(self.size, np.int64))

    def empty(self, shape, dtype):
        out = np.empty(shape, dtype)
        out.reshape(-1).view(np.uint8)[:] = 0xAB
        return out

    def _pack(self, items):
        """Lay the items out unaligned, as nothing promises otherwise."""
        buffer, starts = bytearray(), []
        for item in items:
            buffer += b"\xee" * 3
            starts.append(-1 if item is None else len(buffer))
            buffer += item or b""
        self.lent.append(np.frombuffer(buffer, np.uint8))
        return self.lent[-1], np.array(starts), np.array([len(item or b"") for item in items])


def field_of(name, items):
    if isinstance(items, np.ndarray):
        return Field(name, "sparse", "float32")
    present = [item for item in items if item is not None]
    optional = len(present) < len(items)
    if isinstance(present[0], bytes):
        return Field(name, "bytes", extensions=("bin",), optional=optional)
    axes = zip(*(item.shape for item in present), strict=True)
    shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
    kind = "ragged" if None in shape else "array"
    return Field(name, kind, present[0].dtype.name, shape, optional=optional)


def context_of(
    data, *, genes=None, measured=None, values="counts", var=None, classes=("a",), statistics=None
):
    width = data["x"].shape[1] if "x" in data else 0
    schema = SimpleNamespace(var=make_var(width) if var is None else var, encoders={"donor": None})
    return ShardSetInfo(
        fields=tuple(field_of(name, items) for name, items in data.items()),
        classes=classes,
        values=values if width else None,
        n_genes=width,
        genes=None if genes is None else np.array(genes, np.int64),
        panels=np.ones((1, width), bool) if measured is None else np.array(measured, bool),
        schema=lambda: schema,
        statistics=lambda: statistics,
    )


def run(collator, data, *, labels=None, totals=None, panels=None, obs=None, seed=0, **context):
    """Collate one batch, then spoil the memory that the loader would reuse."""
    data = data if isinstance(data, dict) else {"x": data}
    samples = Batch(data, labels=labels, totals=totals, panels=panels, obs=obs, seed=seed)
    batch = collator.bind(context_of(data, **context)).collate(samples)
    for buffer in samples.lent:
        buffer[:] = 0xCD
    return batch
