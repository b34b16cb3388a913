"""A shard set as a Lightning data module. Needs the extra `shardify[lightning]`."""

import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardify._core.errors import InputError, note, require, suggest, warn
from shardify._load import wds_loader
from shardify._loading.loader import Loader
from shardify._sampling.steps import Unshareable
from shardify._store.shard_set import Shards, open_shards

if TYPE_CHECKING:
    from lightning.pytorch import LightningDataModule
else:
    LightningDataModule = require(
        "lightning.pytorch", "lightning", "shardify.lightning"
    ).LightningDataModule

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
    "balance_by",
    "subset",
}
_EVALUATION: dict[str, dict[str, Any]] = {
    "val": {"split": "val", "shuffle": "stored"},
    "test": {"split": "test", "shuffle": "stored"},
    "predict": {"split": "all", "shuffle": False},
}


class _Served:
    """Wraps a loader to hide its `dataset`, for which Lightning would warn that `len` may be wrong.

    The state methods are spelled out because Lightning looks for them on the class.
    """

    batch_sampler = None

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "dataset" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)


class ShardDataModule(LightningDataModule):
    """Loaders for training, validation, test and prediction. Checkpoints hold the progress.

    >>> data = ShardDataModule("out/", batch_size=256, ratios="balanced")  # doctest: +SKIP
    >>> trainer.fit(model, data)  # doctest: +SKIP

    Validation and test give each sample of their split once, in stored order. Prediction gives
    every sample, in the inputs' order. A `where` among the common options filters them all.

    Args:
        shards: A path, a URL or an open shard set.
        train, val, test, predict: Options of `wds_loader` for that loader alone.
        options: Options of `wds_loader` for all loaders. Those that shape an epoch, such as
            `ratios`, `epoch_size`, `subset` and `drop_last`, apply to training only.

    Attributes:
        shards: The open shard set.
    """

    _wants_validation = False  # For objects pickled before this attribute existed.

    def __init__(
        self,
        shards: Shards,
        *,
        train: Mapping[str, Any] | None = None,
        val: Mapping[str, Any] | None = None,
        test: Mapping[str, Any] | None = None,
        predict: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.shards = open_shards(shards, storage_options=options.pop("storage_options", None))
        common = {name: value for name, value in options.items() if name not in _TRAINING_ONLY}
        self._options = {"train": {**options, **(train or {})}}
        for stage, own in (("val", val), ("test", test), ("predict", predict)):
            self._options[stage] = {**common, **_EVALUATION[stage], **(own or {})}
        for name in set().union(*self._options.values()).difference(_OPTIONS):
            raise InputError(f"wds_loader has no option {name!r}. {suggest(name, _OPTIONS)}")
        self._wants_validation = bool(val)
        # The training loader, with the rank that it was built for, and a state still to be loaded.
        self._training: tuple[dict[str, int], _Served] | None = None
        self._state: Mapping[str, Any] | None = None

    def train_dataloader(self) -> Any:
        ranks = self._rank_options()
        if self._training is None or self._training[0] != ranks:
            self._training = ranks, self._loader("train", ranks)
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
        been read. A data module's state is restored before that can happen.
        """
        return dict(self._state or (self._training[1].state_dict() if self._training else {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing a checkpoint, perhaps on other shards, has no use for the training loader's state.
        if self.trainer is None or self._is_running("fit"):
            self._state = state_dict

    def _is_running(self, function: str) -> bool:
        return self.trainer is not None and self.trainer.state.fn == function

    def _rank_options(self) -> dict[str, int]:
        """Return the strategy's data-parallel rank: the processes of one split model share it."""
        if self.trainer is None:
            return {}
        known = self.trainer.distributed_sampler_kwargs or {}
        return {"rank": known.get("rank", 0), "world_size": known.get("num_replicas", 1)}

    def _loader(self, stage: str, ranks: Mapping[str, int], **overrides: Any) -> _Served:
        return _Served(wds_loader(self.shards, **{**ranks, **self._options[stage], **overrides}))

    def _evaluation_loader(self, stage: str) -> _Served:
        try:
            return self._loader(stage, self._rank_options())
        except Unshareable:
            # A rank with fewer steps would leave the others waiting in their next collective.
            loader = self._loader(stage, {}, rank=0, world_size=1)
        warn(
            f"The {stage} samples cannot be shared out so that every rank takes the same number of "
            "steps, so every rank gets all of them. Means over ranks are exact, and sums are not."
        )
        return loader
