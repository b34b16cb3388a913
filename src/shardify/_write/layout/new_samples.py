"""Recognising an append's samples by their content, once they are encoded. See `duplicates`."""

from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd

from shardify._core.blocks import row_blocks
from shardify._core.errors import listing, warn
from shardify._core.units import by_number, counted
from shardify._resolve.outcome import Outcome
from shardify._schema.fields import MATRIX, Field
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer
from shardify._store.codec.members import MemberSlots
from shardify._store.codec.pieces import Piece
from shardify._store.local import LocalStorage
from shardify._store.manifest import InputRecord, Manifest
from shardify._store.obs.table import StoredObs
from shardify._write.duplicates import (
    SampleBlocks,
    already_stored_error,
    read_stored,
    stored_inputs,
)
from shardify._write.job import Job, edges_of
from shardify._write.layout.encoded import EncodedInfo, as_piece, name_texts
from shardify._write.passes.encode import read_spill, slices_by_size
from shardify._write.passes.records import hash_records

_SPILL_READ_BYTES = 16 << 20
_SHOWN_NAMES = 3


def check_samples_are_new(
    job: Job,
    previous: Manifest,
    inputs: Sequence[InputRecord],
    outcome: Outcome,
    encoded: EncodedInfo,
) -> None:
    """Refuse an input whose samples are all stored already, and warn if some are.

    Only likely duplicates are compared by content, so that the shard set need not be read whole.
    """
    catalog = Catalog(LocalStorage(Path(job.out)), previous)
    stored = list(stored_inputs(previous.parts))
    by_samples_hash = {old.record.digest.partition("-")[0]: old.record for old in stored}
    for new in inputs:
        if match := by_samples_hash.get(new.digest.partition("-")[0]):
            raise already_stored_error(new.name, match, job.out)

    last_from = {old.record.path: old for old in stored if old.record.path}
    edges, kept = edges_of(job.sizes), outcome.assignment.kept()
    input_rows = list(zip(inputs, map(slice, edges, edges[1:]), strict=True))
    old_rows, has_stored_name = _match_names(catalog, outcome, encoded)
    to_compare = has_stored_name.copy()
    for new, rows in input_rows:
        # In a folder that was converted before, the same files may have new names.
        if not job.width and (old := last_from.get(new.path or "")):
            old_rows.append(old.part_start + np.arange(old.rows.start, old.rows.stop))
            to_compare[rows] = kept[rows]
    if not to_compare.any():
        return

    # Each side is read with its own declaration of the stored fields. The append may have made
    # one optional, or given it a varying shape.
    old_fields = [f for f in catalog.manifest.fields if not job.width or f.name == MATRIX]
    new_fields = [f for old_field in old_fields for f in job.fields if f.name == old_field.name]
    old_blocks = read_stored(catalog, np.unique(np.concatenate(old_rows)))
    old_hashes = _content_hashes(old_blocks, old_fields, job.width)
    old_hashes.sort()
    is_duplicate = np.zeros(len(kept), bool)
    for rows in row_blocks(len(kept)):
        picks = np.flatnonzero(to_compare[rows])
        new_blocks = _read_spilled(job, encoded.read(rows).take(picks), encoded.spill_sizes)
        new_hashes = _content_hashes(new_blocks, new_fields, job.width)
        is_duplicate[rows.start + picks] = _is_among(new_hashes, old_hashes)
    for new, rows in input_rows:
        old = last_from.get(new.path or "")
        if old and 0 < new.samples == np.count_nonzero(is_duplicate[rows] & has_stored_name[rows]):
            raise already_stored_error(new.name, old.record, job.out)
    if count := int(is_duplicate.sum()):
        blocks = (outcome.obs.names(rows)[is_duplicate[rows]] for rows in row_blocks(len(kept)))
        names = listing(islice(chain.from_iterable(blocks), _SHOWN_NAMES))
        names += f" and {count - _SHOWN_NAMES:,} more" * (count > _SHOWN_NAMES)
        warn(
            f"{count:,} of the {counted(outcome.assignment.size, 'new sample')} "
            f"{by_number(count, 'has', 'have')} the same content as a sample that {job.out} "
            f"already holds, and will be stored again: {names}. To store no copies, "
            "convert everything again without them, with --overwrite."
        )


