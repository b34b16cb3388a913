"""Every use of numba's and llvmlite's private names, where their public API is not enough.

pyproject.toml has an upper bound on numba because of this file. Raise it when `tests/native` passes
with the new release: `test_private_apis.py` there names everything that is used here.
"""

import hashlib
import threading
from contextlib import suppress
from typing import Any

import numba
from llvmlite.binding import ffi
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys

NO_REFERENCE_COUNTS = {"_nrt": False}
"""Compile without numba's runtime: slicing then counts no references, and compiling is quicker."""

_LOCK_WRAPPERS: tuple[Any, ...] = global_compiler_lock, ffi.lib._lock


def compiler_locks() -> list[Any]:
    """Return the `RLock` of numba and that of LLVM, in the order in which numba takes them."""
    return [wrapper._lock for wrapper in _LOCK_WRAPPERS]


def replace_stuck_compiler_locks() -> None:
    """In a forked child, replace each lock that a thread of the parent still holds."""
    for wrapper in _LOCK_WRAPPERS:
        if wrapper._lock.acquire(blocking=False):
            wrapper._lock.release()
        else:
            wrapper._lock = threading.RLock()


def target_features(context: Any) -> list[str]:
    """Return the CPU features that numba compiles for, such as "+avx2"."""
    triple, _, features = context.codegen().magic_tuple()
    return features.split(",") + ["+neon"] * triple.startswith(("aarch64", "arm64"))


def enable_cache(compiled: Any) -> None:
    """Do what `njit(cache=True)` does, but with our own cache."""
    compiled._cache = _KernelCache(compiled.py_func)


class _KernelCache(FunctionCache):
    """Numba's cache on disk, made quick to load and safe to share between a cluster's nodes.

    If loading or saving fails, say on a full disk, the kernel is simply compiled.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        source_version = self._impl.locator.get_source_stamp()
        self._cache_file = _CacheFiles(self.cache_path, self._impl.filename_base, source_version)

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


class _CacheFiles:
    """Keeps separate files for each signature, processor and version of numba.

    Numba itself numbers a function's variants in one index, without a lock. Two processes that
    compile different variants at once can then take the same number, and run each other's code.
    """

    def __init__(self, folder: str, stem: str, source_version: object) -> None:
        self._folder, self._stem, self._source_version = folder, stem, source_version

    def _files_for(self, key: Any) -> IndexDataCacheFile:
        variant = repr((numba.__version__, self._source_version, key))
        name = f"{self._stem}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}"
        return IndexDataCacheFile(self._folder, name, self._source_version)

    def load(self, key: Any) -> Any:
        return self._files_for(key).load(key)

    def save(self, key: Any, data: Any) -> None:
        files = self._files_for(key)
        files.flush()  # Empty the index first, since a crash may have left it unreadable.
        files.save(key, data)
