"""Damaged inputs: the tests' own fuzzers under new seeds, and whole conversions of h5ad files."""

import contextlib
import io
import random
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import anndata as ad
import numpy as np
import pytest
from builders import ROOT, make_adata, run_cli

from campaign.trials import REFUSED, RIGHT, Result, Settings, WrongSamples, run_trials
from shardify import open_shards

_FUZZERS = {
    "expressions": ("tables/test_parsers.py", "any_text_gives_rows_or_an_input_error", "rows"),
    "hierarchies": ("tables/test_parsers.py", "a_mangled_hierarchy_is_read", "read_hierarchy"),
    "annotations": ("tables/test_parsers.py", "a_damaged_gene_file_is_read", "damaged"),
    "tables": ("tables/test_parsers.py", "damaged_tables_give_a_table", "mutations"),
    "list files": ("sources/records/test_files.py", "a_damaged_list_gives_listed", "mutations"),
    "npz files": ("sources/records/test_npz.py", "a_damaged_file_gives_its_own_rows", "mutations"),
    "input tars": ("sources/records/test_tars.py", "random_damage_never_loses", "mutations"),
}
"""For each: the test's file, part of its name, and the function that makes or takes its inputs."""


class _Reseeded:
    """A pytest plugin that gives a fuzz test other seeds, and counts its inputs."""

    def __init__(self, function: str, rng: random.Random) -> None:
        self.function, self.rng, self.inputs = function, rng, 0

    @pytest.fixture(autouse=True)
    def reseed(self, request: Any, monkeypatch: Any) -> None:
        original = getattr(request.module, self.function)

        def counted(*args: Any, **kwargs: Any) -> Any:
            self.inputs += 1
            return original(*args, **kwargs)

        def mutations(*args: Any) -> Iterator[bytes]:
            for data in original(*args, seed=self.rng.getrandbits(64)):
                self.inputs += 1
                yield data

        if self.function == "mutations":
            monkeypatch.setattr(request.module, "mutations", mutations)
        else:
            monkeypatch.setattr(request.module, self.function, counted)
            monkeypatch.setattr(
                request.module, "random", SimpleNamespace(Random=lambda _: self.rng)
            )


def _fuzzer_trial(
    folder: Path, fuzzer: tuple[str, str, str], rounds: int, number: int, rng: random.Random
) -> tuple[str, str]:
    file, name, function = fuzzer
    plugin = _Reseeded(function, rng)
    words = [str(ROOT / "tests" / file), "-k", name, "-q", "--tb=short", "--timeout=0"]
    words += ["-p", "no:cacheprovider", f"--basetemp={folder / 'pytest'}"]
    for _ in range(rounds):
        with contextlib.redirect_stdout(report := io.StringIO()):
            status = pytest.main(words, plugins=[plugin])
        assert status == 0 and plugin.inputs, report.getvalue()
    return RIGHT, f"{plugin.inputs:,} inputs, each read or refused clearly"


def _h5ad_trial(
    folder: Path, original: bytes, counts: np.ndarray, number: int, rng: random.Random
) -> tuple[str, str]:
    path, out, data = folder / "damaged.h5ad", folder / "out", bytearray(original)
    if number % 10 == 9:
        del data[rng.randrange(len(data)) :]
    else:
        # Much of a small HDF5 file is unused, and zero.
        for at in rng.sample([at for at, byte in enumerate(data) if byte], rng.randint(1, 3)):
            data[at] = rng.randrange(256)
    path.write_bytes(data)
    shutil.rmtree(out, ignore_errors=True)
    ran = run_cli(path, out, "--jobs", 1)
    if ran.status:
        assert path.name in ran.err.partition("Error: ")[2], ran.err
        assert not (out / "manifest.json").exists()
        return REFUSED, ""
    shards = open_shards(out)
    found = [row["x"] for row in shards.__getitems__(range(len(shards)))]
    if np.array_equal(found, counts):
        return RIGHT, ""
    # HDF5 has no checksum over most of a file, so damage can leave another valid file.
    if not np.array_equal(found, ad.read_h5ad(path).X.toarray(), equal_nan=True):
        raise WrongSamples("the cells are neither the original's nor what anndata reads")
    return RIGHT, "changed, as anndata reads them"


def run(settings: Settings) -> Iterator[Result]:
    adata, path = make_adata((9, 5)), settings.folder / "whole.h5ad"
    adata.write_h5ad(path, compression="gzip")
    assert run_cli(path, settings.folder / "out").status == 0
    trial = partial(_h5ad_trial, settings.folder, path.read_bytes(), adata.X.toarray())
    yield run_trials(settings, "Damaged h5ad inputs", settings.count(100), trial)
    # A single round would add nothing to what the tests run.
    if (rounds := settings.count(3)) > 1:
        for what, fuzzer in _FUZZERS.items():
            trial = partial(_fuzzer_trial, settings.folder, fuzzer, rounds)
            yield run_trials(settings, f"Fuzzed {what}", 1, trial)
