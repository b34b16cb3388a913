"""Storing each cell's neighbours, for `--obsp`.

A neighbour is stored as its row of the shard set, which is known only once every filter has been
applied. So the encode pass leaves these fields out. The layout step reads each graph, renumbers
it, and saves every cell's fields in one file. The write pass adds them to the cell's record.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from shardify._core.blocks import row_type, rows_where
from shardify._core.errors import DamageError, ShardifyError
from shardify._resolve.outcome import Assignment
from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import Field, graph_field_names
from shardify._sources.base import Source
from shardify._sources.cells.matrices import RowMatrix, ScatteredMatrix
from shardify._sources.cells.source import CellSource
from shardify._sources.cells.transpose import Transposer, write_piece
from shardify._sources.read_errors import Unusable
from shardify._sources.stored.base import StoredInput
from shardify._store.codec.decode import SLACK
from shardify._store.codec.pieces import Piece, join
from shardify._store.local import LocalStorage
from shardify._store.storage import File, Ranges
from shardify._write.job import Job, edges_of
from shardify._write.output_folder import create_file
from shardify._write.passes.records import encode_block, hash_records

PLACE = np.dtype([(name, "<i8") for name in ("offset", "size", "payload", "members", "digest")])
"""Where a cell's two fields are in the file of one graph. See `records.info_dtype`."""


def places_name(number: int) -> str:
    """Return the name of the job's array with a `PLACE` in graph `number` for each position."""
    return f"neighbours-{number}"


