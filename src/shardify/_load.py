"""`wds_loader`, which checks its options, sorts them into four groups and has a loader built.

It sits above `_loading` because loading an AnnData also needs the converter's layers.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from shardify._collate.base import Collator
from shardify._core.errors import InputError
from shardify._core.public import public
from shardify._loading.build import default_shuffle_buffer, shard_loader
from shardify._loading.loader import Loader
from shardify._loading.options import BatchOptions, RuntimeOptions
from shardify._loading.selection import Selection
from shardify._sampling.options import SamplingOptions
from shardify._sampling.policies import Ratios
from shardify._stats.variable_genes import HighlyVariable
from shardify._store.shard_set import open_shards, warn_if_mask_is_reordered

_ANNDATA_BUFFER = 2048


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
    """Return a resumable loader of batches at exact class ratios, shared over ranks.

    >>> loader = wds_loader("out/", batch_size=256, ratios="balanced")  # doctest: +SKIP
    >>> for batch in loader:  # doctest: +SKIP
    ...     loss = criterion(model(batch["x"]), batch["label"])

    Args:
        shards: A path, a URL or an open shard set. Or an AnnData, with `like`, which is served in
            its own order and on one rank.
        batch_size: The samples in each rank's batch.
        split: `"train"`, `"val"`, `"test"` or `"all"`.
        ratios: `"natural"`, `"balanced"`, a mapping of class to weight, or a policy. The default
            is `"natural"`, or `"balanced"` with `balance_by`.
        epoch_size: The samples in an epoch, over all ranks. Or `"oversample"` or `"undersample"`.
        epoch_fraction: The epoch's size as a multiple of the split's size.
        shuffle: True by default. False gives each sample once in the inputs' order. `"stored"`
            gives each once in stored order, class by class, which reads fastest.
        shuffle_buffer: The samples read at a time. The default is 16,384, or fewer large ones.
        seed: Decides the order, together with the epoch.
        drop_last: Keep only the steps in which every rank has a full batch.
        classes_per_batch: Fill each batch equally from exactly this many classes.
        balance_by: obs columns whose values take the place of classes in `ratios`.
        where: An expression over obs, or a boolean for each of its rows.
        subset: Keep this fraction (below 1) or count of each class, the same in every epoch.
        collate: `"dense"`, `"sparse"` or a collator.
        genes: Ids or symbols in the order wanted, or `HighlyVariable`.
        obs: Columns to put under `batch["obs"]`, categories as codes.
        fields: The fields to deliver. The default leaves out layers and obsm.
        decode: webdataset's decoders for bytes fields, such as `"torchrgb"`.
        field_transforms: For each field, a function of one sample's array, or one for each class.
        sample_transform: A function from one decoded sample's dict to another.
        transform: A function of the finished batch. It runs on the loader's threads or workers.
        output: `"numpy"` gives arrays in place of tensors.
        pin_memory: Put batches in pinned memory, from which they cross to a GPU faster.
        device: Deliver batches there. Dense cells are copied as sparse rows, if not transformed.
        rank: This process's rank. The default is torch.distributed's, else `RANK`.
        world_size: The number of ranks. The default is torch.distributed's, else `WORLD_SIZE`.
        num_workers: Worker processes, for transforms that are heavy on Python.
        threads: Threads that read and collate. The default is this rank's part of the cores.
        in_memory: Read the samples once, and keep them.
        storage_options: Options for a URL's fsspec file system.
        like: For an AnnData: the shard set or schema whose genes and encoders to align it to.
        layer: For an AnnData: `"X"`, `"raw"` or a layer. The default is the one with counts.
    """
    if isinstance(shuffle, str) and shuffle != "stored":
        raise InputError(f"shuffle is True, False or 'stored', not {shuffle!r}.")
    if output == "numpy":
        _refuse("tensors, not NumPy arrays", device=device, pin_memory=pin_memory or None)
    is_anndata = hasattr(shards, "obs_names")
    if is_anndata:
        _refuse(
            "shards, not an AnnData",
            shuffle=shuffle or None,
            where=where,
            balance_by=balance_by,
            subset=subset,
            split=None if split in ("train", "all") else split,
            rank=rank or None,
            world_size=None if world_size == 1 else world_size,
            in_memory=in_memory or None,
        )
        rank, world_size = 0, 1
        if storage_options is not None and like is not None:
            like = open_shards(like, storage_options=storage_options)
    else:
        _refuse("an AnnData, not shards", like=like, layer=layer)
        shards = open_shards(shards, storage_options=storage_options)
        warn_if_mask_is_reordered(shards, where)

    if shuffle is None:
        shuffle = not is_anndata
    if shuffle_buffer is None:
        shuffle_buffer = _ANNDATA_BUFFER if is_anndata else default_shuffle_buffer(shards)
    selection = Selection(split, where, balance_by, subset, seed, in_input_order=not shuffle)
    is_shuffled = shuffle != "stored" and shuffle
    if ratios is None:
        ratios = "balanced" if selection.balance_by and is_shuffled else "natural"
    sampling = SamplingOptions(
        batch_size=batch_size,
        ratios=ratios,
        epoch_size=epoch_size,
        epoch_fraction=epoch_fraction,
        shuffle=is_shuffled,
        shuffle_buffer=shuffle_buffer,
        seed=seed,
        drop_last=drop_last,
        classes_per_batch=classes_per_batch,
    )
    batch = BatchOptions(
        collate, genes, obs, fields, decode, field_transforms, sample_transform, transform, output
    )
    runtime = RuntimeOptions(rank, world_size, num_workers, threads, in_memory, pin_memory, device)
    if is_anndata:
        from shardify._load_anndata import anndata_loader  # It imports pandas and anndata.

        return anndata_loader(shards, like, layer, sampling, batch, runtime)
    return shard_loader(shards, selection, sampling, batch, runtime)


def _refuse(applies_to: str, **arguments: Any) -> None:
    """Raise if any of these arguments is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name}= applies to {applies_to}. Leave it out.")
