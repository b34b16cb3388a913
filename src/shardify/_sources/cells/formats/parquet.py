"""Parquet files with a row for each cell, as Tahoe-100M, X-Atlas/Orion and scTab publish them.

This module finds the files and their columns, and reads obs. `parquet_lists.py` reads the matrix,
and `parquet_tables.py` the tables beside the files.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from shardify._core.errors import InputError, listing, note, suggest
from shardify._core.units import counted
from shardify._core.urls import UrlPath, as_path
from shardify._sources import folders
from shardify._sources.base import Genes, Source
from shardify._sources.cells.containers import RAW, Container, X
from shardify._sources.cells.formats import parquet_obs, parquet_tables
from shardify._sources.cells.formats.parquet_lists import (
    MARKER_NUMBER,
    MARKER_VALUE,
    ListMatrix,
    list_columns,
)
from shardify._sources.cells.source import CellSource
from shardify._sources.options import ReadOptions
from shardify._sources.read_errors import Unusable, reading
from shardify._sources.records import files
from shardify._sources.records.common import constant

_SUFFIXES = (".parquet", ".pq")
_TAHOE = ("expressions", "genes")
_LAYOUTS = (_TAHOE, ("gene_expression", "gene_token_id"), ("X", None))
"""The columns of values and of gene numbers in Tahoe-100M, Orion and scTab."""

_READ_BYTES = 1 << 16
_SEEKABLE_VALUES = 1 << 24


@dataclass(frozen=True, kw_only=True)
class ParquetCells(CellSource):
    """One parquet file of cells.

    Attributes:
        counts, indices, marker: See `ListMatrix`.
        gene_table: The path of the gene table.
        lookups: For each integer column that has one, the path of the table that names its values.
        split: For scTab, the name of the file's folder, if that is `train`, `val` or `test`.
        unread: The other nested columns, which are not stored.
    """

    path: str
    counts: str
    indices: str | None
    gene_table: str
    marker: bool = False
    lookups: Mapping[str, str] = field(default_factory=dict, hash=False)
    split: str | None = None
    unread: Sequence[str] = ()

    def container(self, stack: ExitStack) -> "ParquetContainer":
        return ParquetContainer(self, stack.enter_context(_open_file(as_path(self.path))))

    def genes(self) -> Genes:
        # Files that share a table give the same object, so that it is matched only once.
        described = parquet_tables.load_genes(self.gene_table, self.indices).described
        if (key := (self.gene_ids, self.values, self.matrix)) not in described:
            genes = super().genes()
            assert genes  # Only an AnnData can lack a matrix.
            described[key] = genes
        return described[key]

    def default_split(self) -> str | None:
        return self.split and "split"

    def files(self) -> Sequence[Path]:
        return [as_path(path) for path in (self.path, self.gene_table, *self.lookups.values())]

    def seekable(self) -> bool:
        # A row group can only be decoded from its start.
        with reading(self.path), ExitStack() as stack:
            groups = self.container(stack).lists.row_groups
        return all(values <= _SEEKABLE_VALUES for _, values in groups)


SOURCES = (ParquetCells,)


class ParquetContainer(Container):
    def __init__(self, source: ParquetCells, file: pq.ParquetFile) -> None:
        self._source, self._file = source, file
        self.genes = parquet_tables.load_genes(source.gene_table, source.indices)
        self.lists = ListMatrix(
            source.matrix, file, source.counts, source.indices, self.genes, source.marker
        )

    def matrices(self) -> list[str]:
        return [self._source.matrix]

    def matrix(self, key: str) -> ListMatrix:
        return self.lists

    def var(self, key: str) -> pd.DataFrame:
        return self.genes.var

    def obs(self, key: str) -> pd.DataFrame:
        first, *others = self.obs_blocks(key)
        return pd.concat([first, *others]) if others else first

    def obs_blocks(self, key: str) -> Iterator[pd.DataFrame]:
        for obs in parquet_obs.obs_blocks(self._file):
            for name, path in self._source.lookups.items():
                obs[name] = parquet_tables.named_labels(obs[name], path)
            if self._source.split:
                obs["split"] = constant(self._source.split, len(obs))
            yield obs


@contextmanager
def _open_file(path: Path) -> Iterator[pq.ParquetFile]:
    """Open a file so that its pages are read as they are needed, and not whole row groups."""
    with (
        path.open("rb") if isinstance(path, UrlPath) else pa.OSFile(bytes(path)) as stream,
        pq.ParquetFile(
            stream, buffer_size=_READ_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file,
    ):
        yield file


def recognises(path: Path) -> bool:
    if path.is_dir():
        # A few parquet files among images, say, do not make a folder of cells.
        if not folders.is_mostly(path, _SUFFIXES) and files.recognises(path):
            return False
        return any(map(_has_lists, _parquet_files(path)))
    if not path.name.lower().endswith(_SUFFIXES):
        return False
    return _has_lists(path) or _is_table_of_an_atlas(path)


def open_sources(path: Path, options: ReadOptions, bad: folders.OnBadFile) -> list[Source]:
    var = as_path(options.var).absolute() if options.var else None
    if var and not var.is_file():
        raise InputError(f"{var} is not a file. Give the table of genes with --var.")
    if path.is_dir():
        root, found = path, [f for f in _parquet_files(path) if f != var and _has_lists(f)]
        if not found:
            raise InputError(f"{path} holds no parquet file with lists of values. Check the path.")
    elif path == var or _is_table_of_an_atlas(path):
        note(f"Passing over {path}, which is a table without cells.")
        return []
    else:
        root, found = path.parent, [path]

    @cache
    def tables_for(folder: Path) -> tuple[Path | None, dict[str, str]]:
        """The gene table of a folder's files, and the tables that name their labels."""
        own = parquet_tables.find_gene_table(folder, root)
        lookups = (own or folder).parent / parquet_tables.LOOKUPS
        tables = folders.walk(lookups) if lookups.is_dir() else ()
        return var or own, {table.stem: str(table) for table in tables if table.suffix in _SUFFIXES}

    def open_one(file: Path) -> Source:
        with reading(str(file)):
            return _source(file, folders.source_name(file, path), options, *tables_for(file.parent))

    return folders.open_each(found, open_one, bad)


