"""Wrappers that give a loader the attributes that Lightning reads from a `DataLoader`."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from shardify._loading.lightning_resume import load_dropped_state


class LightningLoader:
    """A loader as Lightning sees it. Any other public attribute is the loader's.

    The state methods are spelled out because Lightning looks for them on the class.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        if name == "sampler" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    @property
    def dataset(self) -> Any:
        """Read by the XLA strategy. For an `IterableDataset`, Lightning would doubt `len`."""
        return self._loader

    @property
    def sampler(self) -> Any:
        return self

    @property
    def batch_sampler(self) -> SimpleNamespace:
        """DeepSpeed's strategy reads its `batch_size`, and Lightning sets its sampler's epoch."""
        return SimpleNamespace(batch_size=self._loader.batch_size or 1, sampler=self)

    def set_epoch(self, epoch: int) -> None:
        load_dropped_state(self)
        self._loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)


class RepeatingLoader(LightningLoader):
    """For `overfit_batches`: gives the loader's first epoch in each of the trainer's epochs."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._start = loader.state_dict()
        self._trainer_epoch: int | None = None

    @property
    def sampler(self) -> Any:
        """Absent, or Lightning would try to rebuild a `DataLoader` with a sequential sampler."""
        raise AttributeError("sampler")

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._trainer_epoch:
            self._loader.load_state_dict(self._start)
        self._trainer_epoch = epoch
        self._loader.set_epoch(0)

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict() | {"trainer_epoch": self._trainer_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        self._trainer_epoch = state.get("trainer_epoch")
