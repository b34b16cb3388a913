"""The write pass: read records back from the spill in stored order, and write them as tars.

A record is already a packed sample, except for its class. For the plain encoding, it is decoded
and becomes several members. The layout has to know every tar's size in advance, so the functions
that predict a sample's size are here too, each beside the function that makes its members.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardify._native.crc import crc32, running_crcs
from shardify._schema.classes import ClassName
from shardify._store import entries
from shardify._store import manifest as manifests
from shardify._store.codec import npy, tar
from shardify._store.codec.decode import SLACK, SampleBuffer
from shardify._store.codec.members import PACKED, MemberSlots, own_member, plain_pair, sections_of
from shardify._store.codec.pieces import Piece, join
from shardify._store.codec.scan import CLASS_BYTES
from shardify._store.manifest import Manifest, Shard
from shardify._write.job import Job, Task, edges_of
from shardify._write.output_folder import create_file, write_bytes
from shardify._write.passes.encode import read_spill, slices_by_size
from shardify._write.passes.neighbours import with_neighbours

LOCATIONS = "where"
"""A job's array with an `encode.LOCATION` for each position."""

NAMES, NAME_ENDS = "names", "name-ends"
"""For the plain encoding, a job's arrays with the bytes of all names, and where each one ends."""

_JSON_START = b'{"name": "'
_CHUNK_BYTES = 1 << 20
"""About this many bytes of records are turned into members at once."""

_MIN_SAMPLE_BYTES = 256
"""Added to each record's size when chunks are cut, since even a tiny record needs tar headers."""


@dataclass(frozen=True)
class TarLayout:
    """What the write pass works from.

    Attributes:
        addition: A manifest of the new part alone. It lacks the index and the tars' checksums.
        spill_sizes: The size of each encode task's spill file.
        tasks: For each write task, the `(start, stop)` of its tars in `addition.shardlist`.
    """

    addition: Manifest
    spill_sizes: list[int]
    tasks: list[tuple[int, int]]

    def save(self, job: Job) -> None:
        write_bytes(job.work / "layout.json", json.dumps(self, default=vars).encode())

    @classmethod
    def load(cls, job: Job) -> "TarLayout | None":
        path = job.work / "layout.json"
        if not path.exists():
            return None
        content = json.loads(path.read_bytes())
        return cls(**content | {"addition": manifests.from_json(content["addition"])})


def write(task: Task) -> None:
    """Stage the task's tars. Its result is their checksums, and their entries of the index."""
    job, layout = task.job, TarLayout.load(task.job)
    assert layout is not None
    start, stop = layout.tasks[task.number]
    shards = layout.addition.shardlist[start:stop]
    first = sum(shard.nsamples for shard in layout.addition.shardlist[:start])
    edges = edges_of([shard.nsamples for shard in shards])
    locations = job.load_array(LOCATIONS, slice(first, first + edges[-1]))
    index = np.zeros(len(locations), entries.INDEX)
    index["row"] = locations["row"]
    chunks = _tar_chunks(task, layout, first, locations, edges)
    crcs = [
        _write_tar(job, shard, chunks, index[edges[number] : edges[number + 1]])
        for number, shard in enumerate(shards)
    ]
    job.save_result("write", task.number, index=index, crcs=np.array(crcs, np.int64))


def _write_tar(job: Job, shard: Shard, chunks: Iterator[Piece], index: np.ndarray) -> int:
    """Write the next samples of `chunks` as one tar, fill in `index`, and return the tar's CRC."""
    done = size = crc = 0
    with create_file(job.staged / shard.url) as stream:
        while done < shard.nsamples:
            buffer, starts, sizes = next(chunks)
            ends = sizes.cumsum()
            data, rows = buffer[starts[0] : starts[0] + ends[-1]], index[done : done + len(ends)]
            rows["end"], rows["crc"] = size + ends, running_crcs(data, ends, crc)
            stream.write(data.data)
            done, size, crc = done + len(ends), size + len(data), int(rows["crc"][-1])
        stream.write(tar.END)
        assert size + len(tar.END) == shard.filesize
    return crc32(tar.END, crc)


