"""Damage with recomputed checksums. Samples may then change, but no kernel may leave its buffers.

Buffers are allocated next to guard pages, so an access out of bounds crashes the trial.
"""

import contextlib
import random
import struct
import sys
from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
from builders import run_cli
from format_reader import decode_row
from shard_sets import ENTRY_BYTES, manifest_of, reseal, write_manifest

from campaign.guards import guarded
from campaign.reads import KINDS, READS, TOKENS, SmallShardSet
from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import ShardifyError, unpack
from shardify._loading.buffers import BufferPool
from shardify._store.codec import row_codec
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.row_simd import LANES

_NUMBERS = [-1, 0, 1, 255, 511, 512, 65535, 65536]
_NUMBERS += [2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**47, 2**63 - 1]
_VALUES = [*_NUMBERS, None, True, 1.5, "", "x", "bytes", "packed", "uint8", [], [None], {}]
_WIDTH = 40_000


class _GuardedNumpy(ModuleType):
    """NumPy, except that `empty` and `zeros` allocate beside a guard page."""

    def __init__(self, allocate: Any) -> None:
        vars(self).update(vars(np), empty=allocate, zeros=allocate)


def _guard_allocations(at_end: bool) -> None:
    """Guard whatever reading and collating allocate. Their kernels must be compiled already."""
    allocate = partial(guarded, at_end=at_end)
    numpy = _GuardedNumpy(allocate)
    for name, module in list(sys.modules.items()):
        if name.startswith(
            ("shardify._native.", "shardify._store.", "shardify._collate.", "shardify._loading.")
        ):
            module.np = numpy
    BufferPool.empty = staticmethod(allocate)
    defaults = SampleBuffer.sparse.__defaults__
    SampleBuffer.sparse.__defaults__ = (*defaults[:-1], allocate)


def _corrupt(data: bytearray, at: int, rng: random.Random) -> None:
    """Overwrite a few bytes with something that a length or an offset might be."""
    number = rng.choice(_NUMBERS) % 2**64
    new = rng.choice(
        [
            rng.randbytes(1),
            bytes([(data[at] + rng.choice([-1, 1])) % 256]),
            number.to_bytes(8, "little")[: rng.choice([1, 2, 4, 8])],
            b"%d" % rng.choice([0, 7, 9, 77777, number]),
        ]
    )[: len(data) - at]
    data[at : at + len(new)] = new


def _sensitive_offset(name: str, data: bytearray, rng: random.Random) -> int:
    """Choose a byte that probably holds a length or an offset, rather than padding or a value."""
    if name.endswith(".tar"):
        headers = [at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"]
        header = rng.choice(headers)
        end = 512 + max(int(data[header + 124 : header + 135].strip(b"\0"), 8), 1)
        spans = [(0, 24), (124, 135), (512, 544), (512, 544), (512, 660), (512, end)]
        return header + rng.randrange(*rng.choice(spans))
    if size := ENTRY_BYTES.get(name.rpartition("/")[2]):
        inside_entry = [0, 0, 1, 7, 8] if size > 12 else [0, 7]
        return rng.randrange(0, len(data), size) + rng.choice(inside_entry)
    return rng.randrange(len(data))


def _json_items(item: Any) -> Iterator[tuple[Any, Any]]:
    """Yield `(container, key)` for every value in nested JSON, except inside `provenance`."""
    for key, value in item.items() if isinstance(item, dict) else enumerate(item):
        yield item, key
        if isinstance(value, dict | list) and key != "provenance":
            yield from _json_items(value)


def _forge(shards: SmallShardSet, kind: str, rng: random.Random) -> None:
    if kind == "manifest":
        content = manifest_of(shards.out)
        section = content[rng.choice(["fields", "parts", "parts", "shardlist"])]
        item, key = rng.choice(list(_json_items(section)))
        near = [item[key] + 1, item[key] - 1] * 9 if type(item[key]) is int else []
        item[key] = rng.choice(_VALUES + near)
        write_manifest(shards.out, content)
        return
    name = rng.choice(shards.of_kind(kind))
    data = bytearray(shards.files[name])
    for at in [_sensitive_offset(name, data, rng) for _ in range(rng.randint(1, 3))]:
        _corrupt(data, at, rng)
    (shards.out / name).write_bytes(data)
    reseal(shards.out)


def _trial(shards: SmallShardSet, kind: str, number: int, rng: random.Random) -> tuple[str, str]:
    shards.restore()
    _forge(shards, kind, rng)
    _guard_allocations(at_end=number % 4 < 3)
    refused = run_cli("verify", shards.out).status
    for read in (*READS.values(), TOKENS):
        try:
            list(read(shards.out))
        except ShardifyError:
            refused = True
    return REFUSED if refused else RIGHT, ""


def _random_row(rng: random.Random) -> bytearray:
    draw = np.random.default_rng(rng.getrandbits(64))
    columns = np.unique(draw.integers(rng.choice([99, _WIDTH]), size=rng.randrange(70)))
    values = draw.geometric(rng.choice([0.5, 0.1, 0.01]), len(columns)).astype(np.float64)
    code = rng.choice([row_codec.U16] * 7 + list(range(1, 8)))
    out = np.empty(row_codec.most_bytes(1, len(columns)), np.uint8)
    end = row_codec.encode_row(out.ctypes.data, columns.astype(np.int32), values, code)
    return bytearray(out[: end - out.ctypes.data])


def _decoder_trial(number: int, rng: random.Random) -> tuple[str, str]:
    """The kernel gets exactly the room that it asks for, and must agree with a plain decoder."""
    row, at_end = _random_row(rng), number % 4 < 3
    for _ in range(rng.randint(1, 3)):
        _corrupt(row, rng.randrange(rng.choice([row_codec.HEADER, *[len(row)] * 3])), rng)
    if rng.random() < 0.1:
        del row[rng.randrange(len(row)) :]
    buffer = guarded(len(row) + LANES, np.uint8, at_end=at_end)
    buffer[: len(row)] = row
    room = min(int.from_bytes(row[:4], "little"), len(row))
    columns, values = (guarded(room + LANES, kind, at_end=at_end) for kind in (np.int32, float))
    n = row_codec.decode_row(buffer.ctypes.data, len(row), columns.ctypes.data, values, _WIDTH)

    sample = bytearray(b"\0\0\0\0\x05x/row" + struct.pack("<I", len(row)) + row)
    _corrupt(sample, rng.randrange(len(sample)), rng)
    with contextlib.suppress(ShardifyError):
        unpack({"packed": sample})
    if n < 0:
        return REFUSED, ""
    theirs = decode_row(bytes(row))
    if not all(map(partial(np.array_equal, equal_nan=True), (columns[:n], values[:n]), theirs)):
        raise WrongSamples(f"the decoders disagree on {row.hex()}")
    assert (np.diff(columns[:n], prepend=-1, append=_WIDTH) > 0).all(), row.hex()
    return RIGHT, ""


def run(settings: Settings) -> Iterator[Result]:
    shards = SmallShardSet(settings.folder)
    list(TOKENS(shards.out))
    for kind in KINDS:
        trial = partial(_trial, shards, kind)
        yield run_trials(settings, f"Forged {kind}", settings.count(60, 4), trial)
    yield run_trials(settings, "Fuzzed packed rows", settings.count(20_000), _decoder_trial)
