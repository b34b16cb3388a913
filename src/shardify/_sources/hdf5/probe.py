"""The probe: a program that reads an HDF5 file's text and attributes before the conversion does.

`guard.py` runs it, and says why. A request is a line of JSON on standard input. The answer is a
`PROGRESS` byte for each step, and then `DONE`. This module imports little, to start quickly.
"""

import json
import math
import os
import resource
import select
import signal
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple

import h5py

from shardify._sources.hdf5.gzip_file import SeekableGzip, is_gzipped

PROGRESS, DONE = b".", b"\n"

ORGANISM_KEYS = ("organism_ontology_term_id", "organism")
"""The entries of `uns` in which an AnnData file may state its organism."""

_IDLE_SECONDS = 30
_TEXTS_PER_STEP = 1 << 14
_SECONDS_PER_TEXT = 2e-5


class ProbeRequest(NamedTuple):
    """One file to read.

    Attributes:
        obsm: The entries of that group which the conversion will read.
        depth: How many levels of groups to read.
        seconds: The processor time that one step may take.
    """

    path: str
    obsm: list[str]
    depth: int
    seconds: float


def main() -> None:
    """Answer requests until the input ends or none has come for a while."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401
    while select.select([sys.stdin], [], [], _IDLE_SECONDS)[0] and (line := sys.stdin.readline()):
        request = ProbeRequest(*json.loads(line))
        # Ordinary errors are left for the conversion to report.
        with suppress(Exception):
            _read_file(request)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        os.write(1, DONE)


def _step(seconds: float) -> None:
    """Report progress and restart the timer, whose signal ends this process even inside HDF5."""
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    os.write(1, PROGRESS)


def _read_file(request: ProbeRequest) -> None:
    _step(request.seconds)
    with ExitStack() as stack:
        if is_gzipped(request.path):
            unpacked = SeekableGzip(request.path, lambda: _step(request.seconds))
            root = h5py.File(stack.enter_context(unpacked), "r")
        else:
            root = h5py.File(request.path, "r", locking=False)
        _read_group(stack.enter_context(root), (), request)


def _read_group(group: h5py.Group, above: tuple[str, ...], request: ProbeRequest) -> None:
    for name in group:
        if not _needed(path := (*above, name), request):
            continue
        with suppress(Exception):
            _step(request.seconds)
            node = group[name]
            if len(path) == request.depth:
                continue
            for key in node.attrs:
                with suppress(Exception):
                    node.attrs[key]
            if isinstance(node, h5py.Group):
                _read_group(node, path, request)
            elif node.dtype.hasobject:
                _read_texts(node, request.seconds)


def _read_texts(dataset: h5py.Dataset, seconds: float) -> None:
    if not dataset.shape:
        dataset[()]
        return
    # No compression is this good: the shape is damaged, and reading to its end could take days.
    if dataset.size > _TEXTS_PER_STEP + 1000 * dataset.id.get_storage_size():
        return
    width = max(1, math.prod(dataset.shape[1:]))
    rows = max(_TEXTS_PER_STEP // width, dataset.chunks[0] if dataset.chunks else 1)
    for start in range(0, len(dataset), rows):
        _step(seconds + min(rows * width, dataset.size) * _SECONDS_PER_TEXT)
        dataset[start : start + rows]


def _needed(path: tuple[str, ...], request: ProbeRequest) -> bool:
    """Whether the conversion may read the node at this path."""
    match path:
        case ("obsp" | "varp" | "varm",) | ("raw", "varm"):
            return False
        case ("obsm", key):
            return key in request.obsm
        case ("uns", key):
            return key in ORGANISM_KEYS or key.endswith("_categories")
    return True


if __name__ == "__main__":
    main()
