"""Everything that is measured, as a list of trials. Each run of one is a fresh process."""

import math
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from benchmark import contenders as c
from benchmark import disk
from benchmark.child import call
from benchmark.contenders import Contender
from benchmark.workspace import DONOR, OUR_GENERATOR, Workspace

SECTIONS = (
    "conversion",
    "balanced",
    "cold",
    "natural",
    "genes",
    "dense",
    "tokens",
    "classes",
    "filters",
    "cores",
    "gil",
    "limits",
    "startup",
    "waiting",
    "quality",
    "npz",
    "images",
)
SMALL_CELLS = 1_000
GIL_OUTPUTS = {
    "sparse": "sparse",
    "genes": "dense, 2,000 genes",
    "tokens": "tokens",
    "sets": "sets",
}
BALANCED = {"ratios": "balanced", "output": "sparse"}


@dataclass(frozen=True)
class Trial:
    """`run` takes one of `settings`, which the trials of one `tuning` share."""

    row: str
    who: str
    run: Callable[..., dict]
    peer: bool = False
    most_runs: float = math.inf
    settings: tuple[dict, ...] = ({},)
    tuning: str = ""

    @property
    def section(self) -> str:
        return self.row.partition(",")[0]


def trials_of(space: Workspace) -> list[Trial]:
    """Each input gets every trial that depends on the cells, so that none is tuned to one."""
    groups = _conversions, _rates, _cores, _gil, _limits, _quality
    trials = [trial for group in groups for trial in group(space)]
    if space.name == "synthetic":
        trials += [*_startup(space), *_other_samples(space)]
    if not disk.CAN_EVICT:
        trials = [trial for trial in trials if trial.row not in ("cold", "limits, disk")]
    return sorted(trials, key=lambda trial: SECTIONS.index(trial.section))


def _loading(
    space: Workspace,
    row: str,
    who: Contender,
    function: str = "consumer.rate",
    most_runs: float = math.inf,
    **options: Any,
) -> Trial:
    def run(**settings: Any) -> dict:
        return who.run(function, space, **_spelt_for(who, space, options), **settings)

    tuning = f"{who.name}, cold" if options.get("cold") else who.name
    return Trial(row, who.name, run, not who.ours, most_runs, who.settings, tuning)


def _spelt_for(who: Contender, space: Workspace, options: dict) -> dict:
    """The options as this loader takes them, with what it cannot find out by itself."""
    options = dict(options)
    if options.get("output") in ("genes", "sets"):
        facts = space.facts()
        options |= {"genes": facts["ids"]} if who.ours else {"columns": facts["columns"]}
    if who.module in ("webdataset", "h5py", "argsort"):
        options = {key: value for key, value in options.items() if key not in ("ratios", "output")}
    if who.module == "webdataset":
        options["urls"] = _class_urls(who.store(space))
    if who is c.RANDOM_MIX:
        options |= {"samples": space.cells, "genes": space.facts()["genes"]}
    return options


@cache
def _class_urls(store: Path) -> list[list[str]]:
    return call("loaders.shardify.class_urls", store=store)


def _rates(space: Workspace) -> Iterator[Trial]:
    trial = partial(_loading, space)
    for who in (c.PACKED, c.PLAIN, c.ANNBATCH_WEIGHTED, c.SCDL_WEIGHTED):
        yield trial("balanced", who, **BALANCED)
        yield trial("cold", who, cold=True, **BALANCED)
    for who in (c.PACKED, c.PLAIN, c.ANNBATCH_RANDOM, c.SCDL_RANDOM):
        yield trial("natural", who, ratios="natural", output="sparse")
    for who in (c.PACKED, c.ANNBATCH_RANDOM):
        for output in ("genes", "dense", "tokens"):
            yield trial(output, who, ratios="natural", output=output)
    for output in ("genes", "dense", "tokens"):
        yield trial(output, c.SCDL_RANDOM, most_runs=2, ratios="natural", output=output)
    yield trial("tokens", c.ARGSORT)
    yield trial("tokens", c.DENSE_ARGSORT, most_runs=1, dense=True)
    yield trial("classes", c.MANY_CLASSES, **BALANCED)
    yield trial("filters, where", c.PACKED, half_of=DONOR, **BALANCED)
    yield trial("filters, balance_by", c.PACKED, balance_by=DONOR, **BALANCED)
    waiting = partial(trial, "waiting", function="consumer.waiting", **BALANCED)
    yield waiting(c.PACKED)
    yield waiting(c.ANNBATCH_WEIGHTED, most_runs=1)

    # These peers are slow, and far behind the best, so fewer runs place them.
    for who in (c.SCDATASET_BALANCED, c.RANDOM_MIX, c.PER_CELL):
        yield trial("balanced", who, most_runs=2, **BALANCED)
        yield trial("cold", who, most_runs=1, cold=True, **BALANCED)
    yield trial("natural", c.SCDATASET_BLOCKS, most_runs=2, ratios="natural", output="sparse")
    yield trial("tokens", c.SCDATASET_BLOCKS, most_runs=1, ratios="natural", output="tokens")
    for who in (c.SLAF_RAW, c.SOMA_ML):
        yield trial("natural", who, most_runs=1, ratios="natural", output="sparse")
    yield trial("tokens", c.SLAF_TOKENS, most_runs=1, ratios="natural", output="tokens")


