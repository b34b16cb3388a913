"""The steps of a conversion. One process can take them all, or many can share them.

Tasks write only into the job's own folders. Once all have finished, the job is *sealed*: its file
is saved again with the manifest to come. From then on no task runs, and what is left (publish,
then tidy up) can be repeated from any point.
"""

import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardify._core.errors import DamageError, InputError
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.discover import revive
from shardify._store import manifest as names
from shardify._store.manifest import Manifest
from shardify._write import disk, fingerprints
from shardify._write.executors import run_tasks
from shardify._write.files import locked
from shardify._write.job import JOB_FILE, Job, Task
from shardify._write.layout import lay_out
from shardify._write.options import Options
from shardify._write.settings import resolver_for
from shardify._write.spill import is_spilled
from shardify._write.staging import stage_entries
from shardify._write.target import OutputFolder, part_ids
from shardify._write.tars import TarLayout

_WORTH_KEEPING_SECONDS = 60


class Conversion:
    """A job in a folder that the caller holds. Sources and resolver are rebuilt if not given."""

    def __init__(
        self,
        target: OutputFolder,
        job: Job,
        sources: Sequence[Source] = (),
        resolver: Resolver | None = None,
    ) -> None:
        self.target = target
        self.job = job
        self._sources = dict(enumerate(sources))
        self._resolver = resolver

    @classmethod
    def reopen(cls, target: OutputFolder) -> "Conversion":
        job = Job.load(target.root)
        if job is None:
            done = (target.root / names.NAME).exists()
            remedy = "Its shard set is finished" if done else "Run `shardify plan` first"
            raise InputError(f"{target.root} has no planned job. {remedy}.")
        return cls(target, job)

    def is_published(self) -> bool:
        """Whether the folder's manifest is already the one that this job makes."""
        path = self.target.root / names.NAME
        sealed = self.job.manifest
        return sealed is not None and path.exists() and path.read_bytes() == sealed.encode()

    def run(
        self,
        stage: str,
        executor: Executor | None,
        threads: int,
        quiet: bool,
        share: slice = slice(None),
    ) -> None:
        """Run the unfinished tasks of a pass, or of a share of it.

        The write pass lays the part out if need be. The stage `layout` does only that.
        """
        job, layout = self.job, None
        if job.manifest:
            return
        if stage == "layout":
            self._layout()
            return
        if stage == "prepare":
            sources = [[source] for source, _ in job.preparations]
        elif stage == "encode":
            sources = [[source for source, _, _ in stretches] for stretches in job.stretches]
            for number in range(len(job.preparations)):
                job.finished("prepare", number)
        else:
            layout = self._layout()
            sources = [[] for _ in layout.tasks]
        tasks = [
            Task(job, stage, number, {source: self._source(source) for source in sources[number]})
            for number in range(len(sources))[share]
            if not self._is_done(stage, number, layout)
        ]
        run_tasks(tasks, executor, threads, quiet)
        try:
            for source in {source for task in tasks for source in task.sources}:
                self._check_unchanged(source)
        except InputError:
            # What they read is in doubt, even if the input is put back later.
            for task in tasks:
                job.result_path(stage, task.number).unlink(missing_ok=True)
            raise

    def finish(self) -> None:
        """Write the index, publish the part, and remove all traces of the work."""
        previous = None if self.is_published() else self._previous()
        if (sealed := self.job.manifest) is None:
            sealed = self._complete(previous).to_bytes().decode()
            self.job = replace(self.job, manifest=sealed)
            self.job.save()
        try:
            self.target.publish(names.parse(sealed.encode(), names.NAME), self.job.staged)
        except DamageError:
            self.discard()
            raise
        self.discard()

    def discard(self) -> None:
        """Remove the job. A published one goes last, so that the same command can still end it."""
        if not self.is_published():
            (self.target.work / JOB_FILE).unlink(missing_ok=True)
        spills = Path(self.job.spill).parent
        if spills.name == disk.spill_name(self.target):
            shutil.rmtree(spills, ignore_errors=True)
        self.target.clear_work(last=JOB_FILE)

    def is_worth_keeping(self) -> bool:
        """After bad input: a read may have failed by chance, and long work should outlive that."""
        planned = (self.target.work / JOB_FILE).stat().st_mtime
        return time.time() - planned > _WORTH_KEEPING_SECONDS

    def _is_done(self, stage: str, number: int, layout: TarLayout | None) -> bool:
        if stage == "encode":
            return is_spilled(self.job, number)
        shards = layout.addition.shardlist[slice(*layout.tasks[number])] if layout else ()
        staged = all((self.job.staged / shard.url).exists() for shard in shards)
        return staged and self.job.result(stage, number) is not None

    def _source(self, number: int) -> Source:
        if number not in self._sources:
            description = self.job.sources[number]
            if description is None:
                raise InputError(
                    f"An input of the job in {self.job.out} exists only in the program that "
                    "planned it. Run that program again."
                )
            self._sources[number] = revive(description)
            self._check_unchanged(number)
        return self._sources[number]

    def _check_unchanged(self, number: int) -> None:
        source = self._sources[number]
        if not fingerprints.still_holds(self.job.stamps[number], source):
            raise _changed(source.name)

    def _previous(self) -> Manifest | None:
        """The manifest to append to, if any."""
        manifest = self.target.manifest()
        if part_ids(manifest) != self.job.base:
            raise _changed(self.job.out)
        return manifest if self.job.append else None

    def _layout(self) -> TarLayout:
        """Whoever comes first lays the part out, and the others wait for it."""
        job = self.job
        with locked(job.work / "layout.lock", None):
            layout = TarLayout.load(job) or self._lay_out()
        missing = [s for s in layout.addition.shardlist if not (job.staged / s.url).exists()]
        disk.check([(job.work, sum(shard.filesize for shard in missing))])
        return layout

    def _lay_out(self) -> TarLayout:
        job, previous = self.job, self._previous()
        sources = [self._source(number) for number in range(len(job.sizes))]
        # It holds all of obs, which the write pass has no room for.
        resolver, self._resolver = self._resolver, None
        if resolver is None:
            options = Options.of(**job.options, append=job.append)
            if fingerprints.of_job(sources, job.stamps, options) != job.key:
                raise _changed("A file that an option names, or shardify's version,")
            resolver = resolver_for(sources, options, self.target.root if job.append else None)
        return lay_out(job, resolver, sources, previous)

    def _complete(self, previous: Manifest | None) -> Manifest:
        """Stage the index, and give the manifest of the whole shard set."""
        job, layout, crcs = self.job, TarLayout.load(self.job), list[int]()
        if layout is None:
            raise InputError(f"The write pass has not run. Run `shardify task {job.out} write`.")

        def blocks() -> Iterator[np.ndarray]:
            for number in range(len(layout.tasks)):
                result = job.finished("write", number)
                crcs.extend(result["crcs"].tolist())
                yield result["index"]

        addition = layout.addition
        (part,) = addition.parts
        index = stage_entries(job, part.id, names.INDEX, blocks())
        part = replace(part, files={**part.files, names.INDEX: index})
        shards = [replace(s, crc32=crc) for s, crc in zip(addition.shardlist, crcs, strict=True)]
        old_parts, old_shards = (previous.parts, previous.shardlist) if previous else ((), ())
        return replace(addition, parts=(*old_parts, part), shardlist=(*old_shards, *shards))


def _changed(what: str) -> InputError:
    return InputError(f"{what} has changed since the job was planned. Start it again.")
