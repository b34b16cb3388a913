"""The inputs' own var columns: each gene's row comes from the first input that has the column."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from shardify._tables.frames import merge_frames, with_default_text

NAME = "_name"
"""The column for an input's own var index, where that is not the gene's id."""

MOST_COLUMNS = 100
"""Later inputs add no column past this: an atlas's files have thousands between them."""


class OwnColumns:
    def __init__(self) -> None:
        self.left_out: dict[str, None] = {}
        self.index_names: list[Any] = []
        self._filled: dict[str, np.ndarray] = {}
        self._pieces: dict[str, list[pd.Series]] = {}

    def add(self, var: pd.DataFrame, features: np.ndarray, n_features: int) -> None:
        """Keep an input's values for those of its features that have none yet."""
        self.index_names.append(var.index.name)
        columns = {NAME: var.index} | {str(name): column for name, column in var.items()}
        for name, column in columns.items():
            crowded = len(self._pieces) > MOST_COLUMNS and len(self.index_names) > 1
            if crowded and name not in self._pieces:
                self.left_out[name] = None
                continue
            filled = self._filled.get(name, np.empty(0, bool))
            filled = self._filled[name] = np.pad(filled, (0, n_features - len(filled)))
            rows = np.flatnonzero(~filled[features])
            if len(rows):
                filled[features[rows]] = True
                piece = pd.Series(column.array[rows], features[rows], column.dtype, name)
                self._pieces.setdefault(name, []).append(piece)

    @property
    def names(self) -> list[str]:
        return list(self._pieces)

    def frame(self, names: Iterable[str], rows: np.ndarray, n_rows: int) -> pd.DataFrame:
        """These columns over `n_rows` genes, given the row of each feature, or -1."""
        columns = {}
        for name in names:
            pieces = self._pieces[name]
            places = rows[np.concatenate([piece.index for piece in pieces])]
            picks = np.full(n_rows + 1, -1)
            picks[places[::-1]] = np.arange(len(places))[::-1]
            picks = picks[:-1]
            frames = [piece.to_frame() for piece in pieces]
            if (picks < 0).any():
                frames.append(pd.DataFrame(index=[-1]))
            merged = frames[0] if len(frames) == 1 else with_default_text(merge_frames(frames))
            columns[name] = merged[name].iloc[picks].reset_index(drop=True)
        return pd.DataFrame(columns, index=pd.RangeIndex(n_rows))
