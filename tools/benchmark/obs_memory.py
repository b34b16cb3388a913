"""The memory that a rank and each reviewing command take for every cell of a shard set.

Each figure is the slope between two shard sets of `screen.py`, so that what does not grow with the
cells drops out. Every run has a process of its own. This needs Linux, for `/proc`.
"""

import contextlib
import io
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmark.child import call, peak_memory

RANKS = {
    "no obs": {},
    "four `obs=` columns": {"obs": ["drug", "sample", "_n_genes", "_total_counts"]},
    "`balance_by=`": {"balance_by": "drug", "ratios": "balanced"},
    "`balance_by=` with two columns": {"balance_by": ["drug", "plate"], "ratios": "balanced"},
    "`where=`": {"where": "_n_genes > 5 and drug != 'DMSO_TF'"},
    "`where=`, unshuffled": {"where": "_n_genes > 5", "shuffle": False},
    "`Sets` with `where=`": {"sets": True, "where": "_n_genes > 5"},
    "a mix with `balance_by=`": {"mix": True, "balance_by": "drug", "ratios": "balanced"},
}
COMMANDS = {
    "inspect": ["inspect", "{out}"],
    "verify": ["verify", "{out}"],
    "stats": ["stats", "{out}"],
    "report": ["report", "{out}", "{work}/report.html", "--overwrite"],
    "export": ["export", "{out}", "{work}/cells.h5ad", "--overwrite", "--memory", "600MB"],
    "annotate": ["annotate", "{out}", "{work}/scores.csv"],
}


def _own_memory() -> int:
    """The bytes that this process has resident, other than those mapped from files."""
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def _record_compilations() -> Any:
    from numba.core import event

    event.register("numba:compile", recorder := event.RecordingListener())
    return recorder


def rank(path: str, options: dict[str, Any]) -> dict[str, float]:
    """Build a loader and take some batches. Return its memory then, and at its peak."""
    import shardify

    warnings.simplefilter("ignore")
    compilations = _record_compilations()
    shards = shardify.open_shards([path, path] if options.pop("mix", False) else path)
    if options.get("sets"):
        columns = {"by": ["cell_line_id", "sample"], "match": ["cell_line_id", "plate"]}
        options["sets"] = shardify.Sets(
            8, controls="drug == 'DMSO_TF'", unmatched="drop", **columns
        )
    started = time.perf_counter()
    loader = shardify.wds_loader(
        shards, batch_size=16, shuffle_buffer=256, collate="sparse", threads=1, **options
    )
    seconds, peak = time.perf_counter() - started, peak_memory()
    for _ in zip(range(20), loader, strict=False):
        pass
    found = {"cells": len(shards), "kept": _own_memory(), "peak": peak, "seconds": seconds}
    return found | {"compiled": len(compilations.buffer)}


def command(words: list[str]) -> dict[str, float]:
    from shardify._cli.main import main

    compilations = _record_compilations()
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        try:
            main(words)
        except SystemExit as stop:
            if stop.code:
                raise
    seconds = time.perf_counter() - started
    return {"peak": peak_memory(), "seconds": seconds, "compiled": len(compilations.buffer)}


def write_scores(path: str, file: str) -> int:
    """Write a CSV with a score for every cell, in another order than obs. Return the cells."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.csv

    import shardify

    shards, rng = shardify.open_shards(path), np.random.default_rng(0)
    schema = pa.schema({"cell": pa.string(), "score": pa.float64()})
    with pa.csv.CSVWriter(file, schema) as writer:
        for start in rng.permutation(range(0, len(shards), 1 << 18)):
            names = rng.permutation(shards.read_obs([], slice(start, start + (1 << 18))).index)
            writer.write_table(pa.table([names, rng.random(len(names)).round(6)], schema=schema))
    return len(shards)


@contextlib.contextmanager
def _linked_copy(path: Path) -> Iterator[Path]:
    """Yield a folder with a copy `out` for the commands to change. They never edit a file."""
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        shutil.copytree(path, Path(work, "out"), copy_function=os.link)
        yield Path(work)


def _compiled_call(function: str, can_repeat: bool = True, **arguments: Any) -> dict[str, float]:
    """Run again if numba compiled, since its memory would count as the cells'."""
    result = call(function, **arguments)
    return call(function, **arguments) if result["compiled"] and can_repeat else result


def _slope(runs: Sequence[dict[str, float]], key: str) -> str:
    small, large = runs
    return f"{(large[key] - small[key]) / (large['cells'] - small['cells']):.1f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def ranks_report(paths: Sequence[Path]) -> str:
    rows = []
    for title, options in RANKS.items():
        runs = [_compiled_call("obs_memory.rank", path=path, options=options) for path in paths]
        seconds = f"{runs[1]['seconds']:.1f}"
        rows.append([title, _slope(runs, "kept"), _slope(runs, "peak"), seconds])
    header = ["a rank with", "keeps, bytes a cell", "while it is built", "seconds to build"]
    return _table(header, rows)


def commands_report(paths: Sequence[Path], names: Sequence[str]) -> str:
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for path in paths:
        with _linked_copy(path) as work:
            cells = call("obs_memory.write_scores", path=path, file=work / "scores.csv")
            for name in names:
                # On one core, even a set of two tars keeps all of `verify`'s threads busy.
                cores = 1 if name == "verify" else None
                words = [word.format(out=work / "out", work=work) for word in COMMANDS[name]]
                runs[name].append(
                    _compiled_call(
                        "obs_memory.command", name != "annotate", cores=cores, words=words
                    )
                    | {"cells": cells}
                )
    rows = [
        [
            f"`{name}`",
            _slope(both, "peak"),
            f"{both[1]['peak'] / 1e6:,.0f}",
            f"{both[1]['seconds']:.1f}",
        ]
        for name, both in runs.items()
    ]
    return _table(["command", "bytes a cell", "peak memory, MB", "seconds"], rows)
