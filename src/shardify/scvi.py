"""A shard set as a data module for scvi-tools. Needs the extra `shardify[scvi]`."""

import copy
import inspect
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from shardify._collate.collators import as_collator
from shardify._collate.sparse import Sparse
from shardify._collate.tokens.collator import Tokens
from shardify._core.errors import InputError, ShardifyWarning, require, warn
from shardify._load import wds_loader
from shardify._loading.options import checked_names
from shardify._loading.selection import Selection
from shardify._open import AnyShards
from shardify._schema.classes import display
from shardify._schema.fields import MATRIX
from shardify._store.shard_set import ShardSet, catalog_of, mask_of, stored_obs

# Import scvi first, so that if Lightning is missing too, the error names the extra `scvi`.
_scvi = require("scvi", "scvi", "shardify.scvi")

from shardify._frameworks import scvi_anndata, scvi_batches, scvi_registry, scvi_totalvi  # noqa: E402
from shardify._frameworks import scvi_covariates as covariates  # noqa: E402
from shardify.lightning import ShardDataModule  # noqa: E402

__all__ = ["ScviDataModule"]

_AsScvi = scvi_batches.AsScvi  # Its name in the pickles of release 0.1. See `__setstate__`.

_IGNORED_BY_TRAIN = {
    "batch_size": "Give it to the data module.",
    "train_size": "The shard set's splits decide.",
    "validation_size": "The shard set's splits decide.",
    "external_indexing": "Give the data module's train= and val= a 'where'.",
    "n_samples_per_label": "Give the data module labelled={'ratios': 'balanced'}.",
}

_ON_ANNDATA = "SCVI, SCANVI and TOTALVI can. For others, `shardify export` writes an AnnData."

Keys = str | Iterable[str] | None


