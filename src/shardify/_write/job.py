"""A conversion, written down so that any process can run any of its tasks."""

import json
import threading
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from shardify._core.errors import InputError
from shardify._schema.fields import Field
from shardify._sources.base import Source, Workspace
from shardify._write.files import flush_folder, replacing, write_bytes
from shardify._write.target import WORK

PASSES = ("prepare", "encode", "write")
JOB_FILE = "job.json"


@dataclass(frozen=True)
class Job:
    """The contents of `job.json`.

    Attributes:
        name: Of its own folders. No other job has it, so a task that outlives its job, as on a
            cluster, spoils nothing.
        key: A hash of the inputs' stamps, and of the options that bear on the bytes.
        base: The parts that were in the folder when the job was planned.
        sources: What reopens each source, or None where only this process has it.
        stamps: For each source, what `stamps.of_source` gave when the job was planned.
        maps: For each source, the number of each sparse field's column map.
        memory: Bytes for one task.
        preparations: `(source, number)` for each task of the first pass.
        stretches: For each task of the second, the `(source, start, stop)` that it encodes.
        manifest: The text of the manifest to publish, once every task has finished.
    """

    out: str
    spill: str
    name: str
    key: str
    base: list[str]
    options: dict[str, Any]
    append: bool
    skipped: dict[str, str]
    sources: list[dict[str, Any] | None]
    stamps: list[str]
    sizes: list[int]
    maps: list[dict[str, int]]
    fields: tuple[Field, ...]
    width: int
    memory: int
    jobs: int
    preparations: list[tuple[int, int]]
    stretches: list[list[tuple[int, int, int]]]
    manifest: str | None = None

    @property
    def work(self) -> Path:
        return Path(self.out) / WORK / self.name

    @property
    def staged(self) -> Path:
        """Finished files wait here, under the paths that they will have."""
        return self.work / "staged"

    def workspace(self, source: int) -> Workspace:
        """Reading gets half of a task's memory."""
        return Workspace(self.memory // 2, Path(self.spill) / f"source-{source}")

    def save(self) -> None:
        write_bytes(self.work.parent / JOB_FILE, json.dumps(asdict(self)).encode(), durable=True)
        flush_folder(self.work.parent)

    @classmethod
    def load(cls, out: Path) -> "Job | None":
        """None unless there is a job that was planned in this very folder."""
        try:
            content = json.loads((out / WORK / JOB_FILE).read_bytes())
            job = cls(**content | {"fields": tuple(map(Field.from_json, content["fields"]))})
        except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError):
            return None
        return job if job.out == str(out) else None

    def save_array(self, name: str, array: np.ndarray) -> None:
        with replacing(self.work / f"{name}.npy", durable=True) as stream:
            np.save(stream, array, allow_pickle=False)

    def array(self, name: str, rows: slice = slice(None)) -> np.ndarray:
        return np.array(np.load(self.work / f"{name}.npy", mmap_mode="r")[rows])

    def result_path(self, stage: str, task: int) -> Path:
        # What `prepare` writes may be wiped with the spill, and then its record must go too.
        folder = Path(self.spill) if stage == "prepare" else self.work
        return folder / "done" / f"{stage}-{task}.npz"

    def record(self, stage: str, task: int, **arrays: np.ndarray) -> None:
        """Mark a task as finished."""
        with replacing(self.result_path(stage, task)) as stream:
            np.savez(stream, **arrays)  # type: ignore[arg-type]

    def result(self, stage: str, task: int) -> dict[str, np.ndarray] | None:
        """None if the task is not finished, or if a power cut has torn its record."""
        try:
            with self.result_path(stage, task).open("rb") as stream, np.load(stream) as arrays:
                return dict(arrays)
        except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
            return None

    def finished(self, stage: str, task: int) -> dict[str, np.ndarray]:
        result = self.result(stage, task)
        if result is None:
            raise InputError(
                f"Task {task} of the {stage} pass in {self.out} has not finished. "
                f"Run `shardify task {self.out} {stage}` first."
            )
        return result


class Stopped(Exception):
    """Another task has failed, or the user has interrupted."""


@dataclass
class Task:
    """One repeatable piece of a pass."""

    job: Job
    stage: str
    number: int
    sources: Mapping[int, Source]
    stop: threading.Event | None = field(default=None, compare=False)

    def check(self) -> None:
        if self.stop and self.stop.is_set():
            raise Stopped


def first_rows(sizes: Sequence[int]) -> np.ndarray:
    """The input row at which each source starts, and the number of all rows."""
    return np.cumsum([0, *sizes], dtype=np.int64)
