"""Reading a shard set without shardify, to have something to compare it with."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import scipy.sparse as sp


def manifest_of(out):
    return json.loads((Path(out) / "manifest.json").read_text())


def samples_in(path):
    """Each sample of a tar, in order, as bytes by extension."""
    samples = {}
    with tarfile.open(path) as archive:
        for member in archive:
            key, extension = member.name.split(".", 1)
            sample = samples.setdefault(key, {"__key__": key})
            sample[extension] = archive.extractfile(member).read()
    return list(samples.values())


def stored_samples(out):
    shards = manifest_of(out)["shardlist"]
    return [sample for shard in shards for sample in samples_in(Path(out) / shard["url"])]


def npy(data):
    return data if isinstance(data, np.ndarray) else np.load(io.BytesIO(data))


def matrix_of(samples, width):
    """Plain samples as CSR, by key."""
    samples = sorted(samples, key=lambda sample: sample["__key__"])
    assert [int(sample["__key__"]) for sample in samples] == list(range(len(samples)))
    genes, counts = ([npy(s[name]) for s in samples] for name in ("genes.npy", "counts.npy"))
    indptr = np.cumsum([0, *map(len, genes)])
    arrays = np.concatenate(counts), np.concatenate(genes).astype(np.int64), indptr
    return sp.csr_matrix(arrays, shape=(len(samples), width))


def assert_same_matrix(found, expected):
    """`found` holds just the non-zeros of `expected`, sorted, and exactly."""
    expected = sp.csr_matrix(expected, copy=True)
    expected.sum_duplicates()
    expected.eliminate_zeros()
    assert found.shape == expected.shape
    np.testing.assert_array_equal(found.indptr, expected.indptr)
    np.testing.assert_array_equal(found.indices, expected.indices)
    np.testing.assert_array_equal(found.data.astype(expected.dtype), expected.data)
    np.testing.assert_array_equal(found.data, expected.data)
