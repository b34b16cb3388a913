"""The loader for Lightning's XLA strategy. Importing this module needs torch_xla."""

from collections.abc import Iterator
from typing import Any

import torch_xla
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from shardify._frameworks.lightning_loaders import LightningLoader


class XlaLoader(LightningLoader, MpDeviceLoader):
    """Being an `MpDeviceLoader` keeps the strategy from wrapping it in one.

    That wrapper has no state for checkpoints, and its thread takes batches ahead of the training
    loop, which the loader would count as delivered. Lightning moves each batch to the device.
    """

    @property
    def sampler(self) -> Any:
        return self._loader.sampler  # Absent if the batches repeat.

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            torch_xla.sync()  # Runs the last step's graph, as `MpDeviceLoader` does.
            yield batch
        torch_xla.sync()
