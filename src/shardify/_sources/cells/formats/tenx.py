"""Cell Ranger's `.h5` files."""

from contextlib import ExitStack
from pathlib import Path

import h5py
import pandas as pd

from shardify._sources.cells.containers import FileContainer, X, text_index
from shardify._sources.cells.formats.elements import is_group, read_values
from shardify._sources.cells.hdf5_arrays import open_with_arrays
from shardify._sources.cells.matrices import Csr, Matrix
from shardify._sources.read_errors import Unusable

_SCANPY_NAMES = {"name": "gene_symbols", "feature_type": "feature_types"}


class TenxFile(FileContainer):
    """A file with one matrix calls it `X`. With several, each goes by its genome."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        root, self._array = open_with_arrays(path, stack)
        names = _matrix_groups(root)
        if not names:
            raise Unusable("holds no Cell Ranger matrix. Name its format with --from.")
        self._groups = {name if len(names) > 1 else X: root[name] for name in names}

    @staticmethod
    def recognises(file: h5py.File) -> bool:
        return bool(_matrix_groups(file))

    def matrices(self) -> list[str]:
        return list(self._groups)

    def matrix(self, key: str) -> Matrix:
        # The file holds genes by cells in CSC, which is the same as cells by genes in CSR.
        group = self._groups[key]
        parts = (self._array(group[name]) for name in ("indptr", "indices", "data"))
        return Csr(key, tuple(map(int, read_values(group["shape"])[::-1])), *parts)

    def obs(self, key: str) -> pd.DataFrame:
        return pd.DataFrame(index=text_index(read_values(self._groups[key]["barcodes"])))

    def var(self, key: str) -> pd.DataFrame:
        group = self._groups[key]
        if "features" in group:
            features = group["features"]
            ids, nodes = features["id"], {name: features[name] for name in features}
        else:  # Cell Ranger 2.
            ids, nodes = group["genes"], {"name": group["gene_names"]}
        columns = {
            _SCANPY_NAMES.get(name, name): read_values(node)
            for name, node in nodes.items()
            if name not in ("id", "_all_tag_keys") and not is_group(node)
        }
        return pd.DataFrame(columns, index=text_index(read_values(ids)))


def _matrix_groups(root: h5py.File) -> list[str]:
    """Since Cell Ranger 3, there is one group `matrix`. Before, there was one for each genome."""
    groups = [name for name in sorted(root) if is_group(root[name])]
    return [name for name in groups if "barcodes" in root[name] and "indptr" in root[name]]
