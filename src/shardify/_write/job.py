"""A job: a planned conversion, saved in files so that any process can run any of its tasks.

    OUT/.shardify/job.json      the `Job`
    OUT/.shardify/JOB/*.npy     arrays that tasks read (`save_array`, `growing_arrays`)
    OUT/.shardify/JOB/done/     a result file for each finished task (`save_result`)
    OUT/.shardify/JOB/staged/   finished files that wait to be published
    SPILL/                      the spill, and the scratch files of the prepare pass

SPILL is a folder inside OUT/.shardify, or inside the folder that `--tmp` names.
"""

import contextlib
import json
import os
import threading
import weakref
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardify._core.errors import InputError
from shardify._schema.fields import Field
from shardify._sources.base import Source, Workspace
from shardify._store.storage import MANIFEST
from shardify._write.options import Options
from shardify._write.output_folder import WORK_FOLDER, create_file, flush_folder, write_bytes

PASSES = ("prepare", "encode", "write")
JOB_FILE = "job.json"

HINTS = "hints"
"""A job's array with the likely position of each input row, or -1 if the row is already dropped.

Filters on the matrix can still drop rows, so the real positions are known only after encoding.
"""

_JSON_KEYS = {"fingerprints": "stamps", "row_ranges": "stretches"}
"""The attributes of `Job` that have another name in the job file."""

_VERSION = 2
"""Of the job's files. A job with another one is not carried on."""