class ScviDataModule(ShardDataModule):
    """Builds and trains scvi-tools' SCVI, SCANVI and TOTALVI from a shard set.

    >>> data = ScviDataModule("out/", batch_key="donor_id")  # doctest: +SKIP
    >>> model = data.create_model(scvi.model.SCVI, n_latent=30)  # doctest: +SKIP
    >>> data.train_model(model, max_epochs=10)  # doctest: +SKIP

    Args:
        batch_key: obs columns. Each combination of their values that occurs is one batch.
        labels_key: The obs column whose values SCANVI learns. By default, `labels` are the classes.
        unlabeled_category: The label that means "none". So do missing values and placeholders.
        categorical_covariate_keys, continuous_covariate_keys: obs columns, each a covariate.
        protein_expression_obsm_key: For TOTALVI: the field of proteins, from obsm or a modality.
        layer: The layer in which a model will look for an AnnData's counts, or `"X"`. The default
            is the one that was converted. If it is a field of the shards, training reads that.
        labelled: Options of `wds_loader` for SCANVI's loader of labelled cells alone.
        options: The options of `ShardDataModule`.

    Attributes:
        batch_labels: The name of each code in `batch`.
        label_keys: The name of each code in `labels`. The last is that of unlabelled cells.
    """

    def __init__(
        self,
        shards: AnyShards,
        *,
        batch_key: Keys = None,
        labels_key: Keys = None,
        unlabeled_category: Any = None,
        categorical_covariate_keys: Keys = None,
        continuous_covariate_keys: Keys = None,
        protein_expression_obsm_key: str | None = None,
        layer: str | None = None,
        labelled: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(shards, **options)
        manifest = catalog_of(self.shards).manifest
        if manifest.values is None:
            raise InputError(f"{self.shards.path} does not hold cells, which scvi-tools models.")
        if manifest.values != "counts":
            warn(f"{self.shards.path} does not hold counts, which scVI's likelihoods expect.")
        categorical = self._obs("categorical_covariate_keys", categorical_covariate_keys)
        continuous = self._obs("continuous_covariate_keys", continuous_covariate_keys)
        if protein_expression_obsm_key is not None:
            scvi_totalvi.check_proteins(self.shards, protein_expression_obsm_key)
        is_stored = any(f.name == layer and f.kind == "sparse" for f in self.shards.fields)
        if layer and layer != "X" and not is_stored:
            scvi_registry.warn_if_not_converted(manifest, layer)
        self._inputs = inputs = scvi_registry.ModelInputs(
            counts=layer if layer and is_stored else MATRIX,
            layer=None if layer == "X" else layer or scvi_registry.source_layer(manifest),
            batch=covariates.categories_of(self._obs("batch_key", batch_key), "batch_key"),
            labels=self._read_labels(labels_key, unlabeled_category),
            categorical=[
                covariates.categories_of(categorical[[name]], "categorical_covariate_keys")
                for name in categorical
            ],
            continuous_keys=list(continuous),
            continuous=covariates.continuous_values(
                continuous, continuous.empty or self._is_used()
            ),
            proteins=protein_expression_obsm_key,
        )
        self._labelled_options = dict(labelled or {})
        self._check_names(self._labelled_options)
        for own in self._options.values():
            if own.get("sets") is not None or own.get("output", "torch") != "torch":
                raise InputError(
                    "scvi-tools takes tensors with a row for each cell. Drop sets= and output=."
                )
            own["transform"] = scvi_batches.AsScvi(own.get("transform"), inputs)
            if inputs.proteins or inputs.counts != MATRIX:
                fields = [
                    *checked_names("fields", own.get("fields")),
                    inputs.counts,
                    inputs.proteins,
                ]
                own["fields"] = [name for name in fields if name]

        if "transform" in self._labelled_options:
            raise InputError("labelled= takes no transform: that of train= applies to its cells.")

        # scvi-tools reads these attributes.
        self.batch_labels, self.label_keys = inputs.batch.names, inputs.labels.names
        self.n_batch, self.n_labels = len(self.batch_labels), len(self.label_keys)
        self.n_cats_per_cov = [len(one.names) for one in inputs.categorical] or None
        self.n_continuous_cov = len(inputs.continuous_keys)
        loader = self.train_dataloader()
        self.var_names = loader.var.index.to_numpy(object)
        self.n_vars = len(self.var_names)
        if self._options["train"].get("batch_sampler") is None:
            self.n_obs = self.n_train = int(loader.summary()["size"].sum())
        else:  # A sampler may yield any row.
            self.n_obs = self.n_train = len(self.shards)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_keys" not in state:
            vars(self).update(state)
            return
        # A pickle of release 0.1: build it again, and keep its progress.
        stages = {
            k: own | {"transform": own["transform"].before} for k, own in state["_options"].items()
        }
        ScviDataModule.__init__(self, state["shards"], batch_key=state["_keys"], **stages)
        self._wants_validation = state.get("_wants_validation", False)
        self._state = state["_state"] or state["_training"][1].state_dict()

    @property
    def registry(self) -> dict[str, Any]:
        """The registry that `setup_anndata` would have built, for a model's `registry=`."""
        version = _scvi.__version__
        return scvi_registry.build_registry(self._inputs, self.var_names, self.n_obs, version)

    @property
    def labels(self) -> np.ndarray:
        """For SCANVI's constructor, which counts the classes from it: each label once."""
        self._require_labels_key()
        return self.label_keys

    def create_model(self, model_class: type, pretrained: Any = None, **arguments: Any) -> Any:
        """Return a new SCVI, SCANVI or TOTALVI. `arguments` go to its constructor.

        Args:
            pretrained: For SCANVI: a trained SCVI to start from, as in `from_scvi_model`.
        """
        models = _scvi.model
        if not arguments.get("use_observed_lib_size", True):
            raise InputError(
                "use_observed_lib_size=False needs all the cells in an AnnData. Leave it out, or "
                "write one with `shardify export`."
            )
        if issubclass(model_class, models.SCANVI):
            model = self._create_scanvi(model_class, pretrained, arguments)
        elif pretrained is not None:
            raise InputError(f"pretrained= applies to SCANVI, not to {model_class.__name__}.")
        elif issubclass(model_class, models.TOTALVI):
            model = scvi_totalvi.create(
                model_class, self.shards, self._inputs, self.var_names, arguments
            )
        elif issubclass(model_class, models.SCVI):
            model = model_class(registry=self.registry, **arguments)
        else:
            raise InputError(f"{model_class.__name__} cannot be built from shards. {_ON_ANNDATA}")
        self._adopt(model)
        return model

    def train_model(self, model: Any, **options: Any) -> None:
        """Call `model.train(**options)` with these batches, and the defaults for so many cells."""
        for name in options.keys() & _IGNORED_BY_TRAIN:
            raise InputError(f"{name}= has no effect with shards. {_IGNORED_BY_TRAIN[name]}")
        if options.get("max_epochs") is None:
            epochs = _scvi.model._utils.get_max_epochs_heuristic(self.n_obs)
            is_pretrained = getattr(model, "was_pretrained", False)
            options["max_epochs"] = min(max(round(epochs / 3), 2), 10) if is_pretrained else epochs
        if isinstance(model, _scvi.model.TOTALVI):
            validates = self._options["val"]["split"] != "val" or "val" in self.shards.splits
            scvi_totalvi.train(model, self, validates, options)
        elif "datamodule" in inspect.signature(model.train).parameters:
            model.train(datamodule=self, **options)
        else:
            raise InputError(f"{type(model).__name__} cannot train from shards. {_ON_ANNDATA}")

    def prepare_anndata(self, adata: Any, layer: str | None = None) -> Any:
        """Return the AnnData's cells as a model of these shards takes them, in a new AnnData.

        It has the model's genes, with zeros for those that `adata` lacks, the counts where the
        model looks for them, and the obs columns of the covariates and labels.

        Args:
            layer: Where `adata` has its counts: `"X"`, `"raw"` or a layer. By default they are in
                the model's layer, or else wherever `convert` would find them.
        """
        if layer is None and self._inputs.layer in adata.layers:
            layer = self._inputs.layer
        options: dict[str, Any] = {
            "genes": list(self.var_names),
            "collate": "sparse",
            "output": "numpy",
        }
        loader = wds_loader(adata, like=self.shards, layer=layer, fields=MATRIX, **options)
        counts = scipy.sparse.vstack([batch[MATRIX] for batch in loader])
        prepared = scvi_anndata.model_anndata(self._inputs, counts, adata.obs, self.var_names)
        prepared.obsm = {key: value.copy() for key, value in adata.obsm.items()}
        return prepared

    def inference_dataloader(self, model: Any = None) -> Any:
        """Return every cell in the order of `shards.obs`, for a model's `dataloader=` argument.

        A `where=` given to the constructor filters these cells too.

        Args:
            model: Check that its genes, batches and covariates are these, in the same order.
        """
        if model is not None:
            scvi_registry.check_same_codes(model.registry, self.registry, with_labels=False)
        return self._loader("predict", {}, rank=0, world_size=1)

    def setup(self, stage: str) -> None:
        model = getattr(self.trainer, "_model", None)  # scvi-tools puts it there.
        if stage == "fit" and hasattr(model, "registry_"):
            self._adopt(model)

    def _obs(self, argument: str, keys: Keys) -> pd.DataFrame:
        columns = checked_names(argument, keys)
        return (
            stored_obs(self.shards, columns)
            if columns
            else pd.DataFrame(index=range(len(self.shards)))
        )

    def _is_used(self) -> np.ndarray:
        """Return a mask of the cells that pass the `where` of some loader."""
        is_used = np.zeros(len(self.shards), bool)
        filters = [own.get("where") for own in self._options.values()]
        for where in {id(where): where for where in filters}.values():  # Loaders mostly share one.
            is_used |= True if where is None else mask_of(self.shards, where)
        return is_used

    def _read_labels(self, keys: Keys, unlabelled: Any) -> covariates.Categories:
        if keys is not None:
            categories = covariates.categories_of(self._obs("labels_key", keys))
            return categories.with_unlabelled_last(unlabelled)
        if unlabelled is not None:
            raise InputError("unlabeled_category is a value of the column labels_key. Give both.")
        names = np.array([*map(display, self.shards.classes), covariates.UNKNOWN_NAME], object)
        columns = catalog_of(self.shards).manifest.label
        return covariates.Categories(columns, np.zeros(0, np.uint8), names)

    def _require_labels_key(self) -> None:
        if not self._inputs.has_labels_key:
            raise InputError("SCANVI learns from labels. Give the data module labels_key=.")

    def _create_scanvi(self, model_class: Any, pretrained: Any, arguments: dict[str, Any]) -> Any:
        self._require_labels_key()
        if pretrained is None:
            return model_class(registry=self.registry, datamodule=self, **arguments)
        scvi_registry.check_same_codes(pretrained.registry, self.registry, with_labels=False)
        # `from_scvi_model` takes the labels from the SCVI's registry, which may have none.
        pretrained = copy.copy(pretrained)
        pretrained.registry_ = scvi_registry.with_covariates_of(pretrained.registry, self.registry)
        unlabelled = self._inputs.labels.unknown
        return model_class.from_scvi_model(
            pretrained, unlabelled, adata=False, datamodule=self, **arguments
        )

    def _adopt(self, model: Any) -> None:
        """Check that the model fits, and make it save what loading it on an AnnData needs."""
        for own in self._options.values():
            collator = as_collator(own.get("collate"), self.shards.fields)
            if isinstance(collator, Sparse | Tokens) and not own["transform"].before:
                raise InputError("scvi-tools' models take dense counts. Leave out collate=.")
        is_scanvi = isinstance(model, _scvi.model.SCANVI)
        uses_labels = is_scanvi or getattr(model.module, "dispersion", None) == "gene-label"
        if is_scanvi:
            self._require_labels_key()
        scvi_registry.check_same_codes(model.registry, self.registry, uses_labels)
        if is_scanvi:
            unlabelled = self._inputs.labels.unknown
            model.registry_ = scvi_registry.with_setup_args(
                model.registry, unlabeled_category=unlabelled
            )
            model.init_params_["non_kwargs"]["datamodule"] = None  # `save` would pickle it.
        elif model.adata is None and not (uses_labels or self._inputs.has_labels_key):
            # Otherwise a query would need the column of classes, with no new or missing value.
            model.registry_ = scvi_registry.without_labels(model.registry)

    def _is_semi_supervised(self) -> bool:
        plan = self.trainer and self.trainer.lightning_module
        return isinstance(plan, _scvi.train.SemiSupervisedTrainingPlan)

    def _training_key(self) -> dict[str, Any]:
        return super()._training_key() | ({"pairs": True} if self._is_semi_supervised() else {})

    def _loader(self, stage: str, ranks: Mapping[str, int], **overrides: Any) -> Any:
        with warnings.catch_warnings():
            # Unlabelled cells get a code of their own here, so the advice to drop them is wrong.
            warnings.filterwarnings("ignore", ".* with the label -1", ShardifyWarning)
            loader = super()._loader(stage, ranks, **overrides)
            if stage == "predict" or not self._is_semi_supervised():
                return loader
            self._require_labels_key()
            if stage == "train" and (labelled := self._labelled_loader(loader, ranks)) is not None:
                return scvi_batches.WithLabelledBatches(loader, labelled)
            return scvi_batches.WithLabelledCells(loader, self.n_labels - 1)

    def _labelled_loader(self, loader: Any, ranks: Mapping[str, int]) -> Any:
        """Return a loader of the labelled training cells, or None if `loader` is just that."""
        options = self._options["train"]
        trains = Selection(options.get("split", "train"), options.get("where")).mask(self.shards)
        is_labelled = trains & (self._inputs.labels.codes != self.n_labels - 1)
        if not is_labelled.any():
            raise InputError(
                f"No training cell of {self.shards.path} has a label in "
                f"{self._inputs.labels.key!r}, so SCANVI's classifier would learn nothing. Name "
                "another column as labels_key."
            )
        if is_labelled.sum() == trains.sum() and not self._labelled_options:
            return None
        for name in ("batch_sampler", "subset"):
            if options.get(name) is not None:
                raise InputError(
                    "SCANVI draws labelled cells apart from the others, and cannot tell which of "
                    f"them {name}= allows. Choose the training cells with where= instead."
                )
        labelled = dict(self._labelled_options)
        if (where := labelled.pop("where", None)) is not None:
            is_labelled &= mask_of(self.shards, where)
        batch_size = labelled.get("batch_size", loader.batch_size)
        size = len(loader) * batch_size * loader._epochs.world_size
        own = {"where": is_labelled, "epoch_size": size, "epoch_fraction": None, "shuffle": True}
        # A shard set in a mix may have no labels, and could not fill its share of these batches.
        catalog = copy.copy(catalog_of(self.shards))
        catalog.shares = None
        try:
            return wds_loader(ShardSet(catalog), **{**ranks, **options, **own, **labelled})
        except InputError as error:
            raise InputError(
                "SCANVI needs a second loader, which draws a batch of labelled cells for every "
                "step, and the training options do not fit it. Give it options of its own, such "
                f"as labelled={{'ratios': 'natural'}}. Its error is: {error}"
            ) from error
