"""The `sessions` format: recordings, in which each trial is a sample and each signal a field.

A session is one HDF5 file, with a group for each signal and a dataset for each trial, such as
`neural/trial_0000`. Its path, usually `lab/expt/animal/session/data.hdf5`, gives its class.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note, warn
from shardify._core.options import pairs
from shardify._core.system_errors import raise_if_temporary
from shardify._core.units import by_number, counted
from shardify._core.urls import as_path
from shardify._schema.fields import Field, merge_fields
from shardify._sources import folders
from shardify._sources.base import Block, Source, Workspace
from shardify._sources.hdf5.files import files_behind, open_checked
from shardify._sources.options import ReadOptions
from shardify._sources.read_errors import reading
from shardify._sources.records.common import PathSource, Record, blocks, constant, field_name
from shardify._sources.records.signals import Trials, open_joined, trials_of

_SUFFIXES = (".hdf5", ".h5")
_USUAL_NAME = "data.hdf5"
_LEVELS = ("lab", "expt", "animal", "session_name")


@dataclass(frozen=True)
class SessionSource(PathSource):
    """One session.

    Attributes:
        parts: The last folders of its path. Joined by slashes, they are its class.
        trials: The numbers of its trials, ascending.
        signals: For each signal its dtype, its shape, and whether some trials lack it.
        joins: The file of each signal that --join asks for, or None if this session lacks it.
        ignored: The names at the top of the file that are not signals.
        size: The bytes of all its arrays.
        linked: The other files that hold its trials, through HDF5's links.
    """

    parts: Sequence[str]
    trials: Sequence[int]
    signals: Mapping[str, tuple[str, Sequence[int | None], bool]]
    joins: Mapping[str, str | None]
    allow_pickle: bool
    ignored: Sequence[str]
    size: int
    linked: Sequence[str] = ()

    @property
    def session(self) -> str:
        return "/".join(self.parts)

    def fields(self) -> list[Field]:
        return [
            Field(field_name(k), "ragged" if shape else "array", dtype, tuple(shape), optional=gaps)
            for k, (dtype, shape, gaps) in self.signals.items()
        ]

    def obs(self) -> pd.DataFrame:
        depth = min(len(_LEVELS), len(self.parts))
        levels = dict(zip(_LEVELS[-depth:], self.parts[-depth:], strict=False))
        texts = {"session": self.session, **levels}
        columns = {name: constant(text, len(self.trials)) for name, text in texts.items()}
        names = [f"{self.session}:{trial}" for trial in self.trials]
        return pd.DataFrame({**columns, "trial": np.array(self.trials, np.int64)}, index=names)

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        with self.opened() as signals:
            trials = (self._read_trial(signals, trial) for trial in self.trials[start:stop])
            yield from blocks(trials, workspace)

    @contextmanager
    def opened(self) -> Iterator[dict[str, Trials]]:
        """Open the session and its joined files, and yield the trials of each signal."""
        with open_checked(self.path) as file, ExitStack() as stack:
            signals = _signals(file)
            for signal, path in self.joins.items():
                if path:
                    joined = open_joined(path, signal, self.trials, self.allow_pickle)
                    signals[signal] = stack.enter_context(joined)
            yield signals

    def _read_trial(self, signals: Mapping[str, Trials], trial: int) -> Record:
        record = {}
        for signal, (dtype, _, _) in self.signals.items():
            with reading(f"Trial {trial} of {signal!r} in {self.joins.get(signal) or self.path}"):
                # An empty array means that a trial lacks a signal.
                if trial in signals[signal] and (values := signals[signal][trial]).size:
                    record[field_name(signal)] = np.asarray(values[()], dtype, order="C")
        return record

    def default_label(self) -> tuple[str, ...]:
        return ("session",)

    def files(self) -> list[Path]:
        return [as_path(path) for path in (self.path, *self.joins.values()) if path]

    def nbytes(self) -> int:
        return self.size


SOURCES = (SessionSource,)


def recognises(path: Path) -> bool:
    files = islice(folders.walk(path), 5000) if path.is_dir() else [path]
    for file in islice((file for file in files if file.name.lower().endswith(_SUFFIXES)), 20):
        try:
            with open_checked(file) as opened:
                if file.name == _USUAL_NAME or _signals(opened):
                    return True
        except InputError as error:
            raise_if_temporary(error, file)
            if file.name == _USUAL_NAME:
                return True
    return False


def open_sources(path: Path, options: ReadOptions, bad: folders.OnBadFile) -> list[Source]:
    files = folders.find(path, _SUFFIXES)
    if path.is_dir():
        patterns = pairs(options.join).values()
        files = [file for file in files if not any(file.match(p) for p in patterns)]
        session_folders = {file.parent for file in files if file.name == _USUAL_NAME}
        others = {
            f for f in files if f.name != _USUAL_NAME and not session_folders.isdisjoint(f.parents)
        }
        if others:
            note(
                f"HDF5 files beside a {_USUAL_NAME} are left out unless --join names them: "
                f"{listing(sorted(map(str, others)), 3)}."
            )
        files = [file for file in files if file not in others]
    return folders.open_each(files, lambda file: _open(file, path, options), bad)


def review(sources: Sequence[Source]) -> None:
    """Refuse sessions that share a name, and report once what was left out or not found."""
    own = [source for source in sources if isinstance(source, SessionSource)]
    for session, count in Counter(source.session for source in own).items():
        if count > 1:
            raise InputError(
                f"{listing(s.name for s in own if s.session == session)} would all be the session "
                f"{session!r}. Give the folder above them as the input."
            )
    if ignored := sorted({name for source in own for name in source.ignored}):
        note(f"Only groups of trials are read from the sessions. Left out: {listing(ignored)}.")
    for signal in dict.fromkeys(signal for source in own for signal in source.joins):
        lacking = [source.session for source in own if not source.joins.get(signal)]
        if len(lacking) == len(own):
            raise InputError(
                f"--join {signal}: no session has that file. Its path starts at each session's "
                f"folder, such as {as_path(own[0].path).parent}, and may hold a *."
            )
        if lacking:
            count, have = len(lacking), by_number(len(lacking), "has", "have")
            warn(f"{counted(count, 'session')} {have} no file for {signal!r}: {listing(lacking)}.")


def _signals(file: Any) -> dict[str, Trials]:
    return {name: trials for name in file if (trials := trials_of(file[name]))}


def _parts(file: Path, given: Path) -> list[str]:
    """Return the last four parts of a session's path, or all those below `given` if more.

    Taking four gives a session the same name whichever folder above it is the input.
    """
    place = file.parent if file.stem == "data" else file.with_suffix("")
    below = len(place.parts) - len(given.parts)
    return list(place.absolute().parts[1:][-max(len(_LEVELS), below) :])


def _open(file: Path, given: Path, options: ReadOptions) -> Source:
    with open_checked(file) as opened:
        signals = _signals(opened)
        ignored = [name for name in opened if name not in signals]
    if not signals:
        raise InputError(
            f"{file} has no group of trials, such as neural/trial_0000. It holds: "
            f"{listing(ignored) or 'nothing'}."
        )
    joins = {signal: _joined_file(file, name) for signal, name in pairs(options.join).items()}
    if both := [signal for signal in joins if signal in signals]:
        raise InputError(f"{file} already has the signal {both[0]!r}. Join it by another name.")
    source = SessionSource(
        path=str(file.absolute()),
        title=folders.source_name(file, given),
        parts=_parts(file, given),
        trials=sorted(set[int]().union(*signals.values())),
        signals={},
        joins=joins,
        allow_pickle=options.allow_pickle,
        ignored=ignored,
        size=0,
    )
    return _with_signals(source, check=options.skip_bad)


def _joined_file(file: Path, pattern: str) -> str | None:
    """Return the one file that a --join pattern matches beside a session, or None."""
    if Path(pattern).is_absolute():
        raise InputError(f"--join's {pattern} must be a path from each session's folder.")
    found = sorted(file.parent.glob(pattern))
    if len(found) > 1:
        raise InputError(f"--join's {pattern} matches {listing(map(str, found))}. Name one.")
    return str(found[0].absolute()) if found else None


def _with_signals(source: SessionSource, *, check: bool) -> SessionSource:
    """Fill in `signals`, `size` and `linked`. With `check`, also read every trial."""
    described, size, linked = {}, 0, set()
    with source.opened() as signals:
        for signal, trials in signals.items():
            kinds: dict[Field, str] = {}
            present = 0
            for trial, values in trials.items():
                if not isinstance(values, np.ndarray):
                    linked |= files_behind(values)
                if values.size:
                    # The first axis is time, even where all trials happen to be equally long.
                    shape = (None, *values.shape[1:]) if values.shape else ()
                    field = Field(field_name(signal), "array", values.dtype.name, shape)
                    kinds.setdefault(field, f"trial {trial} of {source.name}")
                    present, size = present + 1, size + values.nbytes
            if kinds:
                (merged,) = merge_fields((where, [field]) for field, where in kinds.items())
                described[signal] = (merged.dtype, merged.shape, present < len(source.trials))
        source = replace(
            source, signals=described, size=size, linked=sorted(linked - {source.path})
        )
        for trial in source.trials if check else ():
            source._read_trial(signals, trial)
    return source
