"""MuData's `.h5mu` files, which hold an AnnData for each modality and a top `obs` of all cells."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from shardify._core.errors import listing, suggest
from shardify._sources.cells.arrays import Array, SlicedArray
from shardify._sources.cells.containers import LAYER, X
from shardify._sources.cells.formats.elements import attribute, child, index_name, read_values
from shardify._sources.cells.formats.h5ad import StoredAnnData
from shardify._sources.cells.hdf5_arrays import open_with_arrays
from shardify._sources.cells.modalities import Modality
from shardify._sources.read_errors import Unusable

_RNA_NAMES = ("rna", "gex", "gene expression", "gene_expression", "expression", "scrna", "mrna")


class H5muFile(StoredAnnData):
    """After `select`, this is the AnnData of one modality, with the file's other annotations.

    Attributes:
        parts: The AnnData of each modality.
        shares_cells: False for `axis=1`, where the modalities share genes and have other cells.
    """

    def __init__(self, path: Path, stack: ExitStack) -> None:
        file, array = open_with_arrays(path, stack)
        if not self.recognises(file) or not len(file["mod"]):
            raise Unusable("has no modalities, so it is not MuData. Check its format.")
        super().__init__(file, array)
        self._file, self._top, self._name = file, StoredAnnData(file, array), ""
        self.parts = {name: StoredAnnData(file["mod"][name], array) for name in sorted(file["mod"])}
        self.shares_cells = attribute(file, "axis") != 1

    @staticmethod
    def recognises(file: h5py.File) -> bool:
        return "mod" in file and "obs" in file

    def select(self, modality: str) -> None:
        self._name, self._root = modality, self._file["mod"][modality]

    def parse(self, asked: str) -> tuple[str, str | None]:
        """The modality and the matrix, if any, that `MODALITY` or `MODALITY/LAYER` names."""
        name, _, matrix = asked.partition("/")
        if name not in self.parts:
            raise Unusable(f"has no modality {name!r}. {suggest(name, self.parts)}")
        return name, matrix or None

    def gene_expression(self) -> str:
        """The modality that holds the gene expression, by its name or its features' types."""
        names = list(self.parts)
        if len(names) > 1 and not self.shares_cells:
            raise Unusable(
                f"has modalities that share genes, not cells (axis=1): {listing(names)}. Choose "
                "one with --counts MODALITY. To convert them all, save each as an .h5ad file."
            )
        found = [name for name in names if name.lower() in _RNA_NAMES or len(names) == 1] or [
            name
            for name, part in self.parts.items()
            if "Gene Expression" in set(part.var(X).get("feature_types", ()))
        ]
        if len(found) != 1:
            raise Unusable(
                f"does not say which modality is the gene expression: {listing(names)}. "
                "Choose one with --counts MODALITY."
            )
        return found[0]

    def cells_left_out(self) -> int:
        """How many of the file's cells the selected modality lacks."""
        return int((self._rows_in(self._name) < 0).sum())

    def modality(self, name: str, key: str) -> Modality:
        stored, part = self.parts[name].matrix(key), self.parts[name]
        stored.name = f"{name}/{key.removeprefix(LAYER)}"
        if stored.shape[0] != _count_cells(self._file["mod"][name], part):
            raise Unusable(f"is damaged: {stored.name} does not fit its obs. Write it again.")
        return Modality(stored, self._rows_in(name)[self._top_rows()])

    def obs(self, key: str) -> pd.DataFrame:
        """The top obs, plus the modalities' obs columns that it lacks.

        They are named `MODALITY:COLUMN`. Those of the selected modality keep their plain names,
        unless the top obs has a column of that name.
        """
        own, rows = super().obs(key), self._top_rows()
        obs = self._top.obs(X).iloc[rows].set_axis(own.index)
        columns = dict(obs.items())
        for column, values in own.items():
            columns.setdefault(f"{self._name}:{column}" if column in obs else column, values)
        for name, part in self.parts.items():
            if name != self._name and self.shares_cells:
                table = part.obs(X).reset_index(drop=True).add_prefix(f"{name}:")
                if (picks := self._rows_in(name)[rows]).min(initial=0) < 0:
                    table = table.convert_dtypes(convert_string=False, convert_floating=False)
                columns |= {c: v for c, v in table.reindex(picks).items() if c not in columns}
        return pd.DataFrame({name: values.array for name, values in columns.items()}, own.index)

    def obs_blocks(self, key: str) -> Iterator[pd.DataFrame]:
        yield self.obs(key)  # The modalities may list the cells in any order.

    def obsm_keys(self) -> list[str]:
        # The top obsm has a mask of the cells of each modality, under its name.
        return sorted({*super().obsm_keys(), *self._top.obsm_keys()} - self.parts.keys())

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        if key in super().obsm_keys():
            return super().obsm_entry(key)
        entry, rows = self._top.obsm_entry(key), self._top_rows()
        if isinstance(entry, pd.DataFrame):
            return entry.iloc[rows]
        return SlicedArray(_PickedRows(entry, rows))

    def _top_rows(self) -> np.ndarray:
        """For each cell of the selected modality, its row in the top obs."""
        rows = self._rows_in(self._name)
        return np.argsort(rows, kind="stable")[(rows < 0).sum() :]

    def _rows_in(self, name: str) -> np.ndarray:
        """For each row of the top obs, its row in this modality, or -1."""
        part = self.parts[name]
        if (obsmap := child(self._file, "obsmap", name)) is not None:
            rows = read_values(obsmap).ravel().astype(np.int64) - 1
        elif (own := part.cell_names(X)).equals(top := self._top.cell_names(X)):
            rows = np.arange(len(own))
        elif own.is_unique and top.is_unique:
            rows = own.get_indexer(top)
        else:
            raise Unusable(
                f"has no obsmap and repeats cell names, so the cells of {name!r} cannot be "
                "matched. Make the names unique, and write it again."
            )
        cells = _count_cells(self._file["mod"][name], part)
        is_complete = np.array_equal(np.sort(rows[rows >= 0]), np.arange(cells))
        if len(rows) != _count_cells(self._file, self._top) or not is_complete:
            raise Unusable(
                f"does not list each cell of {name!r} once in its top obs and obsmap. Call "
                "update() on the MuData, and write it again."
            )
        return rows


def _count_cells(group: h5py.Group, part: StoredAnnData) -> int:
    """The length of obs, without reading the names where the layout allows it."""
    index = child(group, "obs", index_name(group["obs"]))
    values = child(index, "values") or index
    return len(values if isinstance(values, h5py.Dataset) else part.cell_names(X))


class _PickedRows:
    """Some rows of an array, which are read when it is sliced."""

    def __init__(self, array: Array, rows: np.ndarray) -> None:
        self._array, self._rows = array, rows
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, span: slice) -> np.ndarray:
        rows = self._rows[span]
        return self._array.read(int(rows.min()), int(rows.max()) + 1)[rows - rows.min()]
