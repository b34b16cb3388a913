"""`wds_loader`, which checks its options, sorts them into four groups and has a loader built.

It sits above `_loading` because loading unconverted inputs also needs the converter's layers.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import torch

from shardify._collate.base import Collator, check_count
from shardify._core.errors import InputError
from shardify._core.public import public
from shardify._loading.build import default_shuffle_buffer, shard_loader
from shardify._loading.loader import Loader
from shardify._loading.options import BatchOptions, RuntimeOptions, checked_names
from shardify._loading.rows.loader import SamplerLoader
from shardify._loading.selection import Selection
from shardify._loading.sets.options import Sets
from shardify._loading.short_reads import warn_of_short_reads
from shardify._open import are_inputs, open_with_fields
from shardify._sampling.options import SamplingOptions
from shardify._sampling.policies import Ratios
from shardify._stats.variable_genes import HighlyVariable
from shardify._store.shard_set import catalog_of, warn_if_mask_is_reordered

_INPUT_BUFFER = 2048
_ONLY_SHARDS = "shards, not an AnnData or other inputs that are not converted"

BY_ROW: dict[str, Any] = {
    "split": "all",
    "shuffle": False,
    "batch_size": 1,
    "shuffle_buffer": 1,
    "world_size": 1,
}
"""The options of a loader whose read stage is asked for rows, and whose plan costs nothing."""

_DECIDED_BY_A_SAMPLER = {
    *("split", "where", "subset", "batch_size", "drop_last", "rank", "world_size"),
    *("ratios", "balance_by", "classes_per_batch", "epoch_size", "epoch_fraction", "shuffle"),
    *("sets", "block_size"),
}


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
    block_size: int | None = None,
    seed: int = 0,
    drop_last: bool = False,
    classes_per_batch: int | None = None,
    sets: Sets | None = None,
    batch_sampler: Iterable[Any] | None = None,
    balance_by: str | Iterable[str] | None = None,
    where: Any = None,
    subset: float | None = None,
    collate: str | Collator = "dense",
    genes: Iterable[str] | HighlyVariable | None = None,
    obs: str | Iterable[str] | None = None,
    fields: str | Iterable[str] | None = None,
    decode: Any = None,
    field_transforms: Mapping[str, Any] | None = None,
    sample_transform: Callable[..., dict[str, Any]] | None = None,
    transform: Callable[..., Any] | None = None,
    output: Literal["torch", "numpy"] = "torch",
    pin_memory: bool = False,
    device: torch.device | str | int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    num_workers: int = 0,
    threads: int | None = None,
    in_memory: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_size: int | str | None = None,
    like: Any = None,
    layer: str | None = None,
) -> Loader:
    """Return a resumable loader of batches at exact class ratios, shared over ranks.

    >>> loader = wds_loader("out/", batch_size=256, ratios="balanced")  # doctest: +SKIP
    >>> for batch in loader:  # doctest: +SKIP
    ...     loss = criterion(model(batch["x"]), batch["label"])

    Args:
        shards: A path, a URL or an open shard set. A list of those is mixed, and a mapping also
            gives each its share of every batch. Or, with `like`, an AnnData or any input of cells
            that `convert` takes, which is streamed in its own order and on one rank.
        batch_size: The samples in each rank's batch.
        split: `"train"`, `"val"`, `"test"` or `"all"`.
        ratios: `"natural"`, `"balanced"`, a mapping of class to weight, or a policy. The default
            is `"natural"`, or `"balanced"` with `balance_by`.
        epoch_size: The samples in an epoch, over all ranks. Or `"oversample"` or `"undersample"`.
        epoch_fraction: The epoch's size as a multiple of the split's size.
        shuffle: True by default. False gives each sample once in the inputs' order. `"stored"`
            gives each once in stored order, class by class, which reads fastest.
        shuffle_buffer: The samples read at a time. The default is 16,384, or fewer large ones.
        block_size: Read about this many samples of a class at a time, even among very many classes
            or ranks. Small classes then change from buffer to buffer, not from batch to batch.
        seed: Decides the order, together with the epoch.
        drop_last: Keep only the steps in which every rank has a full batch.
        classes_per_batch: Fill each batch equally from exactly this many classes.
        sets: Give batches of sets, each from one group, with any matched controls. A set then
            takes a sample's place in `batch_size`, `epoch_size` and `ratios`.
        batch_sampler: Any iterable of lists of rows, one list for each batch. It takes the place
            of every option that chooses samples, their order or a rank's part of them.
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
            Any of these three that requires a parameter `rng` gets a seeded NumPy generator.
        output: `"numpy"` gives arrays in place of tensors.
        pin_memory: Put batches in pinned memory, from which they cross to a GPU faster.
        device: Deliver batches there. Dense cells are copied as sparse rows, if not transformed.
        rank: This process's rank. The default is torch.distributed's, else `RANK`.
        world_size: The number of ranks. The default is torch.distributed's, else `WORLD_SIZE`.
        num_workers: Worker processes, for transforms that are heavy on Python.
        threads: Threads that read and collate. The default is this rank's part of the cores.
        in_memory: Read the samples once, and keep them.
        storage_options: Options for a URL's fsspec file system.
        cache_dir: A local folder that keeps what a URL gives, for other ranks and later runs.
        cache_size: The most that it may hold, such as `"200GB"`. By default, half the free space.
        like: A shard set, a schema or a saved schema, whose genes and codes the samples get.
        layer: For an input: `"X"`, `"raw"` or a layer. The default is the one with counts.
    """
    if batch_sampler is not None:
        return _sampler_loader(**locals())
    if isinstance(shuffle, str) and shuffle != "stored":
        raise InputError(f"shuffle is True, False or 'stored', not {shuffle!r}.")
    if not isinstance(sets, Sets | None):
        raise InputError(f"sets takes a Sets(...), not {sets!r:.200}.")
    if output == "numpy":
        _refuse("tensors, not NumPy arrays", device=device, pin_memory=pin_memory or None)
    fields = None if fields is None else checked_names("fields", fields)
    is_input = are_inputs(shards, like, storage_options)
    if is_input:
        _refuse(
            _ONLY_SHARDS,
            shuffle=shuffle or None,
            where=where,
            balance_by=balance_by,
            subset=subset,
            split=None if split in ("train", "all") else split,
            rank=rank or None,
            world_size=None if world_size == 1 else world_size,
            in_memory=in_memory or None,
            cache_dir=cache_dir,
            cache_size=cache_size,
        )
        rank, world_size = 0, 1
    else:
        _refuse("an AnnData or another input, not shards", layer=layer)
        shards = open_with_fields(shards, like, fields, storage_options, cache_dir, cache_size)
        warn_if_mask_is_reordered(shards, where)
        warn_if_mask_is_reordered(shards, sets and sets.controls, "controls")

    if shuffle is None:
        shuffle = not is_input
    if shuffle_buffer is None:
        shuffle_buffer = _INPUT_BUFFER if is_input else default_shuffle_buffer(shards)
    in_input_order = not shuffle and not sets  # Unshuffled sets come in stored order.
    selection = Selection(split, where, balance_by, subset, seed, in_input_order)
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
        block_size=block_size,
    )
    batch = BatchOptions(
        collate, genes, obs, fields, decode, field_transforms, sample_transform, transform, output
    )
    runtime = RuntimeOptions(rank, world_size, num_workers, threads, in_memory, pin_memory, device)
    if is_input:
        from shardify._load_inputs import input_loader  # It imports pandas and anndata.

        return input_loader(shards, like, layer, storage_options, sampling, batch, runtime, sets)
    loader = shard_loader(shards, selection, sampling, batch, runtime, sets)
    if not in_memory:
        warn_of_short_reads(catalog_of(shards), selection, loader._epochs)
    return loader


def _sampler_loader(shards: Any, batch_sampler: Any, **options: Any) -> Loader:
    """Return the loader for `batch_sampler=`, given all of `wds_loader`'s arguments."""
    like, storage_options = options.pop("like"), options.pop("storage_options")
    if are_inputs(shards, like, storage_options):
        _refuse(_ONLY_SHARDS, batch_sampler=batch_sampler)
    if options["split"] == "all":
        del options["split"]
    for name, parameter in inspect.signature(wds_loader).parameters.items():
        if name in _DECIDED_BY_A_SAMPLER:
            value = options.pop(name, parameter.default)
            if type(value) is not type(parameter.default) or value != parameter.default:
                raise InputError(
                    f"{name}= cannot go with batch_sampler=, which alone decides the rows of each "
                    f"batch on each rank. Leave {name}= out, and let the sampler do its work."
                )
    if (most_rows := options.pop("shuffle_buffer")) is not None:
        most_rows = check_count("shuffle_buffer", most_rows, 1)
    if options["fields"] is not None:
        options["fields"] = checked_names("fields", options["fields"])
    cache = options.pop("cache_dir"), options.pop("cache_size")
    shards = open_with_fields(shards, like, options["fields"], storage_options, *cache)
    if catalog_of(shards).shares:
        raise InputError(
            "batch_sampler= alone decides the rows of each batch, so the shard sets cannot have "
            "shares. Mix them as a list."
        )
    by_row = wds_loader(shards, **BY_ROW, **options)
    return SamplerLoader(by_row, shards, batch_sampler, options["seed"], most_rows)


def _refuse(applies_to: str, **arguments: Any) -> None:
    """Raise if any of these arguments is not None."""
    for name, value in arguments.items():
        if value is not None:
            raise InputError(f"{name}= applies to {applies_to}. Leave it out.")