def _match_names(
    catalog: Catalog, outcome: Outcome, encoded: EncodedInfo
) -> tuple[list[np.ndarray], np.ndarray]:
    """Find the stored and the new samples that share a name.

    Return the stored rows, block by block, and a mask of the input rows. Barcodes recur between
    experiments, so two cells match only if their totals and their numbers of genes do too. Empty
    cells never match.
    """
    columns = ["_total_counts", "_n_genes"] if catalog.width else []
    kept = outcome.assignment.kept()

    def new_keys(rows: slice) -> np.ndarray:
        info = encoded.read(rows)
        return _keys(outcome.obs.names(rows), [info["total"], info["genes"]] if columns else [])

    wanted = np.empty(len(kept), np.uint64)
    for rows in row_blocks(len(kept)):
        wanted[rows] = new_keys(rows) * kept[rows]
    wanted.sort()
    obs, old_rows, is_stored = (
        StoredObs(catalog),
        [np.empty(0, np.int64)],
        np.zeros(len(kept), bool),
    )
    for part, row in enumerate(catalog.part_edges[:-1].tolist()):
        for frame in obs.part_blocks(part, columns, index=True):
            keys = _keys(frame.index, (frame[column].to_numpy() for column in columns))
            if len(shared := np.flatnonzero(_is_among(keys, wanted))):
                old_rows.append(row + shared)
                is_stored[wanted.searchsorted(keys[shared])] = True
            row += len(frame)

    matched = np.zeros(len(kept), bool)
    for rows in row_blocks(len(kept)) if is_stored.any() else ():
        places = wanted.searchsorted(new_keys(rows) * kept[rows])
        matched[rows] = is_stored[places] & kept[rows]
        if columns:
            matched[rows] &= encoded.read(rows)["genes"] > 0
    return old_rows, matched


def _keys(names: pd.Index, numbers: Iterable[np.ndarray]) -> np.ndarray:
    """Hash each sample's name together with its item in each array of `numbers`."""
    try:
        texts = as_piece(name_texts(names))
    except UnicodeError:  # A file's name need not be UTF-8.
        texts = Piece.of_bytes([str(name).encode(errors="surrogatepass") for name in names])
    keys = hash_records(texts)
    for values in numbers:
        keys = pd.util.hash_array(keys ^ values.astype(np.float64).view(np.uint64))
    return keys


def _is_among(values: np.ndarray, ascending: np.ndarray) -> np.ndarray:
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(ascending.searchsorted(values), mode="clip") == values


def _read_spilled(job: Job, info: np.ndarray, spill_sizes: list[int]) -> SampleBlocks:
    for block in slices_by_size(info["size"], _SPILL_READ_BYTES):
        records = read_spill(job, spill_sizes, info[block], np.empty(0, np.uint8))
        samples = SampleBuffer.of_records(records, MemberSlots(job.fields))
        yield samples, np.arange(len(records.sizes))


def _content_hashes(blocks: SampleBlocks, fields: Sequence[Field], width: int) -> np.ndarray:
    """Hash each sample's values, whatever their encoding. Other processes get other hashes."""
    hashes = [np.empty(0, np.int64)]
    for samples, picks in blocks:
        columns = [_values_as_bytes(samples, field, picks, width) for field in fields]
        hashes.append(np.fromiter(map(hash, zip(*columns, strict=True)), np.int64))
    return np.concatenate(hashes)


def _values_as_bytes(
    samples: SampleBuffer, field: Field, picks: np.ndarray, width: int
) -> list[bytes | None]:
    if field.kind != "sparse":
        values = samples.listed(field, picks)
        return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]
    rows = samples.sparse(field, picks, width, np.float64)
    spans = map(slice, rows.indptr, rows.indptr[1:])
    return [rows.indices[span].tobytes() + rows.values[span].tobytes() for span in spans]
