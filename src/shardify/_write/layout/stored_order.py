"""Putting the samples in stored order: by split, then by class, then by a random key.

Only each row's position is held in memory. What the write pass needs to know of a sample is sorted
on disk, and saved in the job's arrays.
"""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from shardify._core.blocks import row_blocks, row_type
from shardify._core.errors import InputError
from shardify._resolve.outcome import Assignment, Outcome
from shardify._resolve.random_keys import in_random_order, random_keys
from shardify._resolve.splits.splitter import count_by_split
from shardify._schema.classes import SPLITS
from shardify._sources.base import Source
from shardify._store import entries
from shardify._store.codec import row_codec
from shardify._store.codec.pieces import Piece
from shardify._write.job import Job
from shardify._write.layout.encoded import EncodedInfo, as_piece, name_texts
from shardify._write.layout.scattering import ScatteredArray, ScatteredTexts
from shardify._write.passes import neighbours, write
from shardify._write.passes.encode import LOCATION
from shardify._write.passes.records import info_dtype

SIZES, TOTALS = "sizes", "totals"
"""A job's arrays with the bytes that each position takes in its tar, and with its total count."""


def _run_lengths(assignment: Assignment) -> np.ndarray:
    """Count the samples in a table with a row for each split, and a column per code from -1 on."""
    return count_by_split(assignment.labels, assignment.splits, len(assignment.classes)).T


def runs_of(assignment: Assignment) -> dict[str, list[int]]:
    """Return the split, label and length of each run, in stored order."""
    lengths = _run_lengths(assignment)
    splits, strata = lengths.nonzero()
    return {
        "split": splits.tolist(),
        "label": (strata - 1).tolist(),
        "samples": lengths[splits, strata].tolist(),
    }


def positions_of(assignment: Assignment, seed: int) -> np.ndarray:
    """Return each input row's position within the part, or -1 if the row is dropped."""
    labels, splits, lengths = assignment.labels, assignment.splits, _run_lengths(assignment)

    def run_of(rows: np.ndarray) -> np.ndarray:
        return splits[rows].astype(np.int32) * lengths.shape[1] + labels[rows] + 1

    positions, done = np.full(len(splits), -1, row_type(len(splits))), 0
    keys_of = partial(random_keys, seed=seed, purpose="order")
    for rows in in_random_order(assignment.kept(), run_of, lengths.ravel(), keys_of):
        positions[rows] = np.arange(done, done + len(rows))
        done += len(rows)
    return positions