def review(sources: Sequence[Source]) -> None:
    ours = [source for source in sources if isinstance(source, ParquetCells)]
    for path, indices in dict.fromkeys((source.gene_table, source.indices) for source in ours):
        genes = parquet_tables.load_genes(path, indices)
        note(
            f"Taking {counted(len(genes.var), 'gene')} from {path}, starting with "
            f"{genes.var.index[0]!r}" + (f" ({genes.numbering})." if indices else ".")
        )
    if marked := sum(source.marker for source in ours):
        note(
            f"Dropping the marker entry (number {MARKER_NUMBER} with the value {MARKER_VALUE}) "
            f"that starts the cells of {counted(marked, 'parquet file')}. It is no gene."
        )
    if named := dict.fromkeys(name for source in ours for name in source.lookups):
        note(f"Naming the values of {listing(named)} by the tables in {parquet_tables.LOOKUPS}.")
    if unread := dict.fromkeys(name for source in ours for name in source.unread):
        note(f"Parquet columns of lists or structs are not stored in obs: {listing(unread)}.")


def _source(
    path: Path, name: str, options: ReadOptions, genes: Path | None, lookups: Mapping[str, str]
) -> ParquetCells:
    with _open_file(path) as file:
        schema = file.schema_arrow
        counts, indices = _choose_columns(schema, options)
        if genes is None:
            raise Unusable(
                "has no table of genes beside it that can be read, such as "
                "metadata/gene_metadata.parquet or var.parquet. Give one with --var."
            )
        integers = {column.name for column in schema if pa.types.is_integer(column.type)}
        nested = [column.name for column in schema if pa.types.is_nested(column.type)]
        is_sctab = counts == "X" and "split" not in schema.names
        split = path.parent.name
        source = ParquetCells(
            title=name,
            path=str(path),
            matrix=RAW if options.counts == "raw" else options.counts or X,
            counts=counts,
            indices=indices,
            gene_table=str(genes),
            lookups={column: table for column, table in lookups.items() if column in integers},
            split=split if is_sctab and split in ("train", "val", "test") else None,
            unread=[column for column in nested if column not in (counts, indices)],
        )
        container = ParquetContainer(source, file)
        is_gene = container.genes.columns[MARKER_NUMBER] >= 0 and (counts, indices) != _TAHOE
        return replace(source, marker=not is_gene and container.lists.starts_with_marker())


def _choose_columns(schema: pa.Schema, options: ReadOptions) -> tuple[str, str | None]:
    """The columns of values and of gene numbers: those that the options name, or a layout's."""
    lists = list_columns(schema)
    counts = options.counts or next((name for name, _ in _LAYOUTS if name in lists), None)
    if counts is None:
        raise Unusable(
            "is not in a layout that shardify knows. Name the cells' values with --counts, and any "
            f"gene numbers with --indices. Columns of lists: {listing(lists) or 'none'}."
        )
    indices = options.indices or next((name for _, name in _LAYOUTS if name in lists), None)
    for name in filter(None, (counts, indices)):
        if name not in lists:
            raise Unusable(f"has no column {name!r} with lists of numbers. {suggest(name, lists)}")
    if indices == counts:
        raise Unusable(f"cannot have both values and genes in {counts!r}. Check --counts.")
    if indices and lists[indices].kind == "f":
        raise Unusable(f"has {lists[indices]} in {indices!r}, but gene numbers must be integers.")
    return counts, indices


def _parquet_files(folder: Path) -> Iterator[Path]:
    for file in folders.walk(folder):
        if file.name.lower().endswith(_SUFFIXES) and not parquet_tables.is_side_table(file, folder):
            yield file


def _is_table_of_an_atlas(path: Path) -> bool:
    """Whether a file, which a pattern may have matched, is one of the tables beside the cells."""
    genes = parquet_tables.find_gene_table(path.parent, path.parent)
    if genes is None:
        return False
    atlas = genes.parent.parent if genes.parent.name == "metadata" else genes.parent
    return parquet_tables.is_side_table(path, atlas)


def _has_lists(path: Path) -> bool:
    """Whether a file has lists of numbers, which a list of files does not.

    A damaged file counts too, so that opening it reports the damage.
    """
    try:
        with reading(str(path)), _open_file(path) as file:
            return bool(list_columns(file.schema_arrow))
    except InputError:
        return True
