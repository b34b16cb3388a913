"""Whole conversions of damaged inputs, in each published format other than h5ad."""

import random
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import published_inputs as published
from builders import run_cli

from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import open_shards


class _InputKind(NamedTuple):
    """A kind of input.

    Attributes:
        write: Writes one into an empty folder, and returns the path to convert.
        shows: The faults that must never change the cells unnoticed. A flip shows only where there
            is a checksum, and plain text that is cut short can be a whole, smaller file.
    """

    write: Callable[[Path], Path]
    shows: tuple[str, ...]


_KINDS = {
    "parquet inputs": _InputKind(published.write_parquet, ("cut",)),
    "SOMA inputs": _InputKind(published.write_soma, ("cut",)),
    "loom inputs": _InputKind(published.write_loom, ("cut",)),
    "h5mu inputs": _InputKind(published.write_h5mu, ("cut",)),
    "count tables": _InputKind(partial(published.write_count_table, "counts.csv"), ()),
    "gzipped count tables": _InputKind(
        partial(published.write_count_table, "counts.csv.gz"), ("cut", "flip")
    ),
    "alevin-fry outputs": _InputKind(published.write_alevin, ()),
    "tar archives": _InputKind(partial(published.write_archive, "tar"), ("cut", "flip")),
    "zip archives": _InputKind(partial(published.write_archive, "zip"), ("cut", "flip")),
}


class _Trials:
    """The trials of one kind. The libraries start threads, so only the child imports them."""

    def __init__(self, folder: Path, kind: _InputKind) -> None:
        self._folder, self._kind = folder, kind
        self._whole, self._input = folder / "whole", Path()

    def setup(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._whole.mkdir(parents=True)
        self._input = self._kind.write(self._whole).relative_to(self._whole)
        ran = run_cli(self._whole / self._input, self._folder / "out", "--no-label", "--jobs", 1)
        assert ran.status == 0 and _has_the_cells(self._folder / "out"), ran.err

    def run(self, number: int, rng: random.Random) -> tuple[str, str]:
        # A new path each time, since a library may cache what it has read.
        work = self._folder / str(number)
        copy, out = shutil.copytree(self._whole, work / "damaged"), work / "out"
        files = sorted(path for path in copy.rglob("*") if path.is_file() and path.stat().st_size)
        data = bytearray((file := rng.choice(files)).read_bytes())
        fault = "cut" if number % 4 == 3 else "flip"
        if fault == "cut":
            del data[rng.randrange(len(data)) :]
        else:
            for at in rng.choices(
                [at for at, byte in enumerate(data) if byte], k=rng.randint(1, 3)
            ):
                data[at] = rng.randrange(256)
        file.write_bytes(data)
        ran = run_cli(copy / self._input, out, "--no-label", "--jobs", 1)
        if ran.status:
            error = ran.err.partition("Error: ")[2]
            assert str(copy) in error or file.name in error, ran.err
            assert not (out / "manifest.json").exists() and not list(out.glob("*.tar"))
            return REFUSED, ""
        if _has_the_cells(out):
            return RIGHT, ""
        if fault in self._kind.shows:
            raise WrongSamples(f"a {fault} in {file.name} changed the cells, with no error")
        return RIGHT, "changed where the format has no checksum"


def _has_the_cells(out: Path) -> bool:
    shards = open_shards(out)
    rows = shards.__getitems__(np.argsort(shards.obs["_row"].to_numpy()).tolist())
    return np.array_equal([row["x"] for row in rows], published.CELLS.X.toarray())


def run(settings: Settings) -> Iterator[Result]:
    for what, kind in _KINDS.items():
        trials = _Trials(settings.folder / what.replace(" ", "-"), kind)
        yield run_trials(settings, f"Damaged {what}", settings.count(40), trials.run, trials.setup)
