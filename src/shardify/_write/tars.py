"""The write pass: spilled records to whole tars."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from shardify._native.crc import crc32, running_crcs
from shardify._schema.classes import ClassName
from shardify._store import entries
from shardify._store import manifest as names
from shardify._store.codec import npy, scan, tar
from shardify._store.codec.decode import SLACK, SampleBuffer
from shardify._store.codec.members import PACKED, MemberSlots, own_member, plain_pair, sections_of
from shardify._store.codec.pieces import Piece, join
from shardify._store.manifest import Manifest, Shard
from shardify._write.files import replacing, write_bytes
from shardify._write.job import Job, Task
from shardify._write.spill import batches, gather

WHERE = np.dtype(
    [
        *[(name, "<i8") for name in ("row", "offset")],
        ("digest", "<u8"),
        *[(name, "<i4") for name in ("label", "task", "size")],
    ]
)
"""For each position: its row, its class, and where its record is."""

_NAME_OPENING = b'{"name": "'
_PIECE_BYTES = 1 << 20
_MEMBER_BYTES = 256


@dataclass(frozen=True)
class TarLayout:
    """What the write pass works from.

    Attributes:
        addition: A manifest of the new part alone. It lacks the index and the tars' checksums.
        spill_sizes: Of each encode task's file.
        tasks: The first and the last shard (exclusive) of each task.
    """

    addition: Manifest
    spill_sizes: list[int]
    tasks: list[tuple[int, int]]

    def save(self, job: Job) -> None:
        write_bytes(job.work / "layout.json", json.dumps(asdict(self)).encode(), durable=True)

    @classmethod
    def load(cls, job: Job) -> "TarLayout | None":
        path = job.work / "layout.json"
        if not path.exists():
            return None
        content = json.loads(path.read_bytes())
        return cls(**content | {"addition": names.from_json(content["addition"])})


def _class_texts(labels: np.ndarray, classes: Sequence[ClassName]) -> tuple[Piece, Piece]:
    """Each sample's `cls` member, and what follows the name in its JSON."""
    distinct, which = np.unique(labels, return_inverse=True)
    codes = [str(code).encode() for code in distinct.tolist()]
    named = [classes[code] if code >= 0 else None for code in distinct.tolist()]
    closings = [f'", "class": {json.dumps(name)}}}'.encode() for name in named]
    return Piece.of_bytes(codes).take(which), Piece.of_bytes(closings).take(which)


def _gene_dtype(width: int) -> np.dtype:
    return np.dtype(np.uint16 if width <= 1 << 16 else np.uint32)


def sizes_of(
    facts: np.ndarray,
    labels: np.ndarray,
    name_sizes: np.ndarray,
    job: Job,
    encoding: str,
    dtypes: Mapping[str, str],
    classes: Sequence[ClassName],
) -> np.ndarray:
    """The bytes that each sample will take in its tar."""
    if encoding == PACKED:
        return tar.stored_size(facts["size"].astype(np.int64))
    codes, closings = _class_texts(labels, classes)
    sizes = facts["members"] + tar.stored_size(codes.sizes)
    sizes += tar.stored_size(len(_NAME_OPENING) + name_sizes + closings.sizes)
    for place, dtype in enumerate(dtypes.values()):
        nonzeros = facts["nonzeros"][:, place].astype(np.int64)
        for itemsize in (_gene_dtype(job.width).itemsize, np.dtype(dtype).itemsize):
            sizes += tar.stored_size(npy.header_size(1) + nonzeros * itemsize) * (nonzeros >= 0)
    return sizes


def _packed_members(records: Piece, where: np.ndarray) -> list[Piece]:
    label = Piece.of_rows(np.array(where["label"], "<i4"))
    rest = Piece(
        records.buffer, records.starts + scan.CLASS_BYTES, records.sizes - scan.CLASS_BYTES
    )
    return tar.member(where["row"], PACKED, [label, rest])


