"""The steps of a conversion. One process can take them all, or many can share them."""

import contextlib
import shutil
import time
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from shardify._resolve.outcome import Existing
from shardify._resolve.resolver import Resolver
from shardify._schema.errors import InputError, note
from shardify._schema.options import Options
from shardify._schema.schema import Schema
from shardify._sources.base import Source
from shardify._sources.discover import discover, revive
from shardify._store import manifest as names
from shardify._store.manifest import Manifest
from shardify._store.shard_set import catalog_of, open_shards
from shardify._store.tables import read_obs
from shardify._write import append, planning
from shardify._write.executors import run_tasks
from shardify._write.files import locked
from shardify._write.job import Job, Task
from shardify._write.layout import lay_out, stage_entries
from shardify._write.spill import is_spilled
from shardify._write.target import Target
from shardify._write.tars import Layout

_WORTH_KEEPING_SECONDS = 60


def resolver_for(
    sources: Sequence[Source], options: Options, out: Path | None, problems: list[str] | None = None
) -> Resolver:
    """`out` is the shard set to append to, if any."""
    existing = like = None
    if out is not None:
        shards = open_shards(out)
        columns = ["_source", "_split", "_label", *options.splits.split_by, *options.splits.test_by]
        existing = Existing(
            shards.schema, read_obs(catalog_of(shards), list(dict.fromkeys(columns)))
        )
    if (place := options.genes.like) and not existing:
        like = Schema.load(place) if Path(place).is_file() else open_shards(place).schema
    return Resolver(sources, options, existing=existing, like=like, problems=problems)


def settle_options(given: dict[str, Any], manifest: Manifest | None, out: object) -> Options:
    options = Options.of(**given)
    if not options.run.append:
        return options
    if manifest is None:
        raise InputError(f"{out} holds no shard set to append to. Leave out --append.")
    return Options.of(**append.inherit(given, manifest))


def check_is_free(target: Target, manifest: Manifest | None, options: Options) -> None:
    if manifest and not (options.run.overwrite or options.run.append):
        raise InputError(
            f"{target.root} already holds a shard set. Add --overwrite to replace it, or --append "
            "to add to it."
        )


