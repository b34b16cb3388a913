"""Finding a signal's array for each trial, in a session's file or in one that --join adds."""

import pickle
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import h5py
import numpy as np

from shardify._core.errors import InputError, listing, suggest
from shardify._core.units import counted
from shardify._core.urls import as_path
from shardify._sources.hdf5.files import load_filters, open_checked
from shardify._sources.records.npy import open_npz

_TRIAL = re.compile(r"[^0-9]*([0-9]{1,18})")

Trials = Mapping[int, Any]
"""One signal: an array or an HDF5 dataset for each trial number."""


class _Datasets(Mapping[int, Any]):
    """A group's trials. A dataset is opened only on request, as each open one caches chunks."""

    def __init__(self, group: h5py.Group, names: Mapping[int, str]) -> None:
        self._group, self._names = group, names

    def __getitem__(self, trial: int) -> h5py.Dataset:
        dataset = self._group[self._names[trial]]
        load_filters(dataset)
        return dataset

    def __contains__(self, trial: object) -> bool:
        return trial in self._names

    def __iter__(self) -> Iterator[int]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def trials_of(group: Any) -> Trials | None:
    """Return a group's trials, or None unless it holds only datasets named like `trial_7`."""
    if not isinstance(group, h5py.Group):
        return None
    names = _numbered(list(group), f"{group.file.filename}: {group.name!r}")
    if names and all(group.get(name, getclass=True) is h5py.Dataset for name in names.values()):
        return _Datasets(group, names)
    return None


def _numbered(names: Sequence[str], where: str) -> dict[int, str]:
    """Return the names by the number that ends each, or nothing if one has no such number."""
    matches = [match for name in names if (match := _TRIAL.fullmatch(str(name)))]
    if len(matches) < len(names):
        return {}
    numbered: dict[int, str] = {}
    for match in matches:
        if (first := numbered.setdefault(int(match[1]), match[0])) != match[0]:
            raise InputError(f"{where} has {first!r} and {match[0]!r} for one trial. Remove one.")
    return numbered


@contextmanager
def open_joined(
    path: str, signal: str, trials: Sequence[int], allow_pickle: bool
) -> Iterator[Trials]:
    """Yield the signal in a file of --join, which is HDF5, npz or a pickle."""
    try:
        with as_path(path).open("rb") as stream:
            is_zip = stream.read(2) == b"PK"
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    with ExitStack() as stack:
        if h5py.is_hdf5(path):
            file = stack.enter_context(open_checked(path))
            found = trials_of(file.get(signal, file)) or _by_trial(file, signal, trials, path)
        elif is_zip:
            with open_npz(path) as arrays:
                loaded = {name: array.whole() for name, array in arrays.items()}
            found = _by_trial(loaded, signal, trials, path)
        else:
            found = _by_trial(_unpickle(path, allow_pickle), signal, trials, path)
        if extra := sorted(set(found).difference(trials)):
            raise InputError(f"{path} has trials that its session lacks: {listing(extra)}.")
        yield found


def _unpickle(path: str, allowed: bool) -> Any:
    if not allowed:
        raise InputError(
            f"{path} is not npz or HDF5. If it is a pickle, reading it can run code: "
            "pass --allow-pickle if you trust it."
        )
    try:
        with as_path(path).open("rb") as file:
            return pickle.load(file)
    except Exception as error:  # A pickle may raise anything.
        raise InputError(f"{path} is not a readable pickle ({error!r}). Replace it.") from None


def _by_trial(found: Any, signal: str, trials: Sequence[int], path: str) -> Trials:
    """Match a joined file's content to the session's trials.

    `found` is a list with an array for each trial, a mapping with such a list under `signal`, or a
    mapping of arrays named by trial.
    """
    if isinstance(found, Mapping):
        names = {} if signal in found else _numbered(list(found), path)
        if signal not in found and not names:
            raise InputError(f"{path} has no signal {signal!r}. {suggest(signal, found)}")
        if names and not all(name.startswith("arr_") for name in names.values()):
            by_name = {str(name): value for name, value in found.items()}
            return {trial: _array(by_name[name], path) for trial, name in names.items()}
        # np.savez(file, *arrays) numbers them by position.
        found = [found[names[k]] for k in sorted(names)] if names else found[signal]
    if not (isinstance(found, list | tuple) or getattr(found, "ndim", 0) > 0):
        raise InputError(f"{path}: {signal!r} must be a list with an array for each trial.")
    if len(found) != len(trials):
        raise InputError(
            f"{path} has {counted(len(found), 'array')} of {signal!r}, but its session has "
            f"{counted(len(trials), 'trial')}. Give one for each trial, empty where there is none."
        )
    return {trial: _array(values, path) for trial, values in zip(trials, found, strict=True)}


def _array(values: Any, path: str) -> np.ndarray:
    try:
        return np.asarray([] if values is None else values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{path}: a trial's values are not an array ({error}).") from None
