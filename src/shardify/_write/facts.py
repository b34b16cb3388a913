"""What the encode pass learnt of every sample, and what follows from that."""

import itertools

import numpy as np

from shardify._core.errors import InputError
from shardify._resolve.outcome import Measures
from shardify._store.codec import row_codec
from shardify._write.job import Job, first_rows
from shardify._write.records import facts_dtype


def collect(job: Job) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The facts and the task of every input row, and the size of each spill file."""
    candidates = np.flatnonzero(job.array("hints") >= 0)
    facts = np.zeros(sum(job.sizes), facts_dtype(job.fields))
    tasks, sizes, done = np.zeros(len(facts), np.int32), [], 0
    for task in range(len(job.stretches)):
        own = job.finished("encode", task)["facts"]
        rows = candidates[done : done + len(own)]
        facts[rows], tasks[rows] = own, task
        sizes.append(int(own["size"].sum(dtype=np.int64)))
        done += len(own)
    return facts, tasks, sizes


def measures_of(job: Job, facts: np.ndarray) -> Measures:
    edges, odd = first_rows(job.sizes), row_codec.NEGATIVE | row_codec.FRACTIONAL
    values = tuple(
        "other" if (facts["needs"][start:stop, :1] & odd).any() else "counts"
        for start, stop in itertools.pairwise(edges)
    )
    filled = (facts["nonzeros"][:, :1] > 0).any(axis=1) if job.width else facts["payload"] > 0
    digest = np.where(filled, facts["digest"], np.uint64(0))
    return Measures(facts["total"], facts["genes"], facts["mito"], digest, values)


def dtypes_of(job: Job, facts: np.ndarray) -> dict[str, str]:
    dtypes = {}
    for place, field in enumerate(field for field in job.fields if field.kind == "sparse"):
        needs = int(np.bitwise_or.reduce(facts["needs"][:, place]))
        code = row_codec.narrowest(needs)
        if code == row_codec.F64 and needs & row_codec.OVER_F64 and field.dtype != "float64":
            raise InputError(
                f"Field {field.name!r} mixes fractions with whole numbers beyond 2**53, and no "
                "type holds both. Convert those inputs separately."
            )
        dtypes[field.name] = row_codec.DTYPES[code]
    return dtypes
