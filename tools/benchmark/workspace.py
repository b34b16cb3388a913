"""The inputs and the stores made from them. Each is built once, when it is first asked for."""

import json
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmark import disk
from benchmark.child import call, check_call
from benchmark.environments import OFFLINE, python_of

PROJECT = Path(__file__).resolve().parents[2]
SHARED = PROJECT.parent / "shared"
OUR_GENERATOR = PROJECT / "tools" / "atlas.py"
SCREEN_SCRIPT = SHARED / "tools" / "screen.py"
MANY_CLASSES = 50_000
LABEL, DONOR = "cell_type", "donor_id"
"""Every input has these obs columns, and its cells are in the order of their donors."""


def default_generator() -> Path:
    """The script that other loaders' figures are quoted on, where it lies beside the checkout."""
    common = SHARED / "tools" / "atlas.py"
    return common if common.is_file() else OUR_GENERATOR


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def made(path: Path, make: Callable[[Path], object], *, again: bool = False) -> Path:
    """Have `make` write `path` unless it is there. An interrupted attempt never counts."""
    if again or not path.exists():
        print(f"Making {path}", file=sys.stderr)
        unfinished = path.with_name(f"unfinished-{path.name}")
        remove(path)
        remove(unfinished)
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished)
        disk.flush(unfinished)
        unfinished.rename(path)
    return path


@dataclass(frozen=True)
class Workspace:
    """One input of `cells` cells. `origin` is a generator script, or an h5ad file to tile.

    With `screen`, the script writes a drug screen, as a folder with an h5ad file for each plate.
    """

    root: Path
    origin: Path
    cells: int
    screen: bool = False

    @property
    def generated(self) -> bool:
        return self.origin.suffix == ".py"

    @property
    def name(self) -> str:
        return "screen" if self.screen else "synthetic" if self.generated else "real"

    @property
    def folder(self) -> Path:
        outside = self.generated and self.origin != OUR_GENERATOR
        return self.root / f"{'outside-' * outside}{self.origin.stem}-{self.cells}"

    @property
    def many_classes(self) -> int:
        return min(MANY_CLASSES, self.cells // 4)

    def describe(self) -> str:
        facts = self.facts()
        origin = Path(os.path.relpath(self.origin, PROJECT))
        return (
            f"{self.cells:,} cells {'made by' if self.generated else 'tiled from'} `{origin}`, "
            f"with {facts['genes']:,} genes, {facts['nonzeros']:,.0f} non-zeros a cell, and "
            f"{facts['classes']} classes"
        )

    def python(self, peer: str) -> Path:
        return python_of(peer, self.root / "environments")

    def h5ad(self, *, gzip: bool = False) -> Path:
        def make(path: Path) -> None:
            from benchmark.inputs import write_screen, write_tiled

            if self.screen:
                return write_screen(path, self.origin, self.cells, gzip=gzip)
            if not self.generated:
                return write_tiled(path, self.origin, self.cells, gzip=gzip)
            command = [sys.executable, self.origin, path, str(self.cells), *["--gzip"] * gzip]
            check_call(command, str(self.origin))

        return made(self.folder / ("gzip.h5ad" if gzip else "cells.h5ad"), make)

    def facts(self) -> dict:
        def make(path: Path) -> None:
            from benchmark.inputs import describe

            path.write_text(json.dumps(describe(self.h5ad())))

        return json.loads(made(self.folder / "facts.json", make).read_text())

    def many_labels(self) -> Path:
        from benchmark.inputs import write_many_labels

        path = self.folder / "labels.csv"
        return made(path, lambda path: write_many_labels(path, self.h5ad(), self.many_classes))

    def npz(self) -> Path:
        from benchmark.inputs import write_npz_chunks

        return made(self.folder / "npz", lambda path: write_npz_chunks(path, self.cells // 2))

    def images(self) -> Path:
        from benchmark.inputs import write_images

        return made(self.folder / "images", lambda path: write_images(path, self.cells // 10))

    def store(self, kind: str) -> Path:
        return made(self._store_path(kind), lambda out: self._convert(kind, out, gzip=False))

    def peer_store(self, peer: str) -> Path:
        """What the peer's own converter makes of the cells. That conversion is not timed."""

        def make(out: Path) -> None:
            function = f"loaders.{peer}.convert"
            call(function, python=self.python(peer), env=OFFLINE, source=self.h5ad(), out=out)

        return made(self.folder / f"cells.{peer}", make)

    def time_conversion(self, kind: str, *, gzip: bool) -> dict:
        """Convert afresh from a cached input. The result serves as the store from then on."""
        figures: dict = {}

        def make(out: Path) -> None:
            disk.read_through(self.h5ad(gzip=gzip))
            figures.update(self._convert(kind, out, gzip=gzip))

        out = made(self._store_path(kind), make, again=True)
        return figures | {"bytes_a_cell": disk.size_of(out) / self.cells}

    def forget_shards(self) -> None:
        remove(self.folder / "shards")

    def _store_path(self, kind: str) -> Path:
        if kind.startswith("annbatch"):
            return self.folder / f"{kind}.zarr"
        return self.folder / "shards" / kind

    def _convert(self, kind: str, out: Path, *, gzip: bool) -> dict:
        if kind in ("npz", "npz-packed"):
            source, options = self.npz(), {"lengths": "signal_token=signal_len"}
            options["encoding"] = "plain" if kind == "npz" else "packed"
        elif kind == "images":
            source, options = self.images(), {}
        elif kind == "many-classes":
            source = self.h5ad()
            options = {"encoding": "packed", "labels": self.many_labels(), "label": "fine_type"}
        elif kind in ("plain", "packed"):
            source, options = self.h5ad(gzip=gzip), {"encoding": kind, "label": LABEL}
        else:
            return call(
                "loaders.annbatch.convert",
                python=self.python("annbatch"),
                source=self.h5ad(gzip=gzip),
                out=out,
                grouped=kind == "annbatch-grouped",
            )
        return call("conversion.timed", inputs=source, out=out, **options)
