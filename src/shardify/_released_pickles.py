"""Loading the pickles that release 0.1 wrote, such as those inside Lightning checkpoints.

A pickle names each class by its module, and release 0.1 used private module paths, many of which
no longer exist. `install` makes these paths importable. A name that has left its old module gives:

- the public object of that name, if there is one;
- the class in `_MOVED`, for the private classes that a `ShardSet` or a `Tokens` still holds;
- otherwise `_Attributes`, which only keeps the data. A loader or a sampler is full of these, so its
  `__setstate__` calls a function here that builds it again from its arguments.
"""

import importlib
import sys
from collections.abc import Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_RELEASED_NAMES = {
    "_collate.base": "Context",
    "_collate.gene_tables": "GeneTable",
    "_collate.matrices": "Dense Sparse",
    "_collate.pad": "Pad",
    "_collate.soft_labels": "SoftLabels",
    "_collate.tokens": "Tokens",
    "_convert": "convert preview",
    "_in_memory": "_ByRow _SourceFeed _given _statistics",
    "_load": "wds_loader",
    "_loading.batches": "BatchMaker Recipe",
    "_loading.build": "_schema",
    "_loading.course": "Course",
    "_loading.dataset": "Dataset _Walk",
    "_loading.decoders": "Decoding _harmless",
    "_loading.devices": "DenseOnDevice",
    "_loading.feed": "HeldFeed Reads Request ShardFeed at_hand",
    "_loading.ledger": "Ledger",
    "_loading.loader": "Loader Running",
    "_loading.per_sample": "PerSample unit_scale",
    "_loading.pool": "Pool",
    "_loading.samples": "Surroundings",
    "_loading.selection": "SelectedPlan Selection",
    "_loading.stages": "CollateStage ReadStage",
    "_resolve.outcome": "ColumnMap",
    "_sampling.mix": "Mix",
    "_sampling.options": "Sampling",
    "_sampling.plan": "Plan",
    "_sampling.policies": "MaxRepeats MaxSamples Nested Saturating Schedule Subtree Temperature",
    "_sampling.population": "Population",
    "_sampling.samplers": "BalancedBatchSampler DistributedBalancedSampler _same_plan",
    "_sampling.state": "Bookmark Cursor Progress",
    "_schema.encoders": "Encoder",
    "_schema.errors": "DamageError InputError ShardifyError ShardifyWarning",
    "_schema.fields": "Field",
    "_schema.hierarchy": "Hierarchy",
    "_schema.schema": "Schema",
    "_schema.variable_genes": "HighlyVariable",
    "_sources.base": "Source Workspace",
    "_sources.cells.source": "CellObject",
    "_store.catalog": "Catalog Runs",
    "_store.decode": "Scanned",
    "_store.manifest": "Input Manifest Part Shard Stored",
    "_store.members": "Slots",
    "_store.packed": "unpack",
    "_store.reader": "_blame",
    "_store.remote": "Remote",
    "_store.remote_place": "RemoteError",
    "_store.shard_set": "ShardSet open_shards",
    "_store.storage": "File Folder",
}
"""Every name that those pickles can hold, by its module at the time. It never changes."""

_MOVED = {
    "Folder": "_store.local:LocalStorage",
    "GeneTable": "_collate.tokens.gene_tables:GeneMapping",
    "Input": "_store.manifest:InputRecord",
    "Remote": "_store.remote.storage:RemoteStorage",
    "Stored": "_store.manifest:StoredFile",
}


class _Attributes:
    """Stands in for a private class or function that is gone. Unpickling sets its attributes."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def _look_up(module: str, name: str) -> Any:
    """Return what now stands for a name that `module` no longer has."""
    if name not in _RELEASED_NAMES[module].split():
        raise AttributeError(f"module 'shardify.{module}' has no attribute {name!r}")
    if name in _MOVED:
        new_module, new_name = _MOVED[name].split(":")
        return getattr(importlib.import_module(f"shardify.{new_module}"), new_name)
    package = sys.modules["shardify"]
    return getattr(package, name) if name in package.__all__ else _Attributes


class _Importer:
    """Imports the modules of `_RELEASED_NAMES` with `_look_up` as their `__getattr__`.

    A module that still exists is imported as usual. One that is gone is imported as empty.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, _, module = name.partition(".")
        if package != "shardify" or module not in _RELEASED_NAMES:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.loader.create_module = self.create_module
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        vars(module)["__getattr__"] = partial(_look_up, spec.name.partition(".")[2])
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code to run."""


def install() -> None:
    sys.meta_path.insert(0, _Importer())


def rebuilt_loader(attributes: dict[str, Any]) -> Any:
    """Return a loader with the arguments and the progress of a pickled one."""
    epochs, maker = attributes["_course"], attributes["_read"].batches
    batch, per_sample = maker.recipe, maker.recipe.per_sample
    # Both are `functools.partial` objects, which hold their arguments in `args`.
    plan_for, schema = epochs.cursor._plan_for, maker.context.schema
    reader = attributes["_read"].around.feed
    if hasattr(reader, "source"):
        data, like = reader.source.live.arguments[0], maker.context.statistics.args[0]
        layer = reader.source.matrix.removeprefix("layers/").removesuffix(".X")
        batch_size, var = plan_for.args[0].sampling.batch_size, schema.args[0].var
        options = {"like": like, "layer": layer, "batch_size": batch_size}
    else:
        data, selection, sampling = plan_for.args
        options, var = vars(sampling) | vars(selection), data.var
        del options["whole_steps"]
        if not options.pop("in_input_order") and not sampling.shuffle:
            options["shuffle"] = "stored"
        options["rank"], options["world_size"] = epochs._given
        options["in_memory"] = hasattr(reader, "_all")
    # webdataset put a decoder of its own before the user's, and we put one after them.
    decoders = per_sample._decoding and (per_sample._decoding._decoder.handlers[1:-1] or True)
    loader = sys.modules["shardify"].wds_loader(
        data,
        **options,
        **vars(attributes["_running"]),
        collate=getattr(batch.collate, "dense", batch.collate),
        genes=None if maker.context.genes is None else var.index[maker.context.genes],
        obs=batch.obs,
        fields=[field.name for field in maker.context.fields],
        decode=decoders,
        field_transforms=per_sample._by_field,
        sample_transform=per_sample._whole,
        transform=batch.transform,
        output=batch.output,
    )
    restore_progress(loader, epochs.cursor)
    return loader


def restore_progress(new: Any, cursor: Any) -> None:
    """Make a new loader or sampler go on where the pickled `cursor` would."""
    start = cursor._next or cursor._at
    epoch, steps = start.progress.epoch, vars(start.progress)["stints"]
    new.set_epoch(epoch)
    state = new.state_dict() | {"stints": steps}
    state.pop("rounding", None)  # A state without this key keeps the order of release 0.1.
    new.load_state_dict(state)
    if cursor._next is None:
        new.set_epoch(epoch + 1)
    elif cursor._pinned:
        new.set_epoch(epoch)