def _tar_chunks(
    task: Task, layout: TarLayout, first: int, locations: np.ndarray, edges: np.ndarray
) -> Iterator[Piece]:
    """Yield the tar bytes of the samples at `locations`, whose positions start at `first`.

    `edges` are the places in `locations` where tars start, and no chunk crosses one. Each chunk
    is valid only until the next is asked for.
    """
    job, addition = task.job, layout.addition
    plain = addition.parts[0].encoding != PACKED
    names = _load_names(job, first, len(locations)) if plain else None
    record_bytes = locations["size"].sum(dtype=np.int64)
    buffer = np.empty(min(job.memory // 2, record_bytes) + SLACK, np.uint8)
    out = np.empty(16 * _CHUNK_BYTES, np.uint8)
    for loaded in slices_by_size(locations["size"], job.memory // 2):
        records = read_spill(job, layout.spill_sizes, locations[loaded], buffer)
        for chunk in slices_by_size(records.sizes + _MIN_SAMPLE_BYTES, _CHUNK_BYTES):
            task.raise_if_stopped()
            rows = slice(loaded.start + chunk.start, loaded.start + chunk.stop)
            samples = records.take(chunk)
            if job.options.read.obsp:
                samples = with_neighbours(job, samples, first + rows.start)
            if names is None:
                pieces = _packed_members(samples, locations[rows])
            else:
                pieces = _plain_members(samples, locations[rows], names.take(rows), addition)
            joined = join(pieces, out)
            breaks = edges[(edges > rows.start) & (edges < rows.stop)] - rows.start
            for start, stop in zip([0, *breaks], [*breaks, len(joined.sizes)], strict=True):
                yield joined.take(slice(start, stop))


def _load_names(job: Job, first: int, count: int) -> Piece:
    ends = job.load_array(NAME_ENDS, slice(max(first - 1, 0), first + count))
    start, ends = (ends[0], ends[1:]) if first else (0, ends)
    return Piece.of_ends(job.load_array(NAMES, slice(start, ends[-1])), ends - start)


def packed_sizes(info: np.ndarray) -> np.ndarray:
    """Return the bytes that `_packed_members` will make of each sample."""
    return tar.stored_size(info["size"].astype(np.int64))


def _packed_members(records: Piece, locations: np.ndarray) -> list[Piece]:
    """Make one member of each record, with the class in place of its blank first bytes."""
    label = Piece.of_rows(np.array(locations["label"], "<i4"))
    rest = Piece(records.buffer, records.starts + CLASS_BYTES, records.sizes - CLASS_BYTES)
    return tar.member(locations["row"], PACKED, [label, rest])


def plain_sizes(
    info: np.ndarray,
    labels: np.ndarray,
    name_sizes: np.ndarray,
    classes: Sequence[ClassName],
    dtypes: Mapping[str, str],
    width: int,
) -> np.ndarray:
    """Return the bytes that `_plain_members` will make of each sample."""
    codes, json_ends = _class_texts(labels, classes)
    sizes = info["members"] + tar.stored_size(codes.sizes)
    sizes += tar.stored_size(len(_JSON_START) + name_sizes + json_ends.sizes)
    for number, dtype in enumerate(dtypes.values()):
        nonzeros = info["nonzeros"][:, number].astype(np.int64)
        for itemsize in (_gene_dtype(width).itemsize, np.dtype(dtype).itemsize):
            sizes += tar.stored_size(npy.header_size(1) + nonzeros * itemsize) * (nonzeros >= 0)
    return sizes


def _plain_members(
    records: Piece, locations: np.ndarray, names: Piece, addition: Manifest
) -> list[Piece]:
    """Make a member for each field (two for a sparse one), and then `cls` and `json`."""
    fields, part, keys = addition.fields, addition.parts[0], locations["row"]
    slots, all_samples = MemberSlots(fields), np.arange(len(keys))
    samples = SampleBuffer.of_records(records, slots)
    pieces = []
    for field in fields:
        # The start and size of each of the field's sections. The start is -1 where it is absent.
        spans = samples.found[:, slots.of[field.name]]
        if field.kind == "sparse":
            rows = samples.sparse(field, all_samples, part.genes, part.dtypes[field.name])
            edges, present = rows.indptr.astype(np.int64), spans[:, 0, 0] >= 0
            vectors = rows.indices.astype(_gene_dtype(part.genes)), rows.values
            for name, vector in zip(plain_pair(field.stem), vectors, strict=True):
                content = Piece.of_ends(vector.view(np.uint8), edges[1:] * vector.itemsize)
                header = npy.headers(vector.dtype, np.diff(edges)[:, None])
                pieces += tar.member(keys, name, [header, content], present)
            continue
        for slot, name in enumerate(sections_of(field)):
            starts, sizes = spans[:, slot].T
            if (present := starts >= 0).any():
                pieces += tar.member(keys, name, [Piece(records.buffer, starts, sizes)], present)
    codes, json_ends = _class_texts(locations["label"], addition.classes)
    json_starts = Piece.of_bytes([_JSON_START]).take(np.zeros(len(keys), np.int64))
    pieces += tar.member(keys, own_member("cls", fields), [codes])
    return pieces + tar.member(keys, own_member("json", fields), [json_starts, names, json_ends])


def _class_texts(labels: np.ndarray, classes: Sequence[ClassName]) -> tuple[Piece, Piece]:
    """Return each sample's `cls` member, and the part of its `json` member after its name."""
    distinct, which = np.unique(labels, return_inverse=True)
    codes = [str(code).encode() for code in distinct.tolist()]
    class_names = [classes[code] if code >= 0 else None for code in distinct.tolist()]
    json_ends = [f'", "class": {json.dumps(name)}}}'.encode() for name in class_names]
    return Piece.of_bytes(codes).take(which), Piece.of_bytes(json_ends).take(which)


def _gene_dtype(width: int) -> np.dtype:
    return np.dtype(np.uint16 if width <= 1 << 16 else np.uint32)
