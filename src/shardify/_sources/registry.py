"""The input formats. A new format takes one entry here, and one module that reads it.

The choices of `--from`, the errors about options, the search of folders and the saving of a job's
sources all follow from this table. `--help` imports it, so an entry only names its reader, which
is imported when first needed.
"""

import pkgutil
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Format:
    """A kind of input.

    Attributes:
        name: What `--from` and messages call it.
        options: The fields of `ReadOptions` that it takes, besides `from_` and `skip_bad`.
        location: Its reader under `shardify._sources`, as `module` or `module:Class`.
        only_if_alone: A folder's search takes it only if the folder holds no format without this
            flag, unless `--from` names it. Every format added after release 0.1 sets it, so that
            a folder that converted then still gives the same samples.
    """

    name: str
    options: tuple[str, ...] = ()
    location: str = ""
    only_if_alone: bool = False

    @property
    def reader(self) -> Any:
        return pkgutil.resolve_name(f"shardify._sources.{self.location}")


@dataclass(frozen=True, kw_only=True)
class CellFormat(Format):
    """One file or store holds a matrix of cells. The reader is a subclass of `FileContainer`.

    The search of a folder finds every input of these formats, and they can be mixed.

    Attributes:
        suffixes: A file whose name ends in one of these has this format.
        shared_suffixes: A file whose name ends in one of these may have it, and is opened to see.
        markers: A folder is one input if it holds one of these files, or has the first suffix.
        hdf5: Files are HDF5, so they are first checked for damage that would crash the library.
        from_aligner: Files hold an aligner's output, with barcodes and no user's annotations.
    """

    suffixes: tuple[str, ...] = ()
    shared_suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    hdf5: bool = False
    from_aligner: bool = False


@dataclass(frozen=True, kw_only=True)
class ModuleFormat(Format):
    """A format that takes a whole file or folder, and makes its own sources.

    These are asked in order about a path that holds no `CellFormat`. The reader is a module with:

    - `recognises(path)`: whether the file or folder has this format.
    - `open_sources(path, options, on_bad_file)`: the list of its sources.
    - `SOURCES`: their classes. These are dataclasses with `title` and `path`, and with fields
      that JSON can hold, so that a job can save them.
    - `review(sources)`, optionally: checks and messages that concern all sources together.

    Attributes:
        side_files: Suffixes of files that belong beside its inputs, and need no mention.
        stores_bytes: Files are stored unparsed, so an archive of cells must be refused first.
        takes_any_file: It takes every file of a folder, so a folder of matrices is refused too.
    """

    side_files: tuple[str, ...] = ()
    stores_bytes: bool = False
    takes_any_file: bool = False


_MATRIX = ("counts", "gene_ids")
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_ANNDATA = (*_MATRIX, "obsm", "layer", "obsp")

SHARDS = Format("shards", (), "stored.shards")
"""A shard set, which is recognised before any other format and never searched for in a folder."""

_ENTRIES = (
    CellFormat(
        "h5ad", _ANNDATA, "cells.formats.h5ad:H5adFile", suffixes=(".h5ad", ".h5ad.gz"), hdf5=True
    ),
    CellFormat(
        "zarr",
        _ANNDATA,
        "cells.formats.zarr_store:ZarrStore",
        suffixes=(".zarr", ".zarr.zip"),
        markers=(".zgroup", "zarr.json"),
    ),
    CellFormat(
        "10x",
        _MATRIX,
        "cells.formats.tenx:TenxFile",
        shared_suffixes=(".h5", ".h5.gz"),
        hdf5=True,
        from_aligner=True,
    ),
    CellFormat(
        "mtx",
        (*_MATRIX, "layer", "cells_in"),
        "cells.formats.mtx:MtxFiles",
        suffixes=(".mtx", ".mtx.gz"),
        from_aligner=True,
    ),
    CellFormat(
        "loom",
        (*_MATRIX, "obsm", "layer"),
        "cells.formats.loom:LoomFile",
        suffixes=(".loom", ".loom.gz"),
        hdf5=True,
        only_if_alone=True,
    ),
    CellFormat(
        "h5mu",
        (*_ANNDATA, "modality"),
        "cells.formats.h5mu:H5muFile",
        suffixes=(".h5mu", ".h5mu.gz"),
        hdf5=True,
        only_if_alone=True,
    ),
    CellFormat(
        "soma",
        (*_MATRIX, "obsm", "layer"),
        "cells.formats.soma:SomaExperiment",
        suffixes=(".soma",),
        markers=("__tiledb_group.tdb", "__group"),
        only_if_alone=True,
    ),
    CellFormat(
        "table",
        ("gene_ids", "cells_in"),
        "cells.formats.count_table:CountTable",
        shared_suffixes=_TABLE_SUFFIXES + tuple(f"{suffix}.gz" for suffix in _TABLE_SUFFIXES),
        only_if_alone=True,
    ),
    ModuleFormat("sessions", ("join", "allow_pickle"), "records.sessions", side_files=(".npz",)),
    ModuleFormat("npz", ("lengths",), "records.npz"),
    ModuleFormat("webdataset", (), "records.tars", stores_bytes=True),
    ModuleFormat(
        "parquet", (*_MATRIX, "indices", "var"), "cells.formats.parquet", only_if_alone=True
    ),
    ModuleFormat("files", ("root",), "records.files", stores_bytes=True, takes_any_file=True),
    SHARDS,
)
FORMATS: dict[str, Format] = {entry.name: entry for entry in _ENTRIES}
CELL_FORMATS = {entry.name: entry for entry in _ENTRIES if isinstance(entry, CellFormat)}
MODULE_FORMATS = [entry for entry in _ENTRIES if isinstance(entry, ModuleFormat)]

# Inputs that are Python objects. `--from` cannot name these.
ANNDATA = Format("AnnData", _ANNDATA)
SOMA_QUERY = Format("soma", FORMATS["soma"].options)
SOURCE = Format("Source")
CELL_SOURCE = Format("sparse Source", ("gene_ids",))
EXPORT = Format("export", (), "stored.exported")
"""An h5ad file that `export` wrote. It is found and surveyed as an h5ad first."""
ITERABLE = Format("iterable", (), "records.iterables")


def formats_taking(option: str) -> list[Format]:
    """The formats that take this field of `ReadOptions`. Empty if the option is for all inputs."""
    return [entry for entry in (*_ENTRIES, ANNDATA, CELL_SOURCE) if option in entry.options]
