"""The registry, in which scvi-tools records where a model's inputs are in an AnnData."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._frameworks.scvi_covariates import Categories, comparable
from shardify._store.manifest import Manifest

Registry = dict[str, Any]

CATEGORICAL, CONTINUOUS = "extra_categorical_covs", "extra_continuous_covs"


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """What a model takes from each cell.

    Attributes:
        counts: The field that becomes `X`.
        layer: The layer of an AnnData that has the counts, or None for `X`.
        labels: They have no `codes` if they are the shard set's classes, for want of `labels_key`.
        continuous: A row for each cell, and a column for each of `continuous_keys`.
        proteins: The name of their field, which is also their key in `obsm`.
    """

    counts: str
    layer: str | None
    batch: Categories
    labels: Categories
    categorical: Sequence[Categories]
    continuous_keys: Sequence[str]
    continuous: np.ndarray
    proteins: str | None

    @property
    def has_labels_key(self) -> bool:
        return bool(len(self.labels.codes))

    @property
    def covariate_columns(self) -> list[str]:
        columns = [column for one in (self.batch, *self.categorical) for column in one.columns]
        return list(dict.fromkeys([*columns, *self.continuous_keys]))

    def setup_args(self) -> dict[str, Any]:
        """Return the arguments that the `setup_anndata` of every model takes."""
        return {
            "layer": self.layer,
            "batch_key": self.batch.key,
            "size_factor_key": None,
            "categorical_covariate_keys": [one.key for one in self.categorical] or None,
            "continuous_covariate_keys": list(self.continuous_keys) or None,
        }


def _converted_matrices(manifest: Manifest, if_unrecorded: list[str]) -> list[str]:
    """Return the inputs' matrices that the counts came from, such as "layers/counts"."""
    findings = [part.provenance.get("findings", {}) for part in manifest.parts]
    return sorted({key for found in findings for key in found.get("matrices", if_unrecorded)})


def source_layer(manifest: Manifest) -> str | None:
    """Return the layer from which all the counts were converted, if there is such a one."""
    first, *others = _converted_matrices(manifest, if_unrecorded=["X"])
    if not others and first.startswith("layers/"):
        return first.removeprefix("layers/")
    if others or first != "X":
        note(
            f"The counts were converted from {listing([first, *others])}. A model will look for "
            "them in an AnnData's X, which is where prepare_anndata puts them."
        )
    return None


def warn_if_not_converted(manifest: Manifest, layer: str) -> None:
    """Warn if the shards, which have no field of that name, record other counts than `layer`'s."""
    sources = _converted_matrices(manifest, if_unrecorded=[])
    if sources and f"layers/{layer}" not in sources:
        warn(
            f"The shards do not hold the layer {layer!r}, so training reads the counts that were "
            f"converted from {listing(sources)}. The model will look for an AnnData's in "
            f"{layer!r}. If those differ, leave layer= out or convert that layer."
        )


def build_registry(inputs: ModelInputs, genes: np.ndarray, cells: int, version: str) -> Registry:
    """Return what `SCVI.setup_anndata` would, with the `unlabeled_category` that SCANVI needs."""
    labels = _categorical_field("labels", inputs.labels)
    labels["state_registry"]["unlabeled_category"] = inputs.labels.unknown
    mappings = covariate_mappings(inputs)
    categorical = {
        "mappings": mappings,
        "field_keys": list(mappings),
        "n_cats_per_key": [len(names) for names in mappings.values()],
    }
    continuous = {"columns": np.array(inputs.continuous_keys, object)}
    return {
        "scvi_version": version,
        # Not "setup_datamodule": with that name, scvi-tools' checkpoints cannot save the model.
        "setup_method_name": "setup_anndata",
        "setup_args": inputs.setup_args() | {"labels_key": inputs.labels.key},
        "field_registries": {
            "X": _field(
                {"attr_name": "layers" if inputs.layer else "X", "attr_key": inputs.layer},
                {"n_obs": cells, "n_vars": len(genes), "column_names": genes},
                {"n_vars": len(genes), "n_cells": cells},
            ),
            "batch": _categorical_field("batch", inputs.batch),
            "labels": labels,
            "size_factor": _field({}, {}, {}),
            CATEGORICAL: _joint_field(CATEGORICAL, categorical, len(mappings)),
            CONTINUOUS: _joint_field(CONTINUOUS, continuous, len(inputs.continuous_keys)),
        },
    }