def save_graph(
    job: Job, number: int, sources: Sequence[Source], assignment: Assignment, first_row: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Save the neighbours of the kept cells, the first of which becomes row `first_row`.

    Yield some cells' input rows at a time, and the `PLACE` of each.
    """
    key, size = job.options.read.obsp[number], sum(job.sizes)
    new_rows, row = np.full(size, -1, row_type(first_row + size)), first_row
    for kept in rows_where(assignment.kept()):
        new_rows[kept], row = np.arange(row, row + len(kept)), row + len(kept)
    names = graph_field_names(key)
    fields = [field for name in names for field in job.fields if field.name == name]
    with create_file(job.work / _file_name(number)) as stream:
        for source, (start, stop) in zip(sources, pairwise(edges_of(job.sizes)), strict=True):
            if isinstance(source, StoredInput):
                blocks = _stored_renumbered(job, source, key, new_rows[start:])
            else:
                assert isinstance(source, CellSource)
                blocks = _renumbered(job, source, key, new_rows[start:stop])
            for cells, block in blocks:
                data, places = _encode(block, fields, source.name)
                places["offset"] += stream.tell()
                stream.write(data.data)
                yield start + cells, places


def with_empty_places(places: np.ndarray) -> np.ndarray:
    """Complete the places that are all zeros, which are those of cells without the graph."""
    places["digest"][places["size"] == 0] = hash_records(Piece.of_bytes([b""])).view(np.int64)
    return places


def _stored_renumbered(
    job: Job, source: StoredInput, key: str, new_rows: np.ndarray
) -> Iterator[tuple[np.ndarray, SparseRows]]:
    """`_renumbered` for a whole shard set, which is read when its first source is asked."""
    origin = source.origin
    if source.number or key not in origin.graphs:
        return
    new_rows = new_rows[: origin.edges[-1]]
    for cells, block in origin.graph_blocks(key, new_rows >= 0, job.memory // 2):
        if ((block.indices < 0) | (block.indices >= len(new_rows))).any():
            raise DamageError(f"{origin.name} is damaged: {key!r} names a cell that it lacks.")
        yield cells, _among_kept(block.indptr, block.indices, block.values, new_rows)


def _among_kept(
    indptr: np.ndarray, indices: np.ndarray, weights: np.ndarray, new_rows: np.ndarray
) -> SparseRows:
    kept = np.flatnonzero(new_rows[indices] >= 0)
    return SparseRows(kept.searchsorted(indptr), new_rows[indices[kept]], weights[kept], 0)


def _renumbered(
    job: Job, source: CellSource, key: str, new_rows: np.ndarray
) -> Iterator[tuple[np.ndarray, SparseRows]]:
    """Yield some kept cells' rows and their kept neighbours. `new_rows` has -1 for the rest."""
    from scipy.sparse import csr_array

    if not (new_rows >= 0).any():
        return
    with source.open() as container:
        graph, cells, memory = container.obsp(key), len(new_rows), job.memory // 2
        if isinstance(graph, RowMatrix):
            blocks = graph.rows(0, cells, memory)
        else:
            assert isinstance(graph, ScatteredMatrix)
            transposer = Transposer(graph, memory, Path(job.spill) / "graph" / "columns")
            for task in range(transposer.tasks):
                for path, arrays in transposer.pieces(task):
                    write_piece(path, arrays)
            blocks = transposer.rows(0, cells)
        start = 0
        for indptr, indices, values, _ in blocks:
            if ((indices < 0) | (indices >= cells)).any():
                raise Unusable(
                    f"is damaged: obsp/{key} names a cell that it lacks. Write it again."
                )
            block = csr_array((values, indices, indptr), shape=(len(indptr) - 1, cells))
            own = np.flatnonzero(new_rows[start : start + block.shape[0]] >= 0)
            block, own = block[own], start + own
            start += len(indptr) - 1
            # This sorts each row. It keeps a stored zero, which may be the distance to a twin.
            block.sum_duplicates()
            if block.shape[0]:
                yield own, _among_kept(block.indptr, block.indices, block.data, new_rows)


def _encode(
    block: SparseRows, fields: Sequence[Field], source: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return the bytes of the cells' two fields, and their places in those bytes."""
    columns, shapes = {}, np.diff(block.indptr)[:, None]
    for field, values in zip(fields, (block.indices, block.values), strict=True):
        values = values.astype(field.dtype, copy=False)
        starts = block.indptr[:-1] * values.itemsize
        columns[field.name] = Arrays(values.view(np.uint8), starts, shapes, values.dtype)
    records = encode_block(columns, fields, {}, 0, source)
    sections = join(records.pieces[1:])  # The first piece is the class, which the record has.
    places = np.empty(len(shapes), PLACE)
    places["offset"], places["size"] = sections.starts, sections.sizes
    places["payload"], places["members"] = records.info["payload"], records.info["members"]
    places["digest"] = hash_records(sections).view(np.int64)
    return sections.buffer, places


def with_neighbours(job: Job, records: Piece, first: int) -> Piece:
    """Add each graph's fields to `records`, whose positions start at `first`."""
    pieces, count = [records], len(records.sizes)
    for number in range(len(job.options.read.obsp)):
        places = job.load_array(places_name(number), slice(first, first + count))
        offsets, sizes = places["offset"].copy(), places["size"].copy()
        piece = Piece.of_ends(np.empty(sizes.sum() + SLACK, np.uint8), sizes.cumsum())
        path = job.work / _file_name(number)
        try:
            file = File(path.name, path.stat().st_size)
            ranges = Ranges([file], np.zeros(count, np.int64), offsets, sizes)
            LocalStorage(job.work, open_files=0).fetch(ranges)(0, count, piece.buffer)
            intact = (hash_records(piece).view(np.int64) == places["digest"]).all()
        except (DamageError, FileNotFoundError):
            intact = False
        if not intact:
            (job.work / "layout.json").unlink(missing_ok=True)  # The next run then saves it again.
            raise ShardifyError(
                f"{path} was lost or altered after it was written. Run the same command again."
            )
        pieces.append(piece)
    return join(pieces, np.empty(sum(piece.sizes.sum() for piece in pieces) + SLACK, np.uint8))


def _file_name(number: int) -> str:
    return f"neighbours-{number}.bin"
