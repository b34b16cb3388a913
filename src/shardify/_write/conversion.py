"""Carrying out a planned job: run its passes, and publish the result.

One process can take all the steps, or many can share them. Tasks write only into the job's own
folders. Once all have finished, the job file is saved again with the new manifest in it. From then
on no task runs, and the remaining steps (publish, then tidy up) can be repeated from any point.
"""

import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardify._core import urls
from shardify._core.errors import DamageError, InputError, ShardifyError
from shardify._core.heap import release_freed_memory
from shardify._resolve.resolver import Resolver
from shardify._sources.base import Source
from shardify._sources.discover import revive
from shardify._store import manifest as manifests
from shardify._store.manifest import Manifest
from shardify._store.storage import MANIFEST
from shardify._write import fingerprints, resources
from shardify._write.job import JOB_FILE, PASSES, Job, Task
from shardify._write.layout.part import lay_out, stage_entries
from shardify._write.output_folder import OutputFolder, file_lock, part_ids
from shardify._write.passes.encode import is_encoded
from shardify._write.passes.executors import run_tasks
from shardify._write.passes.write import TarLayout
from shardify._write.preflight import make_resolver
from shardify._write.private_paths import without_folders

_KEEP_JOB_AFTER_SECONDS = 60


class Conversion:
    """A job in an output folder whose lock the caller holds.

    The process that planned the job passes its sources and its resolver. Any other process
    rebuilds them from the job when it needs them.
    """

    def __init__(
        self,
        output: OutputFolder,
        job: Job,
        sources: Sequence[Source] = (),
        resolver: Resolver | None = None,
    ) -> None:
        self.job = job
        self._output = output
        self._sources = dict(enumerate(sources))
        self._resolver = resolver

    @classmethod
    def reopen(cls, output: OutputFolder) -> "Conversion":
        job = Job.load(output.root)
        if job is None:
            done = (output.root / MANIFEST).exists()
            remedy = "Its shard set is finished" if done else "Run `shardify plan` first"
            raise InputError(f"{output.root} has no planned job. {remedy}.")
        return cls(output, job)

    def run_all_passes(self, executor: Executor | None, threads: int, quiet: bool) -> None:
        try:
            for pass_name in PASSES:
                self.run_pass(pass_name, executor, threads, quiet)
        except InputError:
            # Bad input should leave nothing behind. But a read can also fail by chance, so a job
            # that has run for long is kept, for the same command to carry on.
            planned_at = (self._output.work / JOB_FILE).stat().st_mtime
            if time.time() - planned_at <= _KEEP_JOB_AFTER_SECONDS:
                self.discard()
            raise

    def run_pass(
        self,
        pass_name: str,
        executor: Executor | None,
        threads: int,
        quiet: bool,
        subset: slice = slice(None),
    ) -> None:
        """Run the unfinished tasks of a pass, or of the `subset` of its tasks.

        The write pass first lays the part out, if need be. The name `layout` does only that.
        """
        job, layout = self.job, None
        if job.manifest:
            return
        if pass_name == "layout":
            self._layout()
            return
        if pass_name == "prepare":
            task_sources = [[source] for source, _ in job.preparations]
        elif pass_name == "encode":
            for number in range(len(job.preparations)):
                job.require_result("prepare", number)
            task_sources = [[source for source, _, _ in ranges] for ranges in job.row_ranges]
        else:
            layout = self._layout()
            task_sources = [[] for _ in layout.tasks]
        tasks = [
            Task(job, pass_name, number, {s: self._source(s) for s in task_sources[number]})
            for number in range(len(task_sources))[subset]
            if not self._is_done(pass_name, number, layout)
        ]
        release_freed_memory(sum(job.sizes))
        run_tasks(tasks, executor, threads, quiet)
        urls.refresh()
        try:
            for source in {source for task in tasks for source in task.sources}:
                self._check_unchanged(source)
        except InputError:
            # These tasks may have read the changed file, so they must run again even if the
            # change is undone.
            for task in tasks:
                job.result_path(pass_name, task.number).unlink(missing_ok=True)
            raise

    def finish(self) -> None:
        """Write the index, publish the part, and remove the job."""
        previous = None if self.job.is_published() else self._manifest_to_append_to()
        if (text := self.job.manifest) is None:
            text = without_folders(self._final_manifest(previous)).to_bytes().decode()
            self.job = replace(self.job, manifest=text)
            self.job.save()
        try:
            self._output.publish(manifests.parse(text.encode(), MANIFEST), self.job.staged)
        except DamageError:
            self.discard()
            raise
        self.discard()

    def discard(self) -> None:
        """Remove the job, its spill and its other files."""
        # An unpublished job's file goes first, so that nobody resumes a half-removed job. A
        # published job's file goes last, so that the same command can still finish tidying up.
        if not self.job.is_published():
            (self._output.work / JOB_FILE).unlink(missing_ok=True)
        spill_root = Path(self.job.spill).parent
        if spill_root.name == resources.spill_root_name(self._output):
            shutil.rmtree(spill_root, ignore_errors=True)
        self._output.clear_work(last=JOB_FILE)

    def _is_done(self, pass_name: str, number: int, layout: TarLayout | None) -> bool:
        if pass_name == "encode":
            return is_encoded(self.job, number)
        shards = layout.addition.shardlist[slice(*layout.tasks[number])] if layout else ()
        staged = all((self.job.staged / shard.url).exists() for shard in shards)
        return staged and self.job.has_result(pass_name, number)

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
        if not fingerprints.is_unchanged(source, self.job.fingerprints[number]):
            raise _changed_error(source.name)

    def _manifest_to_append_to(self) -> Manifest | None:
        """Return None unless the job appends. Raise if the folder's shard set has changed."""
        manifest = self._output.manifest()
        if part_ids(manifest) != self.job.base:
            raise _changed_error(self.job.out)
        return manifest if self.job.options.run.append else None

    def _layout(self) -> TarLayout:
        """Return the layout. The first process that needs it makes it, and the others wait."""
        job = self.job
        with file_lock(job.work / "layout.lock"):
            layout = TarLayout.load(job) or self._make_layout()
        missing = [s for s in layout.addition.shardlist if not (job.staged / s.url).exists()]
        resources.check_free_space([(job.work, sum(shard.filesize for shard in missing))])
        return layout

    def _make_layout(self) -> TarLayout:
        job, previous = self.job, self._manifest_to_append_to()
        sources = [self._source(number) for number in range(len(job.sizes))]
        # The resolver has arrays with an item for every row. The write pass does without them.
        resolver, self._resolver = self._resolver, None
        if resolver is None:
            if fingerprints.of_job(sources, job.fingerprints, job.options) != job.key:
                raise _changed_error("A file that an option names, or shardify's version,")
            resolver = make_resolver(sources, job.options, self._output, job.scratch)
        return lay_out(job, resolver, sources, previous)

    def _final_manifest(self, previous: Manifest | None) -> Manifest:
        """Stage the new part's index, and return the manifest of the whole shard set."""
        job, layout, crcs = self.job, TarLayout.load(self.job), list[int]()
        if layout is None:
            raise InputError(f"The write pass has not run. Run `shardify task {job.out} write`.")

        def index_blocks() -> Iterator[np.ndarray]:
            """Read one task's result at a time, and collect its tars' checksums on the way."""
            for number in range(len(layout.tasks)):
                result = job.require_result("write", number)
                crcs.extend(result["crcs"].tolist())
                yield result["index"]

        addition = layout.addition
        (part,) = addition.parts
        index = stage_entries(job, part.id, manifests.INDEX, index_blocks())
        part = replace(part, files={**part.files, manifests.INDEX: index})
        shards = [replace(s, crc32=crc) for s, crc in zip(addition.shardlist, crcs, strict=True)]
        old_parts, old_shards = (previous.parts, previous.shardlist) if previous else ((), ())
        return replace(addition, parts=(*old_parts, part), shardlist=(*old_shards, *shards))


def tidy_published_job(output: OutputFolder) -> None:
    """Before another command writes, clear away a job that was stopped after it had published.

    A job that replaced its own input is an error instead. Its user may think that it failed, and
    without the job, running its command again would apply the options twice.
    """
    job = Job.load(output.root)
    if job is None or not job.is_published():
        return
    if job.in_place_key:
        raise ShardifyError(
            f"A conversion of {job.out} in place was stopped after it had replaced the shard set, "
            f"so its options are applied. Run `shardify finish {shlex.quote(job.out)}` to delete "
            "the old files, and then this command if you still need it."
        )
    Conversion(output, job).discard()


def _changed_error(what: str) -> InputError:
    return InputError(f"{what} has changed since the job was planned. Start the conversion again.")
