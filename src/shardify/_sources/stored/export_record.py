"""What `export` writes to `uns["shardify"]`: all of a shard set that AnnData has no place for.

Users edit such a file and save it again, which keeps `uns`. So the record also has what is needed
to tell which of its parts still hold.
"""

import base64
import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd

from shardify._tables.frames import read_frame, write_frame

KEY = "shardify"
_VERSION = 1
_BLOCK_VALUES = 1 << 20


@dataclass(frozen=True)
class ExportRecord:
    """Every attribute is JSON data.

    Attributes:
        schema: `fields`, `label`, `classes` and `values` as in a manifest, and the annotations.
        inputs: The inputs that have a cell in the file, as in a manifest.
        provenance: The options and findings that a conversion of the shard set would keep.
        matrix: The `matrix_fingerprint` of X as it was written.
        label_copies: If a cell's class is not its label in obs, each of the label's columns has a
            copy, which tells later which cells' labels were edited. These are the copies' names.
        changed_columns: For `obs` and `var`, what `restored` needs to know of each column that
            had to change its name or type.
    """

    schema: dict[str, Any]
    inputs: list[dict[str, Any]]
    provenance: dict[str, Any]
    encoding: str
    matrix: list[Any]
    label_copies: dict[str, str]
    changed_columns: dict[str, dict[str, dict[str, str]]]

    def to_text(self) -> str:
        return json.dumps({"version": _VERSION, **asdict(self)})

    @classmethod
    def from_text(cls, text: str) -> "ExportRecord":
        content = json.loads(text)
        if content.pop("version") != _VERSION:
            raise ValueError("a later release of shardify wrote it")
        return cls(**content)


def matrix_fingerprint(group: Any) -> list[Any]:
    """Return a stored matrix's shape, its number of values, and a checksum of all of them."""
    if group is None or "indptr" not in getattr(group, "keys", tuple)():
        return []
    values, crc = group["data"], 0
    for start in range(0, values.shape[0], _BLOCK_VALUES):
        crc = zlib.crc32(values[start : start + _BLOCK_VALUES], crc)
    return [*map(int, group.attrs["shape"]), values.shape[0], crc]


def packed_values(values: pd.Series) -> str:
    """Return some values of any type, indexed by the text that stands for each, as text."""
    write_frame(values.to_frame("value"), stream := io.BytesIO())
    return base64.b64encode(stream.getvalue()).decode()


def restored(frame: pd.DataFrame, changes: Mapping[str, Mapping[str, str]]) -> pd.DataFrame:
    """Give the columns their names and types again. One that has other values now keeps them.

    A change has the column's original `name`, and its `dtype` or else its `packed_values`. It has
    `missing` if None, and not NaN, stood for a missing value.
    """
    frame = frame.copy(deep=False)
    for name in changes.keys() & set(frame.columns):
        column, change = frame[name], changes[name]
        if "values" in change:
            values = read_frame(io.BytesIO(base64.b64decode(change["values"])))["value"]
            places = values.index.get_indexer(column.astype(object))
            if ((places >= 0) | column.isna()).all():
                frame[name] = values.array.take(places, allow_fill=True)
        elif "dtype" in change and (column.dtype.kind == "f") == (change["dtype"] != "object"):
            frame[name] = column.astype(change["dtype"])
            if "missing" in change:
                frame[name] = np.where(column.isna(), np.array(None), frame[name])
    return frame.rename(columns={name: change["name"] for name, change in changes.items()})
