"""Numba's cache on disk, made quick to load and safe to share between a cluster's nodes."""

import hashlib
from contextlib import suppress
from typing import Any

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys


class KernelCache(FunctionCache):
    """A failure to load or save, as of an emptied file or on a full disk, only costs compiling."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # Numba would first load all of its compiler's tables, which takes a third of a second.
        # Compiled code needs only the runtime's symbols.
        with suppress(Exception):
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


class _Files:
    """Files of their own for each signature, processor and version of numba.

    Numba numbers them in one index, without a lock. Two processes that compile for different
    types or processors at once can then take the same number, and one runs the other's code.
    """

    def __init__(self, folder: str, stem: str, stamp: object) -> None:
        self._folder, self._stem, self._stamp = folder, stem, stamp

    def _of(self, key: Any) -> IndexDataCacheFile:
        digest = hashlib.sha256(repr((numba.__version__, self._stamp, key)).encode()).hexdigest()
        return IndexDataCacheFile(self._folder, f"{self._stem}.{digest[:16]}", self._stamp)

    def load(self, key: Any) -> Any:
        return self._of(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        files = self._of(key)
        files.flush()  # The index may be torn.
        files.save(key, data)
