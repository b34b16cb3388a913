"""A source with every kind of field, and ways to forge a shard set so that its checksums hold."""

import hashlib
import json
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp

import shardify
from shardify import Field

ENTRY_BYTES = {"index.bin": 24, "order.bin": 12, "totals.bin": 12}


class Everything(shardify.Source):
    """Cells with a layer, fixed and ragged arrays, and bytes. `samples` is what they hold."""

    def __init__(self, title, size=24, *, genes=700, classes=3, seed=0, most=70_000):
        rng = np.random.default_rng(seed)
        self.title, self.ids = title, np.array([f"gene{i}" for i in range(genes)], object)
        self.kinds = [None, *(f"type {i % classes}" for i in rng.permutation(size - 1))]
        self.samples = []
        for row in range(size):
            filled = rng.random(genes) < [0.1, 0.004, 0.3, 0][row % 4]
            counts = rng.geometric(0.15, genes) if row % 6 else rng.integers(1, most, genes)
            self.samples.append(
                {
                    "x": (counts * filled).astype(np.float32),
                    "scaled": (rng.normal(size=genes) * filled).astype(np.float32),
                    "Embedding": rng.normal(size=(2, 3)).astype(np.float16),
                    "score": np.array(rng.random()),
                    "signal": rng.integers(-9, 9, (row % 5, 2), np.int8) if row % 3 else None,
                    "picture": (["jpg", "png"][row % 2], rng.bytes(row * 40)) if row % 5 else None,
                }
            )

    @property
    def name(self):
        return self.title

    def fields(self):
        return [
            Field("x", "sparse", "float32"),
            Field("scaled", "sparse", "float32"),
            Field("Embedding", "array", "float16", (2, 3)),
            Field("score", "array", "float64"),
            Field("signal", "ragged", "int8", (None, 2), optional=True),
            Field("picture", "bytes", extensions=("jpg", "png"), optional=True),
        ]

    def obs(self):
        names = [f'{self.title} "{row}"' for row in range(len(self.samples))]
        return pd.DataFrame({"cell_type": pd.Categorical(self.kinds)}, index=names)

    def genes(self):
        return pd.DataFrame(index=self.ids)

    def read(self, start, stop, workspace):
        block = {name: [s[name] for s in self.samples[start:stop]] for name in self.samples[0]}
        for name in ("x", "scaled"):
            block[name] = sp.csr_matrix(np.stack(block[name]))
        yield block


def convert_everything(out, encodings=("plain", "packed")):
    """A part in each encoding, each with more genes and classes. Returns each row's fields."""
    rows = []
    for part, encoding in enumerate(encodings):
        source = Everything(f"part{part}", genes=700 + 9 * part, classes=3 + part, seed=part)
        options = {"append": True} if part else {"val": 0.25, "shard_size": "40KB"}
        shards = shardify.convert(source, out, encoding=encoding, quiet=True, **options)
        for sample, kind in zip(source.samples, source.kinds, strict=True):
            label = shards.classes.index(kind) if kind else -1
            picture = sample["picture"] and sample["picture"][1]
            rows.append(sample | {"picture": picture, "label": label, "index": len(rows)})
    for row in rows:
        for name in ("x", "scaled"):
            row[name] = np.pad(row[name], (0, len(source.ids) - len(row[name])))
    return rows


def same_sample(found, expected):
    """Whether `found` has the value that `expected` has under each of its own keys."""
    return all(
        np.array_equal(value, expected[name]) and value.dtype == expected[name].dtype
        if isinstance(value, np.ndarray) and isinstance(expected[name], np.ndarray)
        else type(value) is type(expected[name]) and value == expected[name]
        for name, value in found.items()
    )


def manifest_of(folder):
    return json.loads(Path(folder, "manifest.json").read_bytes())


def write_manifest(folder, content):
    """With the checksum that fits it."""
    body = json.dumps({key: value for key, value in content.items() if key != "sha256"})[1:]
    digest = hashlib.sha256(body.encode()).hexdigest()
    Path(folder, "manifest.json").write_bytes(f'{{"sha256": "{digest}",\n{body}'.encode())


def reseal(folder):
    """Make every checksum fit whatever the files now hold."""
    folder, manifest = Path(folder), manifest_of(folder)
    shards = iter(manifest["shardlist"])
    for part in manifest["parts"]:
        path = folder / part["files"]["index.bin"]["url"]
        index, position = bytearray(path.read_bytes()), 0
        while position < part["samples"]:
            shard = next(shards)
            data = (folder / shard["url"]).read_bytes()
            for at in range(24 * position, 24 * (position := position + shard["nsamples"]), 24):
                (end,) = struct.unpack_from("<q", index, at)
                struct.pack_into("<I", index, at + 16, zlib.crc32(data[:end]))
        path.write_bytes(index)
        for name in ENTRY_BYTES.keys() & part["files"].keys():
            _seal_entries(folder, part["files"][name]["url"], ENTRY_BYTES[name])
    tables = [file for part in manifest["parts"] for file in part["files"].values()]
    for file in filter(None, [*manifest["shardlist"], *tables, manifest["statistics"]]):
        data = (folder / file["url"]).read_bytes()
        file.update(filesize=len(data), crc32=zlib.crc32(data))
    write_manifest(folder, manifest)


def _seal_entries(folder, url, size):
    data, seed = bytearray((folder / url).read_bytes()), zlib.crc32(url.encode())
    for number, at in enumerate(range(0, len(data), size)):
        check = zlib.crc32(data[at : at + size - 4], (seed + number) % 2**32)
        struct.pack_into("<I", data, at + size - 4, check)
    (folder / url).write_bytes(data)
