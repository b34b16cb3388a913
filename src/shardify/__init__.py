"""Class-partitioned WebDataset shards, loaded fast at exact class ratios, with exact resume.

Names are imported when first used, so that `--help` and converting never import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardify import _released_pickles

if TYPE_CHECKING:
    from shardify._annotate import annotate
    from shardify._collate.dense import Dense
    from shardify._collate.padding import Pad
    from shardify._collate.soft_labels import SoftLabels
    from shardify._collate.sparse import Sparse
    from shardify._collate.tokens.collator import Tokens
    from shardify._convert import convert, preview
    from shardify._core.errors import DamageError, InputError, ShardifyError, ShardifyWarning
    from shardify._core.location import RemoteError
    from shardify._load import wds_loader
    from shardify._loading.loader import Loader
    from shardify._loading.per_sample import unit_scale
    from shardify._loading.sets.options import Sets
    from shardify._open import open_shards
    from shardify._sampling.policies import (
        MaxRepeats,
        MaxSamples,
        Nested,
        Saturating,
        Schedule,
        Subtree,
        Temperature,
    )
    from shardify._sampling.samplers import BalancedBatchSampler, DistributedBalancedSampler
    from shardify._schema.encoders import Encoder
    from shardify._schema.fields import Field
    from shardify._schema.hierarchy import Hierarchy
    from shardify._schema.schema import Schema
    from shardify._sources.base import Source, Workspace
    from shardify._stats.variable_genes import HighlyVariable
    from shardify._store.codec.packed import unpack
    from shardify._store.shard_set import ShardSet

# Each module, and the public names that it defines, separated by spaces.
_HOMES = {
    "_annotate": "annotate",
    "_collate.dense": "Dense",
    "_collate.sparse": "Sparse",
    "_collate.padding": "Pad",
    "_collate.soft_labels": "SoftLabels",
    "_collate.tokens.collator": "Tokens",
    "_convert": "convert preview",
    "_load": "wds_loader",
    "_loading.loader": "Loader",
    "_loading.per_sample": "unit_scale",
    "_loading.sets.options": "Sets",
    "_sampling.policies": "MaxRepeats MaxSamples Nested Saturating Schedule Subtree Temperature",
    "_sampling.samplers": "BalancedBatchSampler DistributedBalancedSampler",
    "_schema.encoders": "Encoder",
    "_core.errors": "DamageError InputError ShardifyError ShardifyWarning",
    "_schema.fields": "Field",
    "_schema.hierarchy": "Hierarchy",
    "_schema.schema": "Schema",
    "_stats.variable_genes": "HighlyVariable",
    "_sources.base": "Source Workspace",
    "_store.codec.packed": "unpack",
    "_core.location": "RemoteError",
    "_store.shard_set": "ShardSet",
    "_open": "open_shards",
}

__all__ = [
    "BalancedBatchSampler",
    "DamageError",
    "Dense",
    "DistributedBalancedSampler",
    "Encoder",
    "Field",
    "Hierarchy",
    "HighlyVariable",
    "InputError",
    "Loader",
    "MaxRepeats",
    "MaxSamples",
    "Nested",
    "Pad",
    "RemoteError",
    "Saturating",
    "Schedule",
    "Schema",
    "Sets",
    "ShardSet",
    "ShardifyError",
    "ShardifyWarning",
    "SoftLabels",
    "Source",
    "Sparse",
    "Subtree",
    "Temperature",
    "Tokens",
    "Workspace",
    "annotate",
    "convert",
    "open_shards",
    "preview",
    "unit_scale",
    "unpack",
    "wds_loader",
]

# Make release 0.1's module paths importable, so that its pickles still load.
_released_pickles.install()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("shardify")
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = value = getattr(importlib.import_module(f"shardify.{module}"), name)
            return value
    raise AttributeError(f"module 'shardify' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
