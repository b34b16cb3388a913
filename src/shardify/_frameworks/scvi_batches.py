"""Batches with the keys and shapes that scvi-tools' modules and training plans take."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardify._core.errors import InputError
from shardify._core.lazy import cached_property
from shardify._frameworks.scvi_registry import CATEGORICAL, CONTINUOUS, ModelInputs
from shardify._loading.transforms import Transform

Batch = dict[str, Any]


@dataclass(frozen=True, eq=False)
class AsScvi:
    """The loaders' transform. `before` is the user's own, which runs first."""

    before: Callable[..., Batch] | None
    inputs: ModelInputs

    @cached_property
    def _transform(self) -> Transform | None:
        return Transform(self.before, "transform") if self.before else None

    def __call__(self, batch: Batch, rng: np.random.Generator) -> Batch:
        if self._transform:
            seeds = rng.integers(2**64, size=2, dtype=np.uint64)
            batch = self._transform(batch, seeds)
        inputs, rows = self.inputs, batch["index"].numpy()

        def codes(*columns: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.stack([one[rows] for one in columns], 1, dtype=np.int64))

        batch["X"] = batch.pop(inputs.counts)
        batch["batch"] = codes(inputs.batch.codes)
        # The modulo turns the class -1 into the last code, which is the unlabelled one.
        classes = (batch.pop("label") % len(inputs.labels.names))[:, None]
        batch["labels"] = codes(inputs.labels.codes) if inputs.has_labels_key else classes
        if inputs.categorical:
            batch[CATEGORICAL] = codes(*(one.codes for one in inputs.categorical))
        if inputs.continuous_keys:
            batch[CONTINUOUS] = torch.from_numpy(inputs.continuous[rows])
        if inputs.proteins:
            batch["proteins"] = batch.pop(inputs.proteins).float()
        return batch


class WithLabelledCells:
    """Pairs each batch with its own labelled cells, or with None if it has none.

    SCANVI's classifier learns only from the second batch of such a pair. Given single batches, it
    would train without an error, as if no cell had a label.
    """

    def __init__(self, loader: Any, unlabelled_code: int) -> None:
        self._loader, self._unlabelled_code = loader, unlabelled_code

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[tuple[Batch, Batch | None]]:
        for batch in self._loader:
            is_labelled = batch["labels"][:, 0] != self._unlabelled_code
            if is_labelled.all():
                yield batch, batch
            elif is_labelled.any():
                keys = ("X", "batch", "labels", CATEGORICAL, CONTINUOUS, "proteins", "index")
                yield batch, {key: batch[key][is_labelled] for key in keys if key in batch}
            else:
                yield batch, None


class WithLabelledBatches(WithLabelledCells):
    """Pairs each batch with a whole batch from a second loader, which has only labelled cells.

    scvi-tools trains so on an AnnData. Where labels are rare, a batch's own would be too few.
    """

    def __init__(self, loader: Any, labelled: Any) -> None:
        self._loader, self._labelled = loader, labelled

    def __iter__(self) -> Iterator[tuple[Batch, Batch | None]]:
        if len(self._loader) > len(self._labelled):
            raise InputError(
                "This epoch is longer than the first, and SCANVI would run out of labelled "
                "batches. Give epoch_size a number."
            )
        with closing(iter(self._loader)) as batches, closing(iter(self._labelled)) as labelled:
            yield from zip(batches, labelled, strict=False)

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)
        self._labelled.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict() | {"labelled": self._labelled.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._labelled.load_state_dict(state.get("labelled"))
        self._loader.load_state_dict(state)