def core_counts(cores: int) -> list[int]:
    """1, 2, 4 and so on, and last all of them."""
    return [*(2**power for power in range((cores - 1).bit_length())), cores]


def _cores(space: Workspace) -> Iterator[Trial]:
    """The process is held to so many cores, and the loader gets a thread for each."""
    if hasattr(os, "sched_setaffinity") and c.CORES > 1:
        for n in core_counts(c.CORES):
            yield _loading(space, f"cores, {n}", c.PACKED, cores=n, threads=n, **BALANCED)


def _gil(space: Workspace) -> Iterator[Trial]:
    def run(**options: Any) -> dict:
        options = _spelt_for(c.PACKED, space, options)
        return call("gil.share", store=c.PACKED.store(space), **options)

    for output in GIL_OUTPUTS:
        options = BALANCED if output == "sparse" else {"output": output}
        yield Trial(f"gil, {output}", c.PACKED.name, partial(run, **options), most_runs=1)


def _quality(space: Workspace) -> Iterator[Trial]:
    for who in (c.RANDOM_MIX, c.PER_CELL):
        on_obs = replace(who, store=Workspace.h5ad)
        run = partial(on_obs.run, "quality.measure", space, balanced=True)
        yield Trial("quality, balanced", who.name, run, peer=True, most_runs=1)
    contenders = {
        "balanced": [c.PACKED, c.ANNBATCH_WEIGHTED, c.SCDATASET_BALANCED],
        "natural": [c.PACKED, c.ANNBATCH_RANDOM, c.SCDATASET_BLOCKS],
    }
    for ratios, group in contenders.items():
        for who in group:
            options = {"ratios": ratios, "balanced": ratios == "balanced"}
            yield _loading(space, f"quality, {ratios}", who, "quality.measure", 1, **options)


def _conversions(space: Workspace) -> Iterator[Trial]:
    def ours(encoding: str, gzip: bool) -> dict:
        _compile(space.root, encoding)
        return space.time_conversion(encoding, gzip=gzip)

    for gzip in (True, False):
        row = "conversion, gzip" if gzip else "conversion, plain"
        yield Trial(row, c.PACKED.name, partial(ours, "packed", gzip), most_runs=3)
        yield Trial(row, c.PLAIN.name, partial(ours, "plain", gzip), most_runs=3)
        theirs = partial(space.time_conversion, "annbatch", gzip=gzip)
        yield Trial(row, "annbatch", theirs, peer=True, most_runs=3)


def _limits(space: Workspace) -> Iterator[Trial]:
    def disk_rate() -> dict:
        return call("disk.sequential_rate", path=space.h5ad())

    def filling(bytes_each: int, of: str) -> dict:
        return call("filling.rate", bytes_a_cell=bytes_each * space.facts()[of])

    yield Trial("limits, disk", "limit", disk_rate)
    yield Trial("limits, sparse", "limit", partial(filling, 8, "nonzeros"))
    yield Trial("limits, dense", "limit", partial(filling, 4, "genes"))


def _startup(space: Workspace) -> Iterator[Trial]:
    def first_batch(resume: bool) -> dict:
        store = space.store("packed")
        state = _late_state(store)
        disk.read_through(store)
        return call("startup.first_batch", store=store, state=state if resume else None)

    def first_ever(encoding: str) -> dict:
        with tempfile.TemporaryDirectory() as empty:
            return _first_run(space.root, encoding, {"NUMBA_CACHE_DIR": empty})

    yield Trial("startup, first", c.PACKED.name, partial(first_batch, False))
    yield Trial("startup, resume", c.PACKED.name, partial(first_batch, True))
    yield Trial("startup, compile", c.PACKED.name, partial(first_ever, "packed"), most_runs=3)


@cache
def _late_state(store: Path) -> dict:
    return call("startup.late_state", store=store)


@cache
def _compile(root: Path, encoding: str) -> None:
    """Fill numba's cache, so that no timed conversion includes compiling."""
    _first_run(root, encoding, {})


def _first_run(root: Path, encoding: str, env: dict[str, str]) -> dict:
    source = Workspace(root, OUR_GENERATOR, SMALL_CELLS).h5ad()
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "out")
        return call("startup.first_run", env=env, source=source, store=store, encoding=encoding)


def _other_samples(space: Workspace) -> Iterator[Trial]:
    rows, images = space.cells // 2, space.cells // 10
    for who in c.OUR_NPZ:
        yield _loading(space, "npz", who, output="padded", ratios={"pos": 1, "neg": 5})
    yield _loading(space, "npz", c.TWO_STREAMS, samples=rows)
    yield _loading(space, "images", c.OUR_IMAGES, output="stored", ratios="balanced")
    yield replace(_loading(space, "images", c.IMAGE_MIX, samples=images), tuning="images")
