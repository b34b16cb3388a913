"""Every option of a conversion, declared once for the CLI, the config file and `convert`.

This module imports nothing heavy, because `--help` is built from it.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from shardify._core import parsers
from shardify._core.errors import InputError, suggest
from shardify._core.options import OptionGroup, declare_flag, declare_option, pairs
from shardify._resolve.options import (
    ResolveOptions,
)


@dataclass(frozen=True)
class OutputOptions(OptionGroup):
    """Output"""

    encoding: str | None = declare_option(
        None,
        parsers.choice("plain", "packed"),
        "plain|packed",
        "plain (default) needs no decoder; packed is a third of the size.",
    )
    shard_size: int = declare_option(
        256_000_000, parsers.size("10KB"), "SIZE", "The largest tar. Default: 256MB."
    )
    seed: int = declare_option(
        0, parsers.whole(0), "N", "Seeds the splits and the stored order. Default: 0."
    )


@dataclass(frozen=True)
class RunOptions(OptionGroup):
    """Running"""

    overwrite: bool = declare_flag("Replace the shard set in OUT, once the new one is whole.")
    append: bool = declare_flag("Add the inputs to the shard set in OUT.")
    jobs: int | None = declare_option(
        None, parsers.whole(1), "N", "Threads. Default: every usable core."
    )
    memory: int = declare_option(
        2_000_000_000, parsers.size("500MB"), "SIZE", "The budget. Default: 2GB."
    )
    tmp: str | None = declare_option(
        None, parsers.text, "DIR", "Where to spill. Default: inside OUT."
    )
    scheduler: str | None = declare_option(
        None, parsers.text, "ADDRESS", "Run on this Dask scheduler."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._exclusive("overwrite", "append")


@dataclass(frozen=True)
class Options(ResolveOptions):
    """All groups. Only `run` has no bearing on the bytes that are written."""

    output: OutputOptions = field(default_factory=OutputOptions)
    run: RunOptions = field(default_factory=RunOptions)

    @classmethod
    def groups(cls) -> Iterator[tuple[str, Any]]:
        return ((g.name, g.default_factory) for g in fields(cls) if g.name != "inherited_files")

    @classmethod
    def declared(cls) -> dict[str, Field[Any]]:
        return {option.name: option for _, group in cls.groups() for option in fields(group)}

    @classmethod
    def of(cls, *, inherited_files: Any = (), **flat: Any) -> "Options":
        """Build from options by their own names, as `convert` takes them."""
        for name in sorted(flat.keys() - cls.declared().keys()):
            raise InputError(f"There is no option {name!r}. {suggest(name, cls.declared())}")
        return cls(
            inherited_files=tuple(inherited_files),
            **{
                name: group(**{o.name: flat[o.name] for o in fields(group) if o.name in flat})
                for name, group in cls.groups()
            },
        )

    def flat(self, *, run: bool = True) -> dict[str, Any]:
        """The inverse of `of`, fit for JSON."""
        groups = [getattr(self, name) for name, _ in self.groups() if run or name != "run"]
        values = {o.name: getattr(group, o.name) for group in groups for o in fields(group)}
        if self.inherited_files:
            values["inherited_files"] = self.inherited_files
        return {k: list(v) if isinstance(v, tuple) else v for k, v in values.items()}

    def files(self) -> list[str]:
        """The tables, annotations and schemas that options name, and that exist."""
        labels, genes = self.labels, self.genes
        named = [labels.labels, labels.rename_labels, genes.like, *genes.gene_positions]
        named += pairs(labels.hierarchy).values()
        if (genes.genes or "").lower() not in ("union", "intersection"):
            named.append(genes.genes)
        return [name for name in named if name and os.path.exists(_absolute(name))]  # noqa: PTH110

    def anchored(self) -> "Options":
        """With `files` as absolute paths."""
        paths, flat = {name: _absolute(name) for name in self.files()}, self.flat()
        for name in ("labels", "rename_labels", "like", "genes"):
            flat[name] = paths.get(flat[name], flat[name])
        flat["gene_positions"] = [paths.get(name, name) for name in self.genes.gene_positions]
        hierarchy = pairs(self.labels.hierarchy)
        flat["hierarchy"] = {column: paths.get(name, name) for column, name in hierarchy.items()}
        return Options.of(**flat)


def _absolute(name: str) -> str:
    """No shell expands a `~` that comes from Python, a config file or COL=FILE."""
    return str(Path(os.path.expanduser(name)).absolute())  # noqa: PTH111


def overlaid(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """The options `over`, and those `under` that they neither repeat nor conflict with."""
    Options.of(**over)
    merged = dict(over)
    for name, value in under.items():
        with contextlib.suppress(InputError):
            if name not in over:
                Options.of(**merged, **{name: value})
                merged[name] = value
    return merged
