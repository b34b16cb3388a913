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
    """A loader without `dataset`, on seeing which Lightning warns that `len` may be wrong."""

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
    """Loaders for training, validation, test and prediction, with the position in the checkpoint.

    >>> data = ShardDataModule("out/", batch_size=256, ratios="balanced")  # doctest: +SKIP
    >>> trainer.fit(model, data)  # doctest: +SKIP

    Validation and test give each sample of their split once, in stored order. Prediction gives
    every sample, in the inputs' order. A `where` among the common options filters them all.

    Args:
        shards: A path, a URL or an open shard set.
        train: Options of `wds_loader` for that loader alone. So are `val`, `test` and `predict`.
        options: Those of `wds_loader`. The ones that shape an epoch, such as `ratios`,
            `epoch_size`, `subset` and `drop_last`, apply to training only.

    Attributes:
        shards: The open shard set.
    """

    _wants_validation = False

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
        self._training: tuple[dict[str, int], _Served] | None = None
        self._state: Mapping[str, Any] | None = None

    def train_dataloader(self) -> Any:
        place = self._place()
        if self._training is None or self._training[0] != place:
            self._training = place, self._loader("train", place)
        loader = self._training[1]
        if self._state:
            loader.load_state_dict(self._state)
            self._state = None
        return loader

    def val_dataloader(self) -> Any:
        train, val = self._options["train"], self._options["val"]
        if not self._is_running("fit"):
            return self._evaluation("val")
        if val["split"] == "val" and "val" not in self.shards.splits:
            absent = f"{self.shards.path} has no val split, so there is no validation."
            if self._wants_validation:
                warn(f"{absent} To validate on a fold, give val= a 'where' and 'split': 'all'.")
            else:
                note(absent)
            return []
        shared = train.get("split", "train") in ("all", val["split"]) or val["split"] == "all"
        if shared and train.get("where") is val.get("where"):
            warn(
                "The validation samples include training samples. Keep the two apart with the "
                "'split' or 'where' of train= and val=."
            )
        return self._evaluation("val")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict")

    def state_dict(self) -> dict[str, Any]:
        """The training loader's.

        Lightning saves that too, but does not restore it once `estimated_stepping_batches` has
        been read. A data module's state is restored before that can happen.
        """
        return dict(self._state or (self._training[1].state_dict() if self._training else {}))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # Testing a checkpoint, perhaps on other shards, has no use for its position.
        if self.trainer is None or self._is_running("fit"):
            self._state = state_dict

    def _is_running(self, function: str) -> bool:
        return self.trainer is not None and self.trainer.state.fn == function

    def _place(self) -> dict[str, int]:
        """The strategy knows which ranks share data, as those of one split model do."""
        if self.trainer is None:
            return {}
        known = self.trainer.distributed_sampler_kwargs or {}
        return {"rank": known.get("rank", 0), "world_size": known.get("num_replicas", 1)}

    def _loader(self, stage: str, place: Mapping[str, int], **overrides: Any) -> _Served:
        return _Served(wds_loader(self.shards, **{**place, **self._options[stage], **overrides}))

    def _evaluation(self, stage: str) -> _Served:
        try:
            return self._loader(stage, self._place())
        except Unshareable:
            # A rank with fewer steps would leave the others waiting in their next collective.
            loader = self._loader(stage, {}, rank=0, world_size=1)
        warn(
            f"The {stage} samples cannot be shared out so that every rank takes the same number of "
            "steps, so every rank gets all of them. Means over ranks are exact, and sums are not."
        )
        return loader
