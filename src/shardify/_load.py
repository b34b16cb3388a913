"""`wds_loader`: the door to the online half."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from shardify._collate.base import Collator
from shardify._collate.matrices import Dense
from shardify._core.errors import InputError, warn
from shardify._core.public import public
from shardify._loading.batches import Recipe
from shardify._loading.build import Wanted, default_buffer, shard_loader
from shardify._loading.devices import DenseOnDevice, can_pin, checked_device
from shardify._loading.loader import Loader, RuntimeOptions
from shardify._loading.per_sample import PerSample
from shardify._loading.selection import Selection
from shardify._sampling.options import SamplingOptions
from shardify._sampling.policies import Ratios
from shardify._stats.variable_genes import HighlyVariable
from shardify._store.shard_set import catalog_of, open_shards, review_mask

_ADATA_BUFFER = 2048


def _refuse(arguments: dict[str, Any], whom: str) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name}= applies to {whom}. Leave it out.")


def _names(argument: str, given: str | Iterable[str] | None) -> tuple[str, ...]:
    if given is None:
        return ()
    if isinstance(given, set | frozenset):
        raise InputError(f"{argument} is a set, whose order differs from run to run. Pass a list.")
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{argument} is a name or a list of names, not {given!r:.200}.")
    return tuple(dict.fromkeys(names))


def _running(
    num_workers: int, threads: int | None, pin_memory: bool, device: Any, output: str
) -> RuntimeOptions:
    if type(pin_memory) is not bool:
        raise InputError(f"pin_memory is True or False, not {pin_memory!r}.")
    if output == "numpy":
        _refuse({"device": device, "pin_memory": pin_memory or None}, "tensors, not NumPy arrays")
    if pin_memory and not can_pin():
        warn("pin_memory=True has no effect: torch has no accelerator here that pins memory.")
        pin_memory = False
    return RuntimeOptions(num_workers, threads, pin_memory, checked_device(device))


@public
def wds_loader(
    shards: Any,
    *,
    batch_size: int = 256,
    split: str = "train",
    ratios: Ratios | None = None,
    epoch_size: int | str | None = None,
    epoch_fraction: float | None = None,
    shuffle: bool | Literal["stored"] | None = None,
    shuffle_buffer: int | None = None,
    seed: int = 0,
    drop_last: bool = False,
    classes_per_batch: int | None = None,
    balance_by: str | Iterable[str] | None = None,
    where: Any = None,
    subset: float | None = None,
    collate: str | Collator = "dense",
    genes: Iterable[str] | HighlyVariable | None = None,
    obs: str | Iterable[str] | None = None,
    fields: str | Iterable[str] | None = None,
    decode: Any = None,
    field_transforms: Mapping[str, Any] | None = None,
    sample_transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
    transform: Callable[[dict[str, Any]], Any] | None = None,
    output: Literal["torch", "numpy"] = "torch",
    pin_memory: bool = False,
    device: torch.device | str | int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int = 0,
    threads: int | None = None,
    in_memory: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    like: Any = None,
    layer: str | None = None,
) -> Loader:
    """Batches from a shard set, at exact class ratios, shared over ranks, and resumable.

    >>> loader = wds_loader("out/", batch_size=256, ratios="balanced")  # doctest: +SKIP
    >>> for batch in loader:  # doctest: +SKIP
    ...     loss = criterion(model(batch["x"]), batch["label"])

    Args:
        shards: A path, a URL or an open shard set. Or an AnnData, with `like`, which is served in
            its own order and on one rank.
        batch_size: For each rank.
        split: `"train"`, `"val"`, `"test"` or `"all"`.
        ratios: `"natural"`, `"balanced"`, a mapping of class to weight, or a policy. The default
            is `"natural"`, or `"balanced"` with `balance_by`.
        epoch_size: Samples an epoch over all ranks, `"oversample"` or `"undersample"`.
        epoch_fraction: The same as a multiple of the split's size.
        shuffle: True by default. False gives each sample once in the inputs' order. `"stored"`
            gives each once in stored order, class by class, which reads fastest.
        shuffle_buffer: In samples. The default is 16,384, or fewer where samples are large.
        seed: With the epoch, decides the order.
        drop_last: Keep only the steps in which every rank has a full batch.
        classes_per_batch: Fill each batch equally from exactly this many classes.
        balance_by: obs columns whose values take the place of classes in `ratios`.
        where: An expression over obs, or a boolean for each of its rows.
        subset: Keep this fraction (below 1) or count of each class, the same in every epoch.
        collate: `"dense"`, `"sparse"` or a collator.
        genes: Ids or symbols in the order wanted, or `HighlyVariable`.
        obs: Columns to put under `batch["obs"]`, categories as codes.
        fields: Those to deliver. The default leaves out layers and obsm.
        decode: webdataset's decoders for bytes fields, such as `"torchrgb"`.
        field_transforms: For each field, a function of one sample's array, or one for each class.
        sample_transform: A function from one decoded sample's dict to another.
        transform: A function of the finished batch. It runs on the loader's threads or workers.
        output: `"numpy"` gives arrays in place of tensors.
        pin_memory: Put batches in pinned memory, from which they cross to a GPU faster.
        device: Deliver batches there. Dense cells cross as sparse rows, if not transformed.
        rank: With `world_size`. The default is torch.distributed's, else `RANK` and `WORLD_SIZE`.
        num_workers: Processes, for transforms that are heavy on Python.
        threads: That read and collate. The default is this rank's part of the usable cores.
        in_memory: Read the samples once, and keep them.
        storage_options: For a URL's fsspec file system.
        like: For an AnnData: the shard set or schema whose genes and encoders to align it to.
        layer: For an AnnData: `"X"`, `"raw"` or a layer. The default is the one with counts.
    """
    if isinstance(shuffle, str) and shuffle != "stored":
        raise InputError(f"shuffle is True, False or 'stored', not {shuffle!r}.")
    if in_memory not in (True, False):
        raise InputError(f"in_memory is True or False, not {in_memory!r}.")
    is_adata = hasattr(shards, "obs_names")
    if is_adata:
        only = {
            "shuffle": shuffle or None,
            "where": where,
            "balance_by": balance_by,
            "subset": subset,
            "split": None if split in ("train", "all") else split,
            "rank": rank or None,
            "world_size": None if world_size == 1 else world_size,
            "in_memory": in_memory or None,
        }
        _refuse(only, "shards, not an AnnData")
        if storage_options is not None and like is not None:
            like = open_shards(like, storage_options=storage_options)
    else:
        _refuse({"like": like, "layer": layer}, "an AnnData, not shards")
        shards = open_shards(shards, storage_options=storage_options)
    if shuffle is None:
        shuffle = not is_adata
    if shuffle_buffer is None:
        first = None if is_adata else catalog_of(shards).manifest.parts[0]
        shuffle_buffer = default_buffer(first.sample_bytes) if first else _ADATA_BUFFER
    balance_by = _names("balance_by", balance_by)
    if ratios is None:
        ratios = "balanced" if balance_by and shuffle not in (False, "stored") else "natural"
    sampling = SamplingOptions(
        batch_size=batch_size,
        ratios=ratios,
        epoch_size=epoch_size,
        epoch_fraction=epoch_fraction,
        shuffle=shuffle != "stored" and shuffle,
        shuffle_buffer=shuffle_buffer,
        seed=seed,
        drop_last=drop_last,
        classes_per_batch=classes_per_batch,
    )
    per_sample = PerSample(decode, field_transforms, sample_transform)
    running = _running(num_workers, threads, pin_memory, device, output)
    is_dense = type(collate) is Dense or (isinstance(collate, str) and collate == "dense")
    if running.device and is_dense and not per_sample and transform is None:
        collate = DenseOnDevice(collate)
    recipe = Recipe(collate, _names("obs", obs), per_sample, output, transform)
    wanted = Wanted(None if fields is None else _names("fields", fields), genes, recipe)
    if is_adata:
        from shardify._in_memory import adata_loader

        return adata_loader(shards, like, layer, sampling, wanted, running)
    review_mask(shards, where)
    selection = Selection(split, where, balance_by, subset, seed, not shuffle)
    return shard_loader(shards, selection, sampling, wanted, running, (rank, world_size), in_memory)
