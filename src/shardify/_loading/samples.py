"""The samples of a batch or a few, as collators see them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from shardify._loading.buffers import Pool
from shardify._loading.readers import Feed, Request
from shardify._schema.columns import Arrays, Blobs, SparseRows
from shardify._schema.fields import Field
from shardify._store.codec.decode import SampleBuffer


@dataclass(frozen=True)
class Surroundings:
    """What all of a loader's batches share. `obs` has a value for each row."""

    feed: Feed
    fields: Mapping[str, Field]
    width: int
    obs: Mapping[str, np.ndarray]
    pool: Pool


@dataclass(slots=True)
class Drawn:
    """The draws `part` of a window."""

    around: Surroundings
    scanned: SampleBuffer
    request: Request
    window_seeds: np.ndarray
    part: slice

    def __len__(self) -> int:
        return self.part.stop - self.part.start

    @property
    def labels(self) -> np.ndarray:
        return self.request.labels[self.part]

    @property
    def rows(self) -> np.ndarray:
        return self.request.rows[self.part]

    def seeds(self) -> np.ndarray:
        return self.window_seeds[self.part]

    def totals(self) -> np.ndarray:
        assert self.request.totals is not None
        return self.request.totals[self.part]

    def panels(self) -> np.ndarray:
        return self.around.feed.panels_of(self.rows)

    def obs(self, column: str) -> np.ndarray:
        return self.around.obs[column][self.rows]

    def sparse(self, field: str) -> SparseRows:
        around, picks = self.around, self.request.picks[self.part]
        return self.scanned.sparse(
            around.fields[field], picks, around.width, empty=around.pool.empty
        )

    def arrays(self, field: str) -> Arrays:
        return self.scanned.arrays(self.around.fields[field], self.request.picks[self.part])

    def blobs(self, field: str) -> Blobs:
        return self.scanned.blobs(self.around.fields[field], self.request.picks[self.part])

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return self.around.pool.empty(shape, dtype)
