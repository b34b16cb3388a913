"""The loaders that are compared: where each reads from, and the settings worth trying."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.child import call, usable_cores
from benchmark.environments import OFFLINE
from benchmark.workspace import Workspace

CORES = usable_cores()
# On two cores, most peers lose more by passing batches between processes than they gain.
_WORKER_COUNTS = (CORES, 0) if CORES > 2 else (0, CORES)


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
            options |= {"python": space.python(self.environment), "env": OFFLINE}
        return call(function, loader=self.module, store=self.store(space), **options)


def _ours(name: str, kind: str) -> Contender:
    return Contender(name, "shardify", lambda space: space.store(kind))


def _annbatch(name: str, kind: str, *sizes: int) -> Contender:
    settings = [{"chunk_size": size} for size in sizes]
    settings.append(settings[0] | {"direct_io": True})
    return Contender(name, "annbatch", lambda space: space.store(kind), tuple(settings), "annbatch")


def _scdataset(name: str, *sizes: int) -> Contender:
    settings = [{"block_size": size, "workers": _WORKER_COUNTS[0]} for size in sizes]
    settings.append(settings[0] | {"workers": _WORKER_COUNTS[1]})
    return Contender(name, "scdataset", Workspace.h5ad, tuple(settings), "scdataset")


def _with_own_store(name: str, peer: str, *settings: dict) -> Contender:
    return Contender(name, peer, lambda space: space.peer_store(peer), settings, peer)


def _scdl(name: str) -> Contender:
    settings = (
        {"rows": rows, "workers": n} for rows in ("get_row", "collate") for n in _WORKER_COUNTS
    )
    return _with_own_store(name, "scdl", *settings)


def _slaf(name: str, *sizes: int) -> Contender:
    return _with_own_store(name, "slaf", *({"prefetch_batch_size": size} for size in sizes))


def _soma_ml(*sizes: tuple[int, int]) -> Contender:
    settings = ({"io_batch_size": io, "shuffle_chunk_size": chunk} for io, chunk in sizes)
    return _with_own_store("TileDB-SOMA-ML", "soma_ml", *settings)


_WORKERS = tuple({"workers": n} for n in _WORKER_COUNTS)
_MIX_WORKERS = ({"workers": CORES}, {"workers": 0})

PACKED = _ours("shardify, packed", "packed")
PLAIN = _ours("shardify, plain", "plain")
MANY_CLASSES = _ours("shardify, packed", "many-classes")
OUR_NPZ = _ours("shardify, packed", "npz-packed"), _ours("shardify, plain", "npz")
OUR_IMAGES = _ours("shardify", "images")

ANNBATCH_RANDOM = _annbatch("annbatch, random", "annbatch", 2048, 512, 128)
ANNBATCH_WEIGHTED = _annbatch("annbatch, class-weighted", "annbatch-grouped", 512, 32)
SCDATASET_BLOCKS = _scdataset("scDataset, block shuffling", 64, 16, 256)
SCDATASET_BALANCED = _scdataset("scDataset, class-balanced", 64, 16, 256)
SCDL_RANDOM = _scdl("BioNeMo SCDL, shuffled")
SCDL_WEIGHTED = _scdl("BioNeMo SCDL, weighted sampler")
SLAF_RAW = _slaf("SLAF, raw", 2**17, 2**20, 2**22)
SLAF_TOKENS = _slaf("SLAF, Geneformer tokens", 2**17, 2**20, 2**22)
SOMA_ML = _soma_ml((16_384, 2_048), (16_384, 64), (65_536, 2_048))
RANDOM_MIX = Contender(
    "webdataset RandomMix", "webdataset", PLAIN.store, _MIX_WORKERS, "webdataset"
)
IMAGE_MIX = Contender(
    "webdataset RandomMix", "webdataset", OUR_IMAGES.store, _MIX_WORKERS, "webdataset"
)
PER_CELL = Contender("backed h5ad, a read a cell", "h5py", Workspace.h5ad, _WORKERS, "h5py")
ARGSORT = Contender("NumPy argsort, sparse rows in memory", "argsort", Workspace.h5ad)
DENSE_ARGSORT = Contender("NumPy argsort, dense rows in memory", "argsort", Workspace.h5ad)
TWO_STREAMS = Contender("two streams of np.load", "two_streams", Workspace.npz, _WORKERS)
