"""The probe: a program that reads an HDF5 file's text and attributes before the conversion does.

`guard.py` runs it, and says why. A request is a line of JSON on standard input. The answer is a
`PROGRESS` byte for each step, then the digest of the file's genes if it has one, and then `DONE`.
This module imports little, to start quickly.
"""

import hashlib
import io
import json
import math
import os
import resource
import select
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import h5py
import numpy as np

from shardify._core.urls import is_url
from shardify._sources.hdf5.gzip_file import SeekableGzip, is_gzipped
from shardify._sources.hdf5.relay import RelayedFile
from shardify._sources.hdf5.text_heap import stored_texts

PROGRESS, DONE = b".", b"\n"

ORGANISM_KEYS = ("organism_ontology_term_id", "organism")
"""The entries of `uns` in which an AnnData file may state its organism."""

_IDLE_SECONDS = 30
_TEXTS_PER_STEP = 1 << 14
_SECONDS_PER_TEXT = 2e-5


class ProbeRequest(NamedTuple):
    """One file to read.

    Attributes:
        entries: The entries of obsm and obsp which the conversion will read.
        depth: How many levels of groups to read.
        seconds: The processor time that one step may take.
        digest: Whether to answer with a digest, which is equal only for files with the same genes.
    """

    path: str
    entries: list[str]
    depth: int
    seconds: float
    digest: bool = False


def main() -> None:
    """Answer requests until the input ends or none has come for a while."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGVTALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
    with suppress(ImportError):
        import hdf5plugin  # noqa: F401
    # Once it has freed a block this large, glibc keeps smaller ones for reuse, which is faster.
    np.empty(1 << 24, np.uint8)
    requests = io.FileIO(0)  # A buffer would hide the requests that are waiting from `select`.
    while select.select([requests], [], [], _IDLE_SECONDS)[0] and (line := requests.readline()):
        request, digest = ProbeRequest(*json.loads(line)), b""
        # Ordinary errors are left for the conversion to report.
        with suppress(Exception):
            digest = _FileReader(request).read()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        os.write(1, digest + DONE)


def _step(seconds: float) -> None:
    """Report progress and restart the timer, whose signal ends this process even inside HDF5."""
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    os.write(1, PROGRESS)


class _FileReader:
    """Reads one file, and hashes what says which genes it has: `var`, `raw/var` and the organism.

    Attributes:
        is_plain: So far, everything could be read, and nothing is stored in another file.
    """

    def __init__(self, request: ProbeRequest) -> None:
        self._request, self._hash, self.is_plain = request, hashlib.sha256(), True

    def read(self) -> bytes:
        """Read the file, and return the digest if it is asked for and can be relied on."""
        request = self._request
        _step(request.seconds)
        with ExitStack() as stack:
            if is_url(request.path):
                root = h5py.File(RelayedFile(), "r")
            elif is_gzipped(request.path):
                unpacked = SeekableGzip(request.path, lambda: _step(request.seconds))
                root = h5py.File(stack.enter_context(unpacked), "r")
            else:
                root = h5py.File(request.path, "r", locking=False)
            self._read_group(stack.enter_context(root), ())
        return self._hash.hexdigest().encode() if request.digest and self.is_plain else b""

    def _read_group(self, group: h5py.Group, above: tuple[str, ...]) -> None:
        for name in group:
            if _needed(path := (*above, name), self._request):
                with self._tolerating_errors():
                    _step(self._request.seconds)
                    node = group[name]
                    self.is_plain &= node.id.fileno == group.id.fileno
                    if len(path) < self._request.depth:
                        self._read_node(node, path)

    def _read_node(self, node: h5py.Group | h5py.Dataset, path: tuple[str, ...]) -> None:
        is_about_genes = path[0] in ("var", "uns") or path[:2] == ("raw", "var")
        is_hashed = self._request.digest and is_about_genes
        attributes = node.attrs
        for key in attributes:
            with self._tolerating_errors():
                value = attributes[key]
                if is_hashed:
                    self._add((path, key), np.asarray(value))
        if isinstance(node, h5py.Group):
            self._read_group(node, path)
            return
        if self._request.digest:
            self.is_plain &= not (node.is_virtual or node.external) and path != ("raw.var",)
        if node.dtype.hasobject and self.is_plain and (texts := stored_texts(node)):
            node[0]  # A damaged type crashes the library on any text.
            if is_hashed:
                self._hash.update(repr((path, "texts", len(texts))).encode() + texts)
        elif is_hashed or node.dtype.hasobject:
            for values in self._pieces(node):
                if is_hashed:
                    with self._tolerating_errors():
                        self._add(path, np.asarray(values))

    def _pieces(self, dataset: h5py.Dataset) -> Iterator[Any]:
        if not dataset.shape:
            yield dataset[()]
            return
        # No compression is this good: the shape is damaged, and reading to its end could take days.
        if dataset.size > _TEXTS_PER_STEP + 1000 * dataset.id.get_storage_size():
            self.is_plain = False
            return
        width = max(1, math.prod(dataset.shape[1:]))
        rows = max(_TEXTS_PER_STEP // width, dataset.chunks[0] if dataset.chunks else 1)
        for start in range(0, max(len(dataset), 1), rows):
            _step(self._request.seconds + min(rows * width, dataset.size) * _SECONDS_PER_TEXT)
            yield dataset[start : start + rows]

    def _add(self, name: object, values: np.ndarray) -> None:
        """Hash numbers or texts. Any other object, such as a reference, raises `TypeError`."""
        if not values.dtype.hasobject:
            content = values.tobytes()
        elif values.size and isinstance(values.flat[0], str):
            content = "\0".join(values.ravel().tolist()).encode()
        else:
            content = b"\0".join(values.ravel().tolist())
        self._hash.update(repr((name, values.dtype, values.shape, len(content))).encode() + content)

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.is_plain = False


def _needed(path: tuple[str, ...], request: ProbeRequest) -> bool:
    """Whether the conversion may read the node at this path."""
    match path:
        case ("varp" | "varm",) | ("raw", "varm"):
            return False
        case ("obsp",):
            return bool(request.entries)
        case ("obsm" | "obsp", key):
            return key in request.entries
        case ("uns", key):
            return key in ORGANISM_KEYS or key.endswith("_categories")
    return True


if __name__ == "__main__":
    main()