def covariate_mappings(inputs: ModelInputs) -> dict[str | None, Any]:
    """Return the names of each categorical covariate's codes, in one of pandas' nullable types.

    scvi-tools numbers an AnnData's column with `astype`, to unordered categories. pandas skips that
    cast if the column has the same categories of the same type, in whatever order, and the codes
    are then the column's own. Since an AnnData's categories have plain types, this forces the cast.
    """
    return {one.key: pd.array(one.names) for one in inputs.categorical}


def _field(data: dict[str, Any], state: dict[str, Any], summary: dict[str, int]) -> dict[str, Any]:
    return {"data_registry": data, "state_registry": state, "summary_stats": summary}


def _categorical_field(name: str, categories: Categories) -> dict[str, Any]:
    column = f"_scvi_{name}"
    return _field(
        {"attr_name": "obs", "attr_key": column},
        {"categorical_mapping": categories.names, "original_key": categories.key or column},
        {f"n_{name}": len(categories.names)},
    )


def _joint_field(name: str, state: dict[str, Any], columns: int) -> dict[str, Any]:
    data = {"attr_name": "obsm", "attr_key": f"_scvi_{name}"}
    return _field(data if columns else {}, state if columns else {}, {f"n_{name}": columns})


def with_setup_args(registry: Registry, **arguments: Any) -> Registry:
    """Return a copy with these arguments. `from_scvi_model` shares a registry between models."""
    return copy.deepcopy(registry) | {"setup_args": registry["setup_args"] | arguments}


def with_covariates_of(model: Registry, data: Registry) -> Registry:
    """Return `data` with the model's batches and categories, which scArches may have extended."""
    theirs = {name: model["field_registries"][name] for name in ("batch", CATEGORICAL)}
    return data | {"field_registries": data["field_registries"] | theirs}


def without_labels(registry: Registry) -> Registry:
    """Return a copy that asks no labels of an AnnData, as if `labels_key` had been None."""
    if "labels_key" not in registry["setup_args"]:  # As with TOTALVI.
        return registry
    registry = with_setup_args(registry, labels_key=None)
    none = Categories((), np.zeros(0, np.uint8), np.array([0]))
    registry["field_registries"]["labels"] = _categorical_field("labels", none)
    return registry


def check_same_codes(model: Registry, data: Registry, with_labels: bool) -> None:
    """Refuse a model for which the data module's columns or codes would mean something else."""
    theirs, ours = _meanings(model), _meanings(data)
    if not with_labels:
        del ours["labels"]
    for what, names in ours.items():
        # A model may know further categories, which come after ours.
        is_list_of_columns = what in ("genes", "categorical covariates", "continuous covariates")
        if names != theirs.get(what, [])[: None if is_list_of_columns else len(names)]:
            raise InputError(
                f"The model has other {what} than the data module, or has them in another order: "
                f"{theirs.get(what)!r:.150} against {names!r:.150}. Give the data module the "
                "shards and keys that the model was built with, or build a model with create_model."
            )


def _meanings(registry: Registry) -> dict[str, list[str]]:
    states = {name: one["state_registry"] for name, one in registry["field_registries"].items()}
    mappings = states[CATEGORICAL].get("mappings", {})
    return {
        "genes": list(states["X"]["column_names"]),
        "batches": comparable(states["batch"]["categorical_mapping"]),
        "labels": comparable(states["labels"]["categorical_mapping"]),
        "categorical covariates": list(mappings),
        "continuous covariates": list(states[CONTINUOUS].get("columns", ())),
        **{f"values of {key!r}": comparable(names) for key, names in mappings.items()},
    }
