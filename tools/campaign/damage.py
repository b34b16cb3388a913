"""Accidents to a finished shard set: each read is right or names the file, as `verify` does."""

import json
import random
from collections.abc import Iterator
from functools import partial

from builders import run_cli

from campaign.reads import KINDS, READS, Specimen, plain
from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import ShardifyError

_UNITS = {"index.bin": 24, "order.bin": 12, "totals.bin": 12, ".tar": 512}

Changes = dict[str, bytes | None]


def _flip(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    data = bytearray(files[name])
    data[rng.randrange(len(data))] ^= rng.choice([1 << rng.randrange(8), rng.randrange(1, 256)])
    return {name: bytes(data)}


def _truncate(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    size = len(files[name])
    return {
        name: files[name][: rng.choice([0, size - 1, max(size - 1024, 0), rng.randrange(size)])]
    }


def _delete(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    return {name: None}


def _swap_files(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    """With one of the nearest in size, since another size is too easy to see."""
    others = [other for other in files if files[other] != files[name]]
    others.sort(key=lambda other: abs(len(files[other]) - len(files[name])))
    other = rng.choice(others[:2])
    return {name: files[other], other: files[name]}


def _swap_blocks(files: dict[str, bytes], name: str, rng: random.Random) -> Changes:
    """Two whole entries or tar blocks, each of which is sound in itself."""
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


def _read(specimen: Specimen, way: str, changes: Changes) -> bool:
    """Whether it was refused."""
    expected, count = specimen.expected[way], 0
    try:
        for count, found in enumerate(READS[way](specimen.out), 1):
            if [plain(found)] != expected[count - 1 : count]:
                raise WrongSamples(f"reading {way} gave wrong samples with {[*changes]} damaged")
    except ShardifyError as error:
        assert any(name in str(error) for name in changes), f"{error} names none of {[*changes]}"
        return True
    if count != len(expected):
        raise WrongSamples(f"reading {way} ended early with {[*changes]} damaged")
    return False


def _trial(specimen: Specimen, kind: str, number: int, rng: random.Random) -> tuple[str, str]:
    specimen.restore()
    what, accident = _ACCIDENTS[number % len(_ACCIDENTS)]
    changes = accident(specimen.files, rng.choice(specimen.of_kind(kind)), rng)
    for name, data in changes.items():
        (specimen.out / name).unlink()
        if data is not None:
            (specimen.out / name).write_bytes(data)
    refusals = [_read(specimen, way, changes) for way in READS]
    ran = run_cli("verify", specimen.out, "--json")
    named = json.loads(ran.out)["damaged"].keys()
    assert ran.status == 1 and named == (changes.keys() & {"manifest.json"} or changes.keys())
    return REFUSED if any(refusals) else RIGHT, what


def run(settings: Settings) -> Iterator[Result]:
    specimen = Specimen(settings.folder)
    for kind in KINDS:
        count = settings.count(1000 // len(KINDS), len(_ACCIDENTS))
        yield run_trials(settings, f"Damaged {kind}", count, partial(_trial, specimen, kind))
