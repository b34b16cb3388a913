"""What a format of cells must provide. Its subclasses are in `formats/`.

A container is an open input, seen as AnnData: named matrices, `obs`, `var` and `obsm`. It is
opened for one piece of work, and used by one thread. `CellSource` does everything else.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._sources.cells.arrays import Array, SlicedArray
from shardify._sources.cells.matrices import Csr, Matrix
from shardify._sources.cells.modalities import Modality

X, RAW, LAYER = "X", "raw.X", "layers/"
NO_MATRIX = ""
"""The key that stands for the matrix of an AnnData that has only obsm. See `empty_matrix`."""


class Container(ABC):
    """An open input. Its matrices have keys such as `X`, `raw.X` and `layers/counts`."""

    def matrices(self) -> list[str]:
        """The keys of its matrices."""
        return [X]

    @abstractmethod
    def matrix(self, key: str) -> Matrix: ...

    @abstractmethod
    def obs(self, key: str) -> pd.DataFrame:
        """A row for each cell of this matrix, indexed by text."""

    def obs_blocks(self, key: str) -> Iterator[pd.DataFrame]:
        """`obs` as one or more frames. A format that can be very large reads a block at a time."""
        yield self.obs(key)

    @abstractmethod
    def var(self, key: str) -> pd.DataFrame:
        """A row for each gene of this matrix, indexed by text."""

    def cell_names(self, key: str) -> pd.Index:
        """The index of `obs`. A subclass may be able to read it without the columns."""
        return self.obs(key).index

    def name_blocks(self, key: str) -> Iterator[pd.Index]:
        """`cell_names` in one or more pieces."""
        yield self.cell_names(key)

    def obsm_keys(self) -> list[str]:
        return []

    def obsm_entry(self, key: str) -> Array | pd.DataFrame:
        raise KeyError(key)

    def obsm(self, key: str) -> Array:
        """The values of an obsm entry, whether it is an array or a table."""
        entry = self.obsm_entry(key)
        return SlicedArray(entry.to_numpy()) if isinstance(entry, pd.DataFrame) else entry

    def obsp_keys(self) -> list[str]:
        return []

    def obsp(self, key: str) -> Matrix:
        """A graph of cells by cells, in the order of `obs`."""
        return self.matrix(f"obsp/{key}")

    def select(self, modality: str) -> None:
        """In an input with modalities, choose the one whose matrices and cells are meant."""
        raise KeyError(modality)

    def modality(self, name: str, key: str) -> Modality:
        """The matrix `key` of another modality, aligned to the cells of the selected one."""
        raise KeyError(name)

    def notes(self) -> list[str]:
        """Notes for the user about how the input is read. `{}` stands for its name."""
        return []

    def organism(self) -> str | None:
        return None

    def lacks_chunks(self, key: str) -> bool:
        """Whether part of a matrix or obsm entry is absent from storage, and so reads as zeros."""
        return False


class FileContainer(Container):
    """The reader of a `CellFormat`. The static methods are asked before any input is opened.

    The constructor takes the input's `Path` and an `ExitStack`, which closes whatever it opens.
    `cells_in` is then set to the value of `--cells-in`.
    """

    cells_in: str | None = None

    @staticmethod
    def recognises(file: Any) -> bool:
        """Whether a file whose name does not give a format has this one.

        `file` is an open `h5py.File` if the format is HDF5, and otherwise a `Path`.
        """
        return False

    @staticmethod
    def side_files(path: Path) -> list[Path]:
        """The files beside `path` that belong to the same input."""
        return []

    @staticmethod
    def is_stray(path: Path) -> bool:
        """Whether a file has this format's suffix, but is probably some other tool's output."""
        return False

    @staticmethod
    def name_parts(path: Path) -> tuple[str, ...]:
        """The parts of the path from whose end the source's name is made."""
        return path.parts[1:]

    @staticmethod
    def files(path: Path, keys: Sequence[str]) -> list[Path]:
        """The files that are read. `keys` names the tables, matrices and obsm entries in use."""
        return [path]

    @staticmethod
    def linked_files(path: Path, keys: Sequence[str]) -> list[str]:
        """Further files to which links inside the input lead."""
        return []


def empty_matrix(cells: int) -> Matrix:
    """A matrix without genes. With it, an input that has none passes the checks of its cells."""
    parts = (SlicedArray(np.zeros(size, np.int32)) for size in (cells + 1, 0, 0))
    return Csr(NO_MATRIX, (cells, 0), *parts)


def counts_name(key: str) -> str:
    """What `--counts` calls the matrix with this key."""
    short = key.removeprefix(LAYER)
    return "raw" if key == RAW else key if short in (X, "raw") else short


def text_index(labels: Any, name: str | None = None) -> pd.Index:
    """An index of text, from names of any type. A missing name becomes empty text."""
    if pd.api.types.infer_dtype(array := np.asarray(labels), skipna=False) != "string":
        items = pd.Series(labels).astype(object)
        array = items.where(items.notna(), "").map(lambda item: str(decoded(item))).to_numpy()
    return pd.Index(array, dtype=object, name=name)


def decoded(item: Any) -> Any:
    return item.decode() if isinstance(item, bytes) else item
