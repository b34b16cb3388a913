"""Small inputs of the formats that are not cells, and helpers that read their samples back."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np

from shardify import Workspace, wds_loader
from shardify._schema.columns import Arrays
from shardify._sources.discover import describe, discover, revive
from shardify._sources.options import ReadOptions


def sources_of(*inputs, **options):
    """The inputs' sources, saved as JSON and reopened, as the tasks of a job reopen them."""
    found = discover(inputs, ReadOptions(**options)).sources
    return [revive(json.loads(json.dumps(describe(s)))) if describe(s) else s for s in found]


def loaded_samples(shards):
    """A dict for each sample in row order, without padding and without the fields that it lacks."""
    samples = []
    for batch in wds_loader(shards, split="all", shuffle=False, batch_size=4):
        for row in range(len(batch["index"])):
            samples.append({})
            for name, field in fields_of(shards).items():
                if name in batch and (value := batch[name][row]) is not None:
                    if field.kind == "ragged" and f"{name}_length" in batch:
                        value = value[: batch[f"{name}_length"][row]]
                    samples[-1][name] = value if isinstance(value, bytes) else np.asarray(value)
    return samples


def fields_of(shards):
    return {field.name: field for field in shards.schema.fields}


def classes_of(shards):
    """Each sample's class, in row order."""
    batches = wds_loader(shards, split="all", shuffle=False)
    return [shards.classes[code] for batch in batches for code in batch["label"]]


def blocks_of(source, start=0, stop=None, memory=10**8):
    with tempfile.TemporaryDirectory() as folder:
        workspace = Workspace(memory, Path(folder, "scratch"))
        for task in range(source.preparations(memory)):
            source.prepare(task, workspace)
        yield from source.read(start, len(source.obs()) if stop is None else stop, workspace)


def samples_of(source, *args, **kwargs):
    """A dict for each sample, without the fields that it lacks."""
    samples = []
    for block in blocks_of(source, *args, **kwargs):
        columns = {name: _listed(column) for name, column in block.items()}
        for values in zip(*columns.values(), strict=True):
            samples.append({k: v for k, v in zip(columns, values, strict=True) if v is not None})
    return samples


def _listed(column):
    if not isinstance(column, Arrays):
        return list(column)
    places = zip(column.starts, column.shapes, strict=True)
    return [np.ndarray(shape, column.dtype, column.buffer, start) for start, shape in places]


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, value in theirs.items():
            if isinstance(value, bytes | tuple):
                assert ours[name] == value
            else:
                np.testing.assert_array_equal(ours[name], value, strict=True)


def write_chunk(path, rows=7, width=12, seed=0, save=np.savez_compressed):
    rng = np.random.default_rng(seed)
    arrays = {
        "signal": rng.normal(size=(rows, width)).astype(np.float32),
        "kmer": rng.integers(-4, 4, (rows, 3, 2), dtype=np.int8),
        "score": rng.random(rows).astype(np.float32),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path, **arrays)
    return [{name: values[row] for name, values in arrays.items()} for row in range(rows)]


def write_session(folder, trials=4, neurons=3, seed=0, signals=("images", "neural")):
    rng = np.random.default_rng(seed)
    folder.mkdir(parents=True, exist_ok=True)
    samples = []
    with h5py.File(folder / "data.hdf5", "w") as file:
        for trial in range(trials):
            steps = int(rng.integers(2, 9))
            every = {
                "images": rng.integers(0, 256, (steps, 1, 4, 5), dtype=np.uint8),
                "neural": rng.normal(size=(steps, neurons)).astype(np.float32),
            }
            samples.append({signal: every[signal] for signal in signals})
            for signal, values in samples[-1].items():
                file.create_dataset(f"{signal}/trial_{trial}", data=values, compression="gzip")
    return samples


def write_files(root, names):
    """Each file holds its own name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    mode = "w:gz" if path.name.endswith("gz") else "w"
    with tarfile.open(path, mode, format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def mutations(data, count, alphabet=None, seed=0):
    """Copies with a few bytes changed, put in or taken out, or with the end cut off."""
    rng = np.random.default_rng(seed)
    alphabet = alphabet or bytes(range(256))
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(rng.integers(1, 4)):
            at, kind = int(rng.integers(len(copy) + 1)), rng.integers(10)
            byte = bytes([alphabet[rng.integers(len(alphabet))]])
            if kind == 0:
                del copy[at:]
            else:
                copy[at : at + (kind > 3)] = b"" if kind == 9 else byte
        yield bytes(copy)
