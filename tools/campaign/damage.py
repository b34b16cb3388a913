"""Accidental damage to a finished shard set.

Every read must give the right samples or name a damaged file, and `verify` must name all of them.
"""

import json
import random
from collections.abc import Iterator
from functools import partial

from builders import run_cli

from campaign.reads import KINDS, READS, SmallShardSet, comparable
from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import ShardifyError

_UNITS = {"index.bin": 24, "order.bin": 12, "totals.bin": 12, ".tar": 512}

Changes = dict[str, bytes | None]
"""The new content of each changed file, or None to delete it."""


def _flip(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    data = bytearray(files[name])
    data[rng.randrange(len(data))] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return {name: bytes(data)}


def _truncate(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    size = len(files[name])
    kept = rng.choice([0, size - 1, max(size - 1024, 0), rng.randrange(size)])
    return {name: files[name][:kept]}


def _delete(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    return {name: None}


def _swap_files(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    """Swap it with a file of a similar size, since another size is too easy to detect."""
    others = [other for other in files if files[other] != files[name]]
    others.sort(key=lambda other: abs(len(files[other]) - len(files[name])))
    other = rng.choice(others[:2])
    return {name: files[other], other: files[name]}


def _swap_blocks(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    """Swap two whole entries or tar blocks, each of which is valid in itself."""
    data = files[name]
    unit = next((unit for ending, unit in _UNITS.items() if name.endswith(ending)), 1)
    blocks = [data[at : at + unit] for at in range(0, len(data), unit)]
    a = rng.randrange(len(blocks))
    b = rng.choice([n for n, block in enumerate(blocks) if block != blocks[a]])
    blocks[a], blocks[b] = blocks[b], blocks[a]
    return {name: b"".join(blocks)}


_ACCIDENTS = [
    ("flips", _flip),
    ("truncations", _truncate),
    ("swaps", _swap_files),
    ("deletions", _delete),
    ("flips", _flip),
    ("swaps", _swap_blocks),
    ("flips", _flip),
]


def _read(shards: SmallShardSet, way: str, changes: Changes) -> bool:
    """Read in one way, check what arrives, and return whether the read ended in an error."""
    expected, count = shards.expected[way], 0
    try:
        for count, found in enumerate(READS[way](shards.out), 1):
            if [comparable(found)] != expected[count - 1 : count]:
                raise WrongSamples(f"reading {way} gave wrong samples with {[*changes]} damaged")
    except ShardifyError as error:
        assert any(name in str(error) for name in changes), f"{error} names none of {[*changes]}"
        return True
    if count != len(expected):
        raise WrongSamples(f"reading {way} ended early with {[*changes]} damaged")
    return False


def _trial(shards: SmallShardSet, kind: str, number: int, rng: random.Random) -> tuple[str, str]:
    shards.restore()
    what, accident = _ACCIDENTS[number % len(_ACCIDENTS)]
    changes = accident(shards.files, rng.choice(shards.of_kind(kind)), rng)
    for name, data in changes.items():
        (shards.out / name).unlink()
        if data is not None:
            (shards.out / name).write_bytes(data)
    refusals = [_read(shards, way, changes) for way in READS]
    ran = run_cli("verify", shards.out, "--json")
    named = json.loads(ran.out)["damaged"].keys()
    assert ran.status == 1 and named == (changes.keys() & {"manifest.json"} or changes.keys())
    return REFUSED if any(refusals) else RIGHT, what


def run(settings: Settings) -> Iterator[Result]:
    shards = SmallShardSet(settings.folder)
    for kind in KINDS:
        count = settings.count(1000 // len(KINDS), len(_ACCIDENTS))
        yield run_trials(settings, f"Damaged {kind}", count, partial(_trial, shards, kind))
