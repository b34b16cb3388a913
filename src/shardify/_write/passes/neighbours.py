"""Storing each cell's neighbours, for `--obsp`.

A neighbour is stored as its row of the shard set, which is known only once every filter has been
applied. So the encode pass leaves these fields out. The layout step reads each graph, renumbers
it, and saves every cell's fields in one file. The write pass adds them to the cell's record.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

from shardify._core.errors import DamageError, ShardifyError
from shardify._resolve.graphs import field_names
from shardify._schema.columns import Arrays, SparseRows
from shardify._schema.fields import Field
from shardify._sources.base import Source
from shardify._sources.cells.matrices import RowMatrix, ScatteredMatrix
from shardify._sources.cells.source import CellSource
from shardify._sources.cells.transpose import Transposer, write_piece
from shardify._sources.read_errors import Unusable
from shardify._store.codec.decode import SLACK
from shardify._store.codec.pieces import Piece, join
from shardify._store.local import LocalStorage
from shardify._store.storage import File, Ranges
from shardify._write.job import Job, edges_of
from shardify._write.output_folder import create_file
from shardify._write.passes.records import encode_block, hash_records

_PLACE = np.dtype([(name, "<i8") for name in ("offset", "size", "payload", "members", "digest")])
"""Where a cell's two fields are in the file of one graph. See `records.info_dtype`."""


def save_graphs(
    job: Job, sources: Sequence[Source], rows: np.ndarray, first_row: int, order: np.ndarray
) -> Iterator[np.ndarray]:
    """Save the neighbours of the kept input `rows`, the first of which becomes `first_row`.

    For each graph, yield a `_PLACE` for each position. `order` is the stored order of `rows`.
    """
    for number, key in enumerate(job.options.read.obsp):
        new_rows = np.full(sum(job.sizes), -1, np.int64)
        new_rows[rows] = first_row + np.arange(len(rows))
        fields = [field for name in field_names(key) for field in job.fields if field.name == name]
        places, done = np.empty(len(rows), _PLACE), 0
        with create_file(job.work / _file_name(number)) as stream:
            for source, (start, stop) in zip(sources, pairwise(edges_of(job.sizes)), strict=True):
                assert isinstance(source, CellSource)
                for block in _renumbered(job, source, key, new_rows[start:stop]):
                    data, info = _encode(block, fields, source.name)
                    info["offset"] += stream.tell()
                    places[done : done + len(info)] = info
                    done += len(info)
                    stream.write(data.data)
        places = places[order]
        job.save_array(f"neighbours-{number}", places)
        yield places


def _renumbered(
    job: Job, source: CellSource, key: str, new_rows: np.ndarray
) -> Iterator[SparseRows]:
    """Yield the graph between the kept cells. `new_rows` has each cell's row, or -1."""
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
            block = block[np.flatnonzero(new_rows[start : start + block.shape[0]] >= 0)]
            start += len(indptr) - 1
            # This sorts each row. It keeps a stored zero, which may be the distance to a twin.
            block.sum_duplicates()
            kept = np.flatnonzero(new_rows[block.indices] >= 0)
            if block.shape[0]:
                edges = kept.searchsorted(block.indptr)
                yield SparseRows(edges, new_rows[block.indices[kept]], block.data[kept], 0)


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
    places = np.empty(len(shapes), _PLACE)
    places["offset"], places["size"] = sections.starts, sections.sizes
    places["payload"], places["members"] = records.info["payload"], records.info["members"]
    places["digest"] = hash_records(sections).view(np.int64)
    return sections.buffer, places


def with_neighbours(job: Job, records: Piece, first: int) -> Piece:
    """Add each graph's fields to `records`, whose positions start at `first`."""
    pieces, count = [records], len(records.sizes)
    for number in range(len(job.options.read.obsp)):
        places = job.load_array(f"neighbours-{number}", slice(first, first + count))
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
