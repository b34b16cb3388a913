"""The loaders that are compared: where each reads from, and the settings worth trying."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.child import call, usable_cores
from benchmark.workspace import Workspace

CORES = usable_cores()


@dataclass(frozen=True)
class Contender:
    """`settings` lists the candidates for `--tune`. Without tuning, the first is used."""

    name: str
    module: str
    store: Callable[[Workspace], Path]
    settings: tuple[dict, ...] = ({},)
    environment: str | None = None

    @property
    def ours(self) -> bool:
        return self.module == "shardify"

    def run(self, function: str, space: Workspace, **options: Any) -> dict:
        if self.environment:
            options["python"] = space.python(self.environment)
        return call(function, loader=self.module, store=self.store(space), **options)


def _ours(name: str, kind: str) -> Contender:
    return Contender(name, "shardify", lambda space: space.store(kind))


def _annbatch(name: str, kind: str, *sizes: int) -> Contender:
    settings = [{"chunk_size": size} for size in sizes]
    settings.append(settings[0] | {"direct_io": True})
    return Contender(name, "annbatch", lambda space: space.store(kind), tuple(settings), "annbatch")


def _scdataset(name: str, *sizes: int) -> Contender:
    settings = [{"block_size": size, "workers": CORES} for size in sizes]
    settings.append(settings[0] | {"workers": 0})
    return Contender(name, "scdataset", Workspace.h5ad, tuple(settings), "scdataset")


_WORKERS = ({"workers": CORES}, {"workers": 0})

PACKED = _ours("shardify, packed", "packed")
PLAIN = _ours("shardify, plain", "plain")
MANY_CLASSES = _ours("shardify, packed", "many-classes")
OUR_NPZ = _ours("shardify, packed", "npz-packed"), _ours("shardify, plain", "npz")
OUR_IMAGES = _ours("shardify", "images")

ANNBATCH_RANDOM = _annbatch("annbatch, random", "annbatch", 512, 2048, 128)
ANNBATCH_WEIGHTED = _annbatch("annbatch, class-weighted", "annbatch-grouped", 512, 32)
SCDATASET_BLOCKS = _scdataset("scDataset, block shuffling", 64, 16, 256)
SCDATASET_BALANCED = _scdataset("scDataset, class-balanced", 64, 16, 256)
RANDOM_MIX = Contender("webdataset RandomMix", "webdataset", PLAIN.store, _WORKERS, "webdataset")
IMAGE_MIX = Contender(
    "webdataset RandomMix", "webdataset", OUR_IMAGES.store, _WORKERS, "webdataset"
)
PER_CELL = Contender("backed h5ad, a read a cell", "h5py", Workspace.h5ad, _WORKERS, "h5py")
ARGSORT = Contender("NumPy argsort, sparse rows in memory", "argsort", Workspace.h5ad)
DENSE_ARGSORT = Contender("NumPy argsort, dense rows in memory", "argsort", Workspace.h5ad)
TWO_STREAMS = Contender("two streams of np.load", "two_streams", Workspace.npz, _WORKERS)