def order_entries(positions: np.ndarray, splits: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the two halves of the order file: each row's position, and the same split by split."""
    for split in (None, *range(len(SPLITS))):
        for rows in row_blocks(len(positions)):
            some = positions[rows][positions[rows] >= 0 if split is None else splits[rows] == split]
            block = np.empty(len(some), entries.ORDER)
            block["position"] = some
            yield block


class Summary(NamedTuple):
    """What `save_in_stored_order` finds out about the kept samples as a whole.

    Attributes:
        dtypes: For each sparse field, the narrowest type that holds all its values.
        decoded_bytes: The size of all samples once they are decoded.
    """

    dtypes: dict[str, str]
    decoded_bytes: int


def save_in_stored_order(
    job: Job,
    sources: Sequence[Source],
    encoded: EncodedInfo,
    outcome: Outcome,
    positions: np.ndarray,
    first_row: int,
) -> Summary:
    """Save the arrays that have an item for each position. The part starts at row `first_row`."""
    assignment = outcome.assignment
    infos, names, needs = _scatter(job, encoded, outcome, positions, first_row)
    graphs = []
    for number in range(len(job.options.read.obsp)):
        graphs.append(ScatteredArray(neighbours.PLACE, assignment.size, job.scratch))
        for cells, places in neighbours.save_graph(job, number, sources, assignment, first_row):
            graphs[-1].set(positions[cells], places)

    runs, dtypes, decoded_bytes = runs_of(assignment), _stored_dtypes(job, needs), 0
    run_ends, run_labels = np.cumsum(runs["samples"]), np.array(runs["label"], np.int32)
    with job.growing_arrays() as save:
        for rows in row_blocks(assignment.size):
            info = infos.read(rows)
            labels = run_labels[run_ends.searchsorted(np.arange(rows.start, rows.stop), "right")]
            save(write.LOCATIONS, _locations(info, labels))
            save(TOTALS, info["total"])
            for number, graph in enumerate(graphs):
                places = neighbours.with_empty_places(graph.read(rows))
                save(neighbours.places_name(number), places)
                for key in ("size", "payload", "members"):
                    info[key] += places[key]
            if names:
                texts = names.read(rows)
                save(write.NAME_ENDS, save(write.NAMES, texts.buffer) + texts.sizes.cumsum())
                sizes = write.plain_sizes(
                    info, labels, texts.sizes, assignment.classes, dtypes, job.width
                )
            else:
                sizes = write.packed_sizes(info)
            save(SIZES, sizes)
            decoded_bytes += int(
                info["payload"].sum() + 8 * info["nonzeros"].clip(0).sum(dtype=int)
            )
    return Summary(dtypes, decoded_bytes)


def _scatter(
    job: Job, encoded: EncodedInfo, outcome: Outcome, positions: np.ndarray, first_row: int
) -> tuple[ScatteredArray, ScatteredTexts | None, np.ndarray]:
    """Return the kept rows' info and names by position, and the union of their `needs`.

    Only the plain encoding stores names. In this info, `row` is the row of the shard set.
    """
    assignment, plain = outcome.assignment, job.options.output.encoding != "packed"
    infos = ScatteredArray(info_dtype(job.fields), assignment.size, job.scratch)
    names = ScatteredTexts(assignment.size, job.scratch) if plain else None
    needs, row = np.zeros(info_dtype(job.fields)["needs"].shape, np.uint8), first_row
    for rows in row_blocks(len(positions)):
        if len(kept := np.flatnonzero(assignment.kept(rows))):
            info = encoded.read(rows).take(kept)
            info["row"], row = np.arange(row, row + len(kept)), row + len(kept)
            needs |= np.bitwise_or.reduce(info["needs"])
            infos.set(positions[rows][kept], info)
            if names:
                names.set(positions[rows][kept], _json_names(outcome.obs.names(rows).take(kept)))
            del info  # Or two blocks would be held while the next one is read.
    return infos, names, needs


def _locations(info: np.ndarray, labels: np.ndarray) -> np.ndarray:
    locations = np.empty(len(info), LOCATION)
    for key in ("row", "offset", "digest", "task", "size"):
        locations[key] = info[key]
    locations["label"] = labels
    return locations


def _json_names(index: pd.Index) -> Piece:
    """Return the samples' names, escaped to stand between quotes in JSON."""
    texts = name_texts(index)
    to_escape = pc.match_substring_regex(texts, r'["\\\x00-\x1f]')
    if pc.any(to_escape).as_py():
        escaped = [json.dumps(text)[1:-1] for text in texts.filter(to_escape).to_pylist()]
        texts = pc.replace_with_mask(texts, to_escape, pa.array(escaped, pa.large_string()))
    return as_piece(texts)


def _stored_dtypes(job: Job, needs: np.ndarray) -> dict[str, str]:
    """Return each sparse field's narrowest type, given `row_codec`'s flags for all its values."""
    dtypes, fields = {}, [field for field in job.fields if field.kind == "sparse"]
    for field, flags in zip(fields, needs.tolist(), strict=True):
        code = row_codec.narrowest(flags)
        if code == row_codec.F64 and flags & row_codec.OVER_F64 and field.dtype != "float64":
            raise InputError(
                f"Field {field.name!r} mixes fractions with whole numbers beyond 2**53, and no "
                "type holds both. Convert those inputs separately."
            )
        dtypes[field.name] = row_codec.DTYPES[code]
    return dtypes
