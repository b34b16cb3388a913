"""Writing the neighbours that `--obsp` stored back to `obsp`, for `export`."""

from collections.abc import Callable

import h5py
import numpy as np

from shardify._schema.fields import Field
from shardify._store.catalog import Catalog
from shardify._store.codec.decode import SampleBuffer


def graph_fields(catalog: Catalog) -> dict[str, tuple[Field, Field]]:
    """Return the field of rows and the field of weights of each graph, by its key."""
    fields, parts = {field.name: field for field in catalog.manifest.fields}, catalog.manifest.parts
    keys = [key for part in parts for key in part.provenance["options"].get("obsp", ())]
    return {key: (fields[f"{key}_rows"], fields[f"{key}_weights"]) for key in keys}


def without_graphs(catalog: Catalog) -> list[Field]:
    """Return the fields that are no part of a graph."""
    graphs = [field for pair in graph_fields(catalog).values() for field in pair]
    return [field for field in catalog.manifest.fields if field not in graphs]


def graph_writer(
    file: h5py.File, key: str, catalog: Catalog
) -> Callable[[SampleBuffer, np.ndarray, int], None]:
    """Create an obsp entry as a CSR matrix that grows with each block of cells."""
    fields = dict(zip(("indices", "data"), graph_fields(catalog)[key], strict=True))
    file.require_group("obsp").attrs.update({"encoding-type": "dict", "encoding-version": "0.1.0"})
    group, shape = file.create_group(f"obsp/{key}"), (len(catalog), len(catalog))
    group.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": shape})
    for name, field in fields.items():
        group.create_dataset(name, (0,), field.dtype, maxshape=(None,), chunks=(1 << 16,))
    group.create_dataset("indptr", (len(catalog) + 1,), np.int64)

    def write(samples: SampleBuffer, picks: np.ndarray, first: int) -> None:
        before = len(group["data"])
        for name, field in fields.items():
            # Cells that were stored before an append added the graph have no neighbours.
            none = np.empty(0, field.dtype)
            cells = [none if cell is None else cell for cell in samples.listed(field, picks)]
            ends = before + np.cumsum([len(cell) for cell in cells])
            group[name].resize((ends[-1],))
            group[name][before:] = np.concatenate(cells)
        group["indptr"][first + 1 : first + len(picks) + 1] = ends

    return write
