"""A shard set as a Lightning data module. Needs the extra `shardify[lightning]`."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardify._core.errors import InputError, note, require, suggest, warn
from shardify._frameworks.lightning_loaders import LightningLoader, RepeatingLoader
from shardify._load import wds_loader
from shardify._loading.options import checked_names
from shardify._open import AnyShards, open_with_fields
from shardify._sampling.steps import Unshareable

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
    from lightning.pytorch.strategies import XLAStrategy
else:
    _lightning = require("lightning.pytorch", "lightning", "shardify.lightning")
    LightningDataModule = _lightning.LightningDataModule
    XLAStrategy = _lightning.strategies.XLAStrategy

__all__ = ["ShardDataModule"]

_OPTIONS = list(inspect.signature(wds_loader).parameters)[1:]
_TRAINING_ONLY = {
    "split",
    "ratios",
    "epoch_size",
    "epoch_fraction",
    "shuffle",
    "drop_last",
    "classes_per_batch",
    "batch_sampler",
    "block_size",
    "balance_by",
    "subset",
}
_EVALUATION: dict[str, dict[str, Any]] = {
    "val": {"split": "val", "shuffle": "stored"},
    "test": {"split": "test", "shuffle": "stored"},
    "predict": {"split": "all", "shuffle": False},
}

_Served = LightningLoader  # Its name in the pickles of release 0.1.


class ShardDataModule(LightningDataModule):
    """Loaders for training, validation, test and prediction. Checkpoints hold the progress.

    >>> data = ShardDataModule("out/", batch_size=256, ratios="balanced")  # doctest: +SKIP
    >>> trainer.fit(model, data)  # doctest: +SKIP

    Validation and test give each sample of their split once, in stored order. Prediction gives
    every sample, in the inputs' order. A `where` among the common options filters them all.

    Args:
        shards: A path, a URL or an open shard set, or a list or a mapping of them to mix.
        train, val, test, predict: Options of `wds_loader` for that loader alone.
        options: Options of `wds_loader` for all loaders. Those that shape an epoch, such as
            `ratios`, `epoch_size`, `subset` and `drop_last`, apply to training only.

    Attributes:
        shards: The open shard set.
    """

    _wants_validation = False  # For objects pickled before this attribute existed.

    def __init__(
        self,
        shards: AnyShards,
        *,
        train: Mapping[str, Any] | None = None,
        val: Mapping[str, Any] | None = None,
        test: Mapping[str, Any] | None = None,
        predict: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        like = options.pop("like", None)
        remote = [
            options.pop(name, None) for name in ("storage_options", "cache_dir", "cache_size")
        ]
        train, val, test, predict = (dict(given or {}) for given in (train, val, test, predict))
        # Every loader reads the options anew, and an iterator gives its items only once.
        for given in (options, train, val, test, predict):
            for name in given.keys() & {"fields", "obs", "genes", "balance_by"}:
                if isinstance(given[name], Iterator):
                    given[name] = list(given[name])
        # The sets of a mix must agree on every field that some loader reads.
        fields = checked_names("fields", options.get("fields")) or None
        for given in (train, val, test, predict):
            fields = fields and fields + checked_names("fields", given.get("fields"))
        self.shards = open_with_fields(shards, like, fields, *remote)
        common = {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
        self._options = {"train": {**options, **train}}
        if self._options["train"].get("batch_sampler") is not None:
            # A common `batch_size` is then for the other loaders.
            options.pop("batch_size", None)
            self._options["train"] = {**options, **train}
        for stage, own in (("val", val), ("test", test), ("predict", predict)):
            self._options[stage] = {**common, **_EVALUATION[stage], **own}
        self._check_names(set().union(*self._options.values()))
        self._wants_validation = bool(val)
        # The training loader, with what it was built for, and a state still to be loaded.
        self._training: tuple[dict[str, Any], LightningLoader] | None = None
        self._state: Mapping[str, Any] | None = None

    def train_dataloader(self) -> Any:
        key = self._training_key()
        if self._training is None or self._training[0] != key:
            self._training = key, self._for_trainer(self._loader("train", self._rank_options()))
        loader = self._training[1]
        if self._state:
            loader.load_state_dict(self._state)
            self._state = None
        return loader

    def val_dataloader(self) -> Any:
        train, val = self._options["train"], self._options["val"]
        if not self._is_running("fit"):
            return self._evaluation_loader("val")
        if val["split"] == "val" and "val" not in self.shards.splits:
            absent = f"{self.shards.path} has no val split, so there is no validation."
            if self._wants_validation:
                warn(f"{absent} To validate on a fold, give val= a 'where' and 'split': 'all'.")
            else:
                note(absent)
            return []
        overlap = train.get("split", "train") in ("all", val["split"]) or val["split"] == "all"
        if overlap and train.get("where") is val.get("where"):
            warn(
                "The validation samples include training samples. Keep the two apart with the "
                "'split' or 'where' of train= and val=."
            )
        return self._evaluation_loader("val")

    def test_dataloader(self) -> Any:
        return self._evaluation_loader("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loader("predict")

    def state_dict(self) -> dict[str, Any]:
        """Return the training loader's state.

        Lightning saves that too, but does not restore it once `estimated_stepping_batches` has
        been read. A data module's state is always restored.
        """
        return dict(self._state or (self._training[1].state_dict() if self._training else {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing a checkpoint, perhaps on other shards, has no use for the training loader's state.
        if self.trainer is None or self._is_running("fit"):
            self._state = state_dict
            # DeepSpeed restores a checkpoint after its setup, which may have taken the loader.
            if self.trainer is not None and self.trainer.train_dataloader is not None:
                self.train_dataloader()

    @staticmethod
    def _check_names(options: Iterable[str]) -> None:
        for name in set(options).difference(_OPTIONS):
            raise InputError(f"wds_loader has no option {name!r}. {suggest(name, _OPTIONS)}")

    def _is_running(self, function: str) -> bool:
        return self.trainer is not None and self.trainer.state.fn == function

    def _rank_options(self) -> dict[str, int]:
        """Return the strategy's data-parallel rank: the processes of one split model share it."""
        if self.trainer is None:
            return {}
        known = self.trainer.distributed_sampler_kwargs or {}
        return {"rank": known.get("rank", 0), "world_size": known.get("num_replicas", 1)}

    def _training_key(self) -> dict[str, Any]:
        """Return what the training loader depends on, beside its options."""
        wrappers = {"overfits": self._overfits(), "xla": self._uses_xla()}
        return self._rank_options() | {name: True for name, used in wrappers.items() if used}

    def _overfits(self) -> bool:
        return self._is_running("fit") and getattr(self.trainer, "overfit_batches", 0) > 0

    def _uses_xla(self) -> bool:
        return self.trainer is not None and isinstance(self.trainer.strategy, XLAStrategy)

    def _for_trainer(self, loader: Any) -> LightningLoader:
        wrapped = RepeatingLoader(loader) if self._overfits() else LightningLoader(loader)
        if not self._uses_xla():
            return wrapped
        from shardify._frameworks.xla import XlaLoader

        return XlaLoader(wrapped)

    def _loader(self, stage: str, ranks: Mapping[str, int], **overrides: Any) -> Any:
        options = {**self._options[stage], **overrides}
        if options.get("batch_sampler") is None:  # A sampler divides the rows among ranks itself.
            options = {**ranks, **options}
        return wds_loader(self.shards, **options)

    def _evaluation_loader(self, stage: str) -> LightningLoader:
        try:
            return self._for_trainer(self._loader(stage, self._rank_options()))
        except Unshareable:
            # A rank with fewer steps would leave the others waiting in their next collective.
            loader = self._loader(stage, {}, rank=0, world_size=1)
        warn(
            f"The {stage} samples cannot be shared out so that every rank takes the same number of "
            "steps, so every rank gets all of them. Means over ranks are exact, and sums are not."
        )
        return self._for_trainer(loader)