def _plain_members(
    records: Piece, where: np.ndarray, named: Piece, addition: Manifest
) -> list[Piece]:
    fields, part, keys = addition.fields, addition.parts[0], where["row"]
    slots, everyone = MemberSlots(fields), np.arange(len(keys))
    scanned = SampleBuffer.of_records(records, slots)
    pieces = []
    for field in fields:
        found = scanned.found[:, slots.of[field.name]]
        if field.kind == "sparse":
            rows = scanned.sparse(field, everyone, part.genes, part.dtypes[field.name])
            edges, present = rows.indptr.astype(np.int64), found[:, 0, 0] >= 0
            vectors = rows.indices.astype(_gene_dtype(part.genes)), rows.values
            for name, vector in zip(plain_pair(field.stem), vectors, strict=True):
                content = Piece.of_ends(vector.view(np.uint8), edges[1:] * vector.itemsize)
                header = npy.headers(vector.dtype, np.diff(edges)[:, None])
                pieces += tar.member(keys, name, [header, content], present)
            continue
        for slot, name in enumerate(sections_of(field)):
            starts, sizes = found[:, slot].T
            if (present := starts >= 0).any():
                pieces += tar.member(keys, name, [Piece(records.buffer, starts, sizes)], present)
    codes, closings = _class_texts(where["label"], addition.classes)
    opening = Piece.of_bytes([_NAME_OPENING]).take(np.zeros(len(keys), np.int64))
    pieces += tar.member(keys, own_member("cls", fields), [codes])
    return pieces + tar.member(keys, own_member("json", fields), [opening, named, closings])


def _samples(task: Task, layout: TarLayout, first: int, edges: np.ndarray) -> Iterator[Piece]:
    """The tar bytes of the samples from position `first` on, in pieces that cross no edge."""
    job, addition = task.job, layout.addition
    where = job.array("where", slice(first, first + edges[-1]))
    plain = addition.parts[0].encoding != PACKED
    if plain:
        name_edges = job.array("name-edges", slice(first, first + edges[-1] + 1))
        text = job.array("names", slice(name_edges[0], name_edges[-1]))
        named = Piece.of_ends(text, name_edges[1:] - name_edges[0])
    buffer = np.empty(min(job.memory // 2, where["size"].sum(dtype=np.int64)) + SLACK, np.uint8)
    out = np.empty(16 * _PIECE_BYTES, np.uint8)
    for held in batches(where["size"], job.memory // 2):
        records = gather(job, layout.spill_sizes, where[held], buffer)
        for some in batches(records.sizes + _MEMBER_BYTES, _PIECE_BYTES):
            task.check()
            own = slice(held.start + some.start, held.start + some.stop)
            if plain:
                pieces = _plain_members(records.take(some), where[own], named.take(own), addition)
            else:
                pieces = _packed_members(records.take(some), where[own])
            joined = join(pieces, out)
            inside = edges[(edges > own.start) & (edges < own.stop)] - own.start
            for start, stop in zip([0, *inside], [*inside, len(joined.sizes)], strict=True):
                yield joined.take(slice(start, stop))


def write(task: Task) -> None:
    """Stage the task's tars, and record their checksums and their entries of the index."""
    job, layout = task.job, TarLayout.load(task.job)
    assert layout is not None
    begin, end = layout.tasks[task.number]
    shards = layout.addition.shardlist[begin:end]
    first = sum(shard.nsamples for shard in layout.addition.shardlist[:begin])
    edges = np.cumsum([0, *(shard.nsamples for shard in shards)])
    index = np.zeros(edges[-1], entries.INDEX)
    index["row"] = job.array("where", slice(first, first + edges[-1]))["row"]
    samples = _samples(task, layout, first, edges)
    crcs = [
        _write_tar(job, shard, samples, index[start:stop])
        for shard, start, stop in zip(shards, edges[:-1], edges[1:], strict=True)
    ]
    job.record("write", task.number, index=index, crcs=np.array(crcs, np.int64))


def _write_tar(job: Job, shard: Shard, samples: Iterator[Piece], index: np.ndarray) -> int:
    done = size = crc = 0
    with replacing(job.staged / shard.url, durable=True) as stream:
        while done < shard.nsamples:
            buffer, starts, sizes = next(samples)
            ends = sizes.cumsum()
            data, own = buffer[starts[0] : starts[0] + ends[-1]], index[done : done + len(ends)]
            own["end"], own["crc"] = size + ends, running_crcs(data, ends, crc)
            stream.write(data.data)
            done, size, crc = done + len(ends), size + len(data), int(own["crc"][-1])
        stream.write(tar.END)
        assert size + len(tar.END) == shard.filesize
    return crc32(tar.END, crc)
