"""Writing an experiment, and reading its matrix with tiledbsoma, for bench_soma.py."""

import time

import tiledbsoma
import tiledbsoma.io

from benchmark import conversion
from benchmark.child import peak_memory


def write(h5ad: str, experiment: str) -> None:
    tiledbsoma.io.from_h5ad(experiment, h5ad, "RNA")


def read(experiment: str) -> dict:
    """Stream the matrix as Arrow tables, unsorted, which is tiledbsoma's fastest way."""
    start = time.perf_counter()
    with tiledbsoma.open(experiment) as opened:
        for _ in opened.ms["RNA"].X["data"].read().tables():
            pass
    return {"seconds": time.perf_counter() - start, "memory": peak_memory()}


def convert(experiment: str, out: str) -> dict:
    """As for `read`, tiledbsoma is imported before the clock starts."""
    return conversion.timed(inputs=experiment, out=out, encoding="packed", quiet=True)