class Conversion:
    """A job in a folder that the caller holds."""

    def __init__(self, target: Target, job: Job, sources: Sequence[Source] = ()) -> None:
        self.target = target
        self.job = job
        self._sources = dict(enumerate(sources))

    @classmethod
    def plan(cls, target: Target, inputs: Sequence[Any], given: dict[str, Any]) -> "Conversion":
        """Plan a job, or take up the one that the same command left unfinished."""
        manifest = target.check_is_ours()
        options = settle_options(given, manifest, target.root)
        run, old = options.run, Job.load(target.root)
        if not old:
            check_is_free(target, manifest, options)
        discovery = discover(inputs, options.read, tmp=run.tmp)
        sources = discovery.sources
        stamps = [planning.stamp(source) for source in sources]
        if old and old.key == planning.job_key(discovery, stamps, options):
            resumed = cls(target, old, sources)
            if resumed.is_published():
                return resumed
            check_is_free(target, manifest, options)
            same_spill = not run.tmp or old.spill == str(planning.spill_folder(target, options))
            if old.base == _part_ids(manifest) and same_spill:
                note("Carrying on from the tasks that an earlier run finished.")
                return resumed
        check_is_free(target, manifest, options)
        if manifest and run.append:
            append.check_files_are_new(sources, manifest, str(target.root))
        resolver = resolver_for(sources, options, target.root if run.append else None)
        if manifest and run.append:
            append.check_fields(resolver.fields, manifest, str(target.root))
        if old:
            note(
                "An input or an option has changed since the unfinished run, so this starts afresh."
            )
            cls(target, old).discard()
        target.clear_work()
        job = planning.plan_job(target, discovery, stamps, resolver, options, _part_ids(manifest))
        conversion = cls(target, job, sources)
        conversion._resolver = resolver
        return conversion

    @classmethod
    def reopen(cls, target: Target) -> "Conversion":
        job = Job.load(target.root)
        if job is None:
            raise InputError(f"{target.root} has no planned job. Run `shardify plan` first.")
        return cls(target, job)

    def is_published(self) -> bool:
        """Whether the manifest already names this job's part, so that only tidying is left."""
        layout, ids = Layout.load(self.job), _part_ids(self.target.manifest())
        started = (self.job.work / "publishing").exists()
        return (
            started
            and ids != self.job.base
            and (not layout or ids[-1:] == _part_ids(layout.addition))
        )

    def run(
        self,
        stage: str,
        executor: Executor | None,
        threads: int,
        quiet: bool,
        share: slice = slice(None),
    ) -> None:
        """Run the unfinished tasks of a pass, or of a share of it."""
        job = self.job
        if (job.work / "publishing").exists():
            return
        if stage == "prepare":
            sources = [[source] for source, _ in job.preparations]
        elif stage == "encode":
            sources = [[source for source, _, _ in stretches] for stretches in job.stretches]
            for number in range(len(job.preparations)):
                job.finished("prepare", number)
        else:
            sources = [[] for _ in self._layout().tasks]
        tasks = [
            Task(job, stage, number, {source: self._source(source) for source in sources[number]})
            for number in range(len(sources))[share]
            if not self._is_done(stage, number)
        ]
        run_tasks(tasks, executor, threads, quiet)
        for source in {source for task in tasks for source in task.sources}:
            self._check_unchanged(source)

    def finish(self) -> None:
        """Write the index, publish the part, and remove all traces of the work."""
        job = self.job
        if not self.is_published():
            layout = Layout.load(job)
            if layout is None:
                raise InputError(
                    f"The write pass has not run. Run `shardify task {job.out} write`."
                )
            manifest = self._complete(layout)
            (job.work / "publishing").touch()
            self.target.publish(manifest, job.staged)
        self.discard()

    def discard(self) -> None:
        # Without its job file, what is left is never taken up again.
        if not self.is_published():
            (self.job.work / "job.json").unlink(missing_ok=True)
        if Path(self.job.spill).name.startswith("shardify-"):
            shutil.rmtree(self.job.spill, ignore_errors=True)
        self.target.clear_work()

    def is_worth_keeping(self) -> bool:
        """After bad input: a read may have failed by chance, and long work should outlive that."""
        planned = (self.job.work / "job.json").stat().st_mtime
        return time.time() - planned > _WORTH_KEEPING_SECONDS

    def _is_done(self, stage: str, number: int) -> bool:
        job = self.job
        if stage == "encode":
            return is_spilled(job, number)
        if stage == "prepare" and not job.workspace(job.preparations[number][0]).scratch.exists():
            return False
        return job.result(stage, number) is not None

    def _source(self, number: int) -> Source:
        if number not in self._sources:
            description = self.job.sources[number]
            assert description is not None
            self._sources[number] = revive(description)
            self._check_unchanged(number)
        return self._sources[number]

    def _check_unchanged(self, number: int) -> None:
        source = self._sources[number]
        if source.files() and planning.stamp(source) != self.job.stamps[number]:
            raise InputError(
                f"{source.name} has changed since the job was planned. Start it again."
            )

    def _previous(self) -> Manifest | None:
        manifest = self.target.manifest()
        if _part_ids(manifest) != self.job.base:
            raise InputError(
                f"{self.job.out} has changed since the job was planned. Plan it again."
            )
        return manifest if self.job.append else None

    def _all_sources(self) -> list[Source]:
        return [self._source(number) for number in range(len(self.job.sizes))]

    @cached_property
    def _resolver(self) -> Resolver:
        job = self.job
        moved = Path.cwd() != Path(job.cwd) and Path(job.cwd).is_dir()
        with contextlib.chdir(job.cwd) if moved else contextlib.nullcontext():
            out = self.target.root if job.append else None
            return resolver_for(self._all_sources(), Options.of(**job.options), out)

    def _layout(self) -> Layout:
        """Whoever comes first lays the part out, and the others wait for it."""
        job = self.job
        with locked(job.work / "layout.lock", None):
            layout = Layout.load(job)
            if layout is None:
                try:
                    layout = lay_out(job, self._resolver, self._all_sources(), self._previous())
                finally:
                    self.__dict__.pop("_resolver", None)
        size = sum(
            s.filesize for s in layout.addition.shardlist if not (job.staged / s.url).exists()
        )
        planning.check_disk([(job.work, size)])
        return layout

    def _complete(self, layout: Layout) -> Manifest:
        job, addition, crcs = self.job, layout.addition, []

        def blocks() -> Any:
            for number in range(len(layout.tasks)):
                result = job.finished("write", number)
                crcs.extend(result["crcs"].tolist())
                yield result["index"]

        (part,) = addition.parts
        index = stage_entries(job, part.id, names.INDEX, blocks())
        parts = (replace(part, files={**part.files, names.INDEX: index}),)
        shards = tuple(
            replace(s, crc32=crc) for s, crc in zip(addition.shardlist, crcs, strict=True)
        )
        if previous := self._previous():
            return replace(
                addition, parts=previous.parts + parts, shardlist=previous.shardlist + shards
            )
        return replace(addition, parts=parts, shardlist=shards)


def _part_ids(manifest: Manifest | None) -> list[str]:
    return [part.id for part in manifest.parts] if manifest else []
