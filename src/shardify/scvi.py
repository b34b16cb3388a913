"""A shard set as a data module for scvi-tools. Needs the extra `shardify[scvi]`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from shardify._core.errors import InputError, require, warn
from shardify._core.units import by_number, counted
from shardify._schema.classes import display
from shardify._schema.fields import MATRIX
from shardify._store.shard_set import Shards, catalog_of, stored_obs
from shardify._tables.values import text_of

# Import scvi first, so that if Lightning is missing too, the error names the extra `scvi`.
_VERSION = require("scvi", "scvi", "shardify.scvi").__version__

from shardify.lightning import ShardDataModule  # noqa: E402

__all__ = ["ScviDataModule"]

_UNKNOWN = "unknown"


@dataclass(frozen=True, eq=False)
class _AsScvi:
    """A transform that gives a batch the keys and shapes that scvi-tools' modules take.

    Attributes:
        before: The user's own transform, which runs first.
        batches: The code of the `batch` covariate for each row of obs.
    """

    before: Callable[[dict[str, Any]], dict[str, Any]] | None
    batches: np.ndarray
    n_labels: int

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        batch = self.before(batch) if self.before else batch
        covariate = self.batches[batch["index"].numpy()].astype(np.int64)
        batch["X"] = batch.pop(MATRIX)
        batch["batch"] = torch.from_numpy(covariate)[:, None]
        # The modulo turns the label -1 into the last code, which is named "unknown".
        batch["labels"] = (batch.pop("label") % self.n_labels)[:, None]
        return batch


def _combinations(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return a code for each row's combination of values, and the name of each code.

    Codes are in order of first appearance, so an append does not change them.
    """
    columns = [text_of(column) for _, column in frame.items()]
    codes = np.zeros(len(frame), np.int64)
    for name, column in zip(frame.columns, columns, strict=True):
        if unknown := int(np.count_nonzero(column.codes < 0)):
            warn(
                f"{unknown:,} of {counted(len(frame), 'cell')} {by_number(unknown, 'has', 'have')} "
                f"no known {name!r}, so batch_key gives {by_number(unknown, 'it', 'them')} the "
                f"value {_UNKNOWN!r}."
            )
        codes, _ = pd.factorize(codes * (len(column.categories) + 1) + column.codes + 1)
    firsts = np.unique(codes, return_index=True)[1]
    values = [[_UNKNOWN if pd.isna(v) else v for v in column[firsts]] for column in columns]
    names = np.array([" | ".join(row) for row in zip(*values, strict=True)], object)
    return codes.astype(np.min_scalar_type(len(names))), names


class ScviDataModule(ShardDataModule):
    """Batches of `X`, `batch` and `labels`, and the registry that scvi-tools builds a model from.

    >>> data = ScviDataModule("out/", batch_key=["donor_id", "assay"])  # doctest: +SKIP
    >>> model = scvi.model.SCVI(registry=data.registry)  # doctest: +SKIP
    >>> model.train(datamodule=data, max_epochs=10)  # doctest: +SKIP

    Args:
        batch_key: obs columns. Each combination of their values that occurs is one batch.
        options: The options of `ShardDataModule`.

    Attributes:
        batch_labels: The name of each code in `batch`.
        label_keys: The name of each code in `labels`: the classes, and last `unknown`.
    """

    def __init__(
        self, shards: Shards, *, batch_key: str | Iterable[str] | None = None, **options: Any
    ) -> None:
        super().__init__(shards, **options)
        catalog = catalog_of(self.shards)
        if catalog.manifest.values is None:
            raise InputError(f"{self.shards.path} does not hold cells, which scvi-tools models.")
        if catalog.manifest.values != "counts":
            warn(f"{self.shards.path} does not hold counts, which scVI's likelihoods expect.")
        if isinstance(batch_key, set | frozenset):
            raise InputError("batch_key is a set, whose order differs between runs. Pass a list.")
        self._keys = [batch_key] if isinstance(batch_key, str) else [*(batch_key or ())]
        if self._keys:
            codes, self.batch_labels = _combinations(stored_obs(self.shards, self._keys))
        else:
            codes, self.batch_labels = np.zeros(len(self.shards), np.uint8), np.array(["0"], object)
        self.label_keys = np.array([*map(display, self.shards.classes), _UNKNOWN], object)
        self.n_batch, self.n_labels = len(self.batch_labels), len(self.label_keys)
        for own in self._options.values():
            own["transform"] = _AsScvi(own.get("transform"), codes, self.n_labels)
        loader = self.train_dataloader()
        self.var_names = loader.var.index.to_numpy(object)
        self.n_vars = len(self.var_names)
        self.n_obs = self.n_train = int(loader.summary()["size"].sum())

    def inference_dataloader(self) -> Any:
        """Return every cell in the order of `shards.obs`, for a model's `dataloader=` argument.

        A `where=` given to the constructor filters these cells too.
        """
        return self._loader("predict", {}, rank=0, world_size=1)

    @property
    def registry(self) -> dict[str, Any]:
        """The registry that `setup_anndata` would have built, for a model's `registry=`."""
        batch_key = " | ".join(self._keys) or None
        labels_key = " | ".join(catalog_of(self.shards).manifest.label) or None
        return {
            "scvi_version": _VERSION,
            # Not "setup_datamodule": with that name, scvi-tools' checkpoints cannot save the model.
            "setup_method_name": "setup_anndata",
            "setup_args": {
                "layer": None,
                "batch_key": batch_key,
                "labels_key": labels_key,
                "size_factor_key": None,
                "categorical_covariate_keys": None,
                "continuous_covariate_keys": None,
            },
            "field_registries": {
                "X": _field_registry(
                    {"attr_name": "X", "attr_key": None},
                    {"n_obs": self.n_obs, "n_vars": self.n_vars, "column_names": self.var_names},
                    n_vars=self.n_vars,
                    n_cells=self.n_obs,
                ),
                "batch": _field_registry(
                    {"attr_name": "obs", "attr_key": "_scvi_batch"},
                    {"categorical_mapping": self.batch_labels, "original_key": batch_key},
                    n_batch=self.n_batch,
                ),
                "labels": _field_registry(
                    {"attr_name": "obs", "attr_key": "_scvi_labels"},
                    {"categorical_mapping": self.label_keys, "original_key": labels_key},
                    n_labels=self.n_labels,
                ),
                "size_factor": _field_registry({}, {}),
                "extra_categorical_covs": _field_registry({}, {}, n_extra_categorical_covs=0),
                "extra_continuous_covs": _field_registry({}, {}, n_extra_continuous_covs=0),
            },
        }


def _field_registry(data: dict[str, Any], state: dict[str, Any], **summary: int) -> dict[str, Any]:
    return {"data_registry": data, "state_registry": state, "summary_stats": summary}