_INCOMPLETE = (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile)
_mapped_arrays: "weakref.WeakValueDictionary[Path, np.ndarray]" = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Job:
    """The contents of `job.json`. Sources are numbered in the order of the inputs.

    Attributes:
        out: The output folder.
        spill: The folder for this job's spill.
        name: The name of the job's own folders. No other job has it, so a task that outlives its
            job, as can happen on a cluster, cannot spoil a later job.
        key: The fingerprint of the command, from `fingerprints.of_job`.
        base: The ids of the parts that were in the output folder when the job was planned.
        options: The conversion's options. Of the group `run`, only `append` is saved.
        skipped: Why each input that `--skip-bad` left out could not be read.
        sources: What reopens each source, or None for one that only the planning process has.
        fingerprints: The fingerprint of each source's files when the job was planned.
        sizes: The number of samples in each source.
        maps: For each source and sparse field, the N of the array `map-N` with its column map.
        fields: The fields of the shard set.
        width: The number of genes, or 0 if the samples are not cells.
        memory: The bytes that one task may use.
        jobs: The number of tasks that one process runs at once.
        preparations: For each prepare task, its source and its number among that source's tasks.
        row_ranges: For each encode task, the `(source, start, stop)` ranges that it encodes.
        in_place_key: Only for a job that replaces one of its inputs: the fingerprint of the command
            without that input, which still matches once the job is published.
        manifest: The text of the manifest to publish. It is None until every task has finished.
    """

    out: str
    spill: str
    name: str
    key: str
    base: list[str]
    options: Options
    skipped: dict[str, str]
    sources: list[dict[str, Any] | None]
    fingerprints: list[str]
    sizes: list[int]
    maps: list[dict[str, int]]
    fields: tuple[Field, ...]
    width: int
    memory: int
    jobs: int
    preparations: list[tuple[int, int]]
    row_ranges: list[list[tuple[int, int, int]]]
    in_place_key: str | None = None
    manifest: str | None = None

    @property
    def work(self) -> Path:
        return Path(self.out) / WORK_FOLDER / self.name

    @property
    def staged(self) -> Path:
        """The folder where finished files wait, under the relative paths that they will have."""
        return self.work / "staged"

    @property
    def scratch(self) -> Path:
        """The folder for temporary files without a name: that of `--tmp`, or else OUT/.shardify."""
        return Path(self.spill).parent.parent

    def workspace(self, source: int) -> Workspace:
        """Return what a source may use while reading: half a task's memory, and a folder."""
        return Workspace(self.memory // 2, Path(self.spill) / f"source-{source}")

    def is_published(self) -> bool:
        """Whether the output folder's manifest is already the one that this job makes."""
        path = Path(self.out) / MANIFEST
        return bool(self.manifest and path.exists() and path.read_bytes() == self.manifest.encode())

    def save(self) -> None:
        content = {_JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}
        content |= {"options": self.options.for_job(), "append": self.options.run.append}
        content["version"] = _VERSION
        write_bytes(self.work.parent / JOB_FILE, json.dumps(content).encode())
        flush_folder(self.work.parent)

    @classmethod
    def load(cls, out: Path) -> "Job | None":
        """Return the job in `out`, or None if it has none or was copied from another folder."""
        try:
            content = json.loads((out / WORK_FOLDER / JOB_FILE).read_bytes())
            if content.pop("version") != _VERSION:
                return None
            content["fields"] = tuple(map(Field.from_json, content["fields"]))
            inherited_files = tuple(content["options"].pop("inherited_files", ()))
            inherits_splits = content["options"].pop("inherits_splits", False)
            options = Options.of(**content["options"], append=content.pop("append"))
            content["options"] = replace(
                options, inherited_files=inherited_files, inherits_splits=inherits_splits
            )
            renamed = {name: content.pop(key) for name, key in _JSON_KEYS.items()}
            job = cls(**content, **renamed)
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
            return None
        return job if job.out == str(out) else None

    def save_array(self, name: str, array: np.ndarray) -> None:
        with create_file(self.work / f"{name}.npy") as stream:
            np.save(stream, array, allow_pickle=False)

    def load_array(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        """Read only `rows` of a saved array."""
        return np.array(np.load(self.work / f"{name}.npy", mmap_mode="r")[rows])

    def map_array(self, name: str) -> np.ndarray:
        """Map a saved array, for reads all over it. The threads of a process share one mapping."""
        path = self.work / f"{name}.npy"
        return _mapped_arrays.setdefault(path, np.load(path, mmap_mode="r"))

    @contextlib.contextmanager
    def growing_arrays(self) -> Iterator[Callable[[str, np.ndarray], int]]:
        """Yield `save(name, block)`, which adds to an array and returns its length before that."""
        arrays: dict[str, _GrowingArray] = {}
        with contextlib.ExitStack() as stack:

            def save(name: str, block: np.ndarray) -> int:
                if name not in arrays:
                    stream = stack.enter_context(create_file(self.work / f"{name}.npy"))
                    arrays[name] = _GrowingArray(stream, block.dtype)
                return arrays[name].append(block)

            yield save

    def result_path(self, pass_name: str, task: int) -> Path:
        # A prepare task's result lies beside its scratch files, so that wiping --tmp removes both.
        folder = Path(self.spill) if pass_name == "prepare" else self.work
        return folder / "done" / f"{pass_name}-{task}.npz"

    def save_result(self, pass_name: str, task: int, **arrays: np.ndarray) -> None:
        """Mark a task as finished, and save the arrays that later steps need from it."""
        with self.result_writer(pass_name, task) as save:
            for name, array in arrays.items():
                save(name, array)

    @contextlib.contextmanager
    def result_writer(self, pass_name: str, task: int) -> Iterator[Callable[[str, Any], None]]:
        """`save_result`, for one array at a time. The task is finished once the block ends."""
        with (
            create_file(self.result_path(pass_name, task), durable=False) as stream,
            zipfile.ZipFile(stream, "w") as archive,
        ):

            def save(name: str, array: np.ndarray) -> None:
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)

            yield save

    def has_result(self, pass_name: str, task: int) -> bool:
        """False if a task's result is missing, or a power cut left it incomplete."""
        try:
            for _ in self.result_arrays(pass_name, task):
                pass
        except UnfinishedTask:
            return False
        return True

    def require_result(self, pass_name: str, task: int) -> dict[str, np.ndarray]:
        return dict(self.result_arrays(pass_name, task))

    def result_arrays(self, pass_name: str, task: int) -> Iterator[tuple[str, np.ndarray]]:
        """Read a task's result one array at a time."""
        try:
            with self.result_path(pass_name, task).open("rb") as stream, np.load(stream) as arrays:
                yield from arrays.items()
        except _INCOMPLETE:
            raise UnfinishedTask(
                f"Task {task} of the {pass_name} pass in {self.out} has not finished. "
                f"Run `shardify task {self.out} {pass_name}` first."
            ) from None


class _GrowingArray:
    """An npy file of one axis. NumPy pads its header, so that the length can grow in place."""

    def __init__(self, stream: BinaryIO, dtype: np.dtype) -> None:
        self._stream, self._dtype, self._length = stream, dtype, 0
        self._write_header()

    def append(self, block: np.ndarray) -> int:
        self._stream.write(np.ascontiguousarray(block, self._dtype).view(np.uint8).data)
        self._length += len(block)
        self._write_header()
        return self._length - len(block)

    def _write_header(self) -> None:
        descr = np.lib.format.dtype_to_descr(self._dtype)
        self._stream.seek(0)
        header = {"descr": descr, "fortran_order": False, "shape": (self._length,)}
        np.lib.format.write_array_header_1_0(self._stream, header)
        self._stream.seek(0, os.SEEK_END)


class UnfinishedTask(InputError):
    """A step needs the result of a task that has not finished."""


class Stopped(Exception):
    """Ends a task early, because another task has failed or the user has interrupted."""


@dataclass
class Task:
    """One piece of a pass. `sources` holds the sources that it reads, by their numbers."""

    job: Job
    pass_name: str
    number: int
    sources: Mapping[int, Source]
    stop: threading.Event | None = None

    def raise_if_stopped(self) -> None:
        if self.stop and self.stop.is_set():
            raise Stopped


def edges_of(sizes: Sequence[int]) -> np.ndarray:
    """Return where consecutive items start, and then their end: [3, 2] gives [0, 3, 5]."""
    return np.cumsum([0, *sizes], dtype=np.int64)
