"""An AnnData in the form that a model trained from shards takes."""

from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from anndata import AnnData

from shardify._core.errors import InputError, suggest
from shardify._frameworks.scvi_registry import ModelInputs


def model_anndata(
    inputs: ModelInputs, counts: Any, obs: pd.DataFrame, genes: np.ndarray
) -> AnnData:
    """Return an AnnData that has the counts and the covariates where the registry says they are."""
    obs = obs.copy()
    for column in inputs.covariate_columns:
        if column not in obs:
            raise InputError(
                f"The AnnData has no obs column {column!r}, which the model takes as a covariate. "
                f"{suggest(column, obs.columns)}"
            )
    columns = {
        one.key: one.column_for(obs) for one in (inputs.batch, *inputs.categorical) if one.key
    }
    if (labels := inputs.labels).key and set(labels.columns) <= set(obs.columns):
        columns[labels.key] = labels.column_for(obs)
    elif labels.key:
        columns[labels.key] = pd.Categorical([labels.unknown] * len(obs), labels.names)
    for key, column in columns.items():
        obs[key] = column
    counts = scipy.sparse.csr_matrix(counts)
    layers = {inputs.layer: counts.copy()} if inputs.layer else None
    return AnnData(counts, obs, pd.DataFrame(index=pd.Index(genes)), layers=layers)
