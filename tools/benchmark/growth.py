"""How a conversion's time, memory, open files and disk grow from 2 files to 20."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from atlas import write_atlas

from benchmark import disk
from benchmark.child import call
from benchmark.table import markdown, verdict
from benchmark.workspace import MANY_CLASSES, made

FILES, FEW_FILES = 20, 2
DEPTH = 250
BUDGET = 2_000_000_000
BYTES_A_CELL = 24
GROWTH = 0.3
OPEN_FILES = 256
HEADER = (
    "input",
    "cells",
    "seconds",
    "µs a cell",
    f"growth: ≤ {GROWTH:.0%}",
    "peak MB",
    "bound, MB",
    f"open files: < {OPEN_FILES}",
    "spill, bytes a cell",
    "output, bytes a cell",
    "files written",
)


def variants(cells: int) -> dict[str, dict]:
    many = min(MANY_CLASSES, cells // FILES // 2)
    return {"CSR": {}, "CSC": {"csc": True}, f"CSR, {many:,} classes": {"classes": many}}


def make_inputs(root: Path, cells: int, options: dict) -> list[Path]:
    folder = root / "-".join([f"scale-{cells}", *options])
    write = partial(write_atlas, cells=cells // FILES, depth=DEPTH, **options)
    return [made(folder / f"{seed:02}.h5ad", partial(write, seed=seed)) for seed in range(FILES)]


def report(root: Path, cells: int, encoding: str) -> str:
    rows = [
        row
        for name, options in variants(cells).items()
        for row in _rows(name, make_inputs(root, cells, options), cells // FILES, encoding)
    ]
    note = (
        f"Conversions to {encoding} of {FEW_FILES} files and of {FILES}, from the page cache, with "
        f"about {DEPTH} molecules a cell. The bound is `--memory` ({BUDGET / 1e9:g} GB) plus "
        f"{BYTES_A_CELL} bytes a cell."
    )
    return f"{markdown(HEADER, rows)}\n\n{note}"


def _rows(name: str, files: list[Path], cells_a_file: int, encoding: str) -> Iterator[list[str]]:
    _convert(files[:FEW_FILES], encoding)  # Compiles the kernels, which would hide any growth.
    first = None
    for number in (FEW_FILES, FILES):
        cells = number * cells_a_file
        print(f"Converting {name}: {cells:,} cells", file=sys.stderr)
        run = _convert(files[:number], encoding)
        each, bound = run["seconds"] / cells, BUDGET + BYTES_A_CELL * cells
        yield [
            name,
            f"{cells:,}",
            f"{run['seconds']:.1f}",
            f"{each * 1e6:.1f}",
            f"{each / first - 1:+.0%} {verdict(each / first - 1, '≤', GROWTH)}" if first else "",
            f"{run['memory'] / 1e6:,.0f}",
            f"{bound / 1e6:,.0f} {verdict(run['memory'], '≤', bound)}",
            f"{run['open_files']} {verdict(run['open_files'], '<', OPEN_FILES)}",
            f"{run['spill'] / cells:,.0f}",
            f"{run['bytes'] / cells:,.0f}",
            f"{run['files']:,}",
        ]
        first = each


def _convert(files: list[Path], encoding: str) -> dict:
    for file in files:
        disk.read_through(file)
    with tempfile.TemporaryDirectory(dir=files[0].parent) as scratch:
        out, tmp = Path(scratch, "out"), Path(scratch, "spill")
        tmp.mkdir()
        options = {"encoding": encoding, "memory": BUDGET, "label": "cell_type"}
        run = call("conversion.watched", inputs=files, out=out, tmp=tmp, **options)
        return run | {"bytes": disk.size_of(out), "files": len(disk.files_of(out))}
