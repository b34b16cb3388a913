"""Every use of numba's and llvmlite's private names, where their public API is not enough.

pyproject.toml has an upper bound on numba because of this file. Raise it when `tests/native` passes
with the new release: `test_private_apis.py` there names everything that is used here.
"""

import gc
import hashlib
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import numba
from llvmlite.binding import ffi
from numba import types
from numba.core.base import BaseContext
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import rtsys
from numba.core.types.functions import BaseFunction

NO_REFERENCE_COUNTS = {"_nrt": False}
"""Compile without numba's runtime: slicing then counts no references, and compiling is quicker."""

UNUSED_PASSES = {
    "with_lifting",
    "inline_closure_likes",
    "inline_inlinables",
    "inline_overloads",
    "nopython_rewrites",
    "ir_legalization",
}
"""Numba's passes for what no kernel has: `with`, closures, `inline=` and arithmetic on arrays.

The last one only adds the `del` statements that drop references, which kernels do not count.
"""

_KERNEL_OPTIONS = {"nopython": True, **NO_REFERENCE_COUNTS}
_LOCK_WRAPPERS: tuple[Any, ...] = global_compiler_lock, ffi.lib._lock
_find_call_type = BaseFunction.get_call_type
_call_types: dict[tuple[Any, ...], Any] = {}
_sizes: dict[str, int] = {}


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


class Kernel(CPUDispatcher):
    """What `njit` returns, but quicker to compile. It calls `announce` before it compiles."""

    _compiler: Any

    def __init__(
        self, function: Any, options: dict[str, Any], announce: Callable[[], None]
    ) -> None:
        self._callee = _Callee(function, options)
        super().__init__(function, {}, options | _KERNEL_OPTIONS, _Pipeline)
        self._compiler.compile = _compiling(announce)(self._compiler.compile)

    def __reduce__(self) -> Any:
        return self.py_func.__name__

    def _compilation_chain_init_hook(self) -> None:
        """Numba would import other packages' extensions, which a cached kernel does not need."""

    @property
    def _numba_type_(self) -> Any:
        """What another kernel calls in place of this one."""
        return self._callee._numba_type_


def let_kernels_call(function: Any, options: dict[str, Any]) -> None:
    """Do what `register_jitable` does, but compile the function once for all its callers."""
    function._callee = _Callee(function, options)  # A type holds only a weak reference.
    function._numba_type_ = function._callee._numba_type_


class _Callee(CPUDispatcher):
    """A function as kernels call it: without the wrapper through which Python would."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        options = options | _KERNEL_OPTIONS | {"no_cpython_wrapper": True}
        super().__init__(function, {}, options, _Pipeline)

    def get_call_template(self, args: Any, kws: Any) -> Any:
        # Numba would compile the function again for each constant that is passed to it.
        return super().get_call_template(tuple(map(types.unliteral, args)), kws)


class _Pipeline(Compiler):
    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in UNUSED_PASSES]
        return [pipeline]


class _Library(JITCodeLibrary):
    """The LLVM code of one function. Only one that Python can call becomes machine code.

    Numba would optimise and translate each callee, and then its copy in each caller again.
    """

    _has_wrapper = False

    @property
    def codegen(self) -> Any:
        # Through this, numba stores a pointer in the machine code, which a callee does not have.
        return self._codegen if self._has_wrapper else SimpleNamespace(set_env=lambda *_: None)

    def add_ir_module(self, ir_module: Any) -> None:
        self._has_wrapper |= ir_module.name in ("wrapper", "cfunc_wrapper")
        super().add_ir_module(ir_module)

    def _optimize_functions(self, ll_module: Any) -> None:
        """Leave this to the passes over the final module, which include the same ones."""

    def _optimize_final_module(self) -> None:
        if self._has_wrapper:
            super()._optimize_final_module()

    def _finalize_final_module(self) -> None:
        if self._has_wrapper:
            super()._finalize_final_module()
        self._finalized = True


def _remembered_call_type(function: Any, context: Any, args: Any, kws: Any) -> Any:
    """Type a call such as `int64 + int64` only once. Numba tries dozens of templates each time."""
    key = (function, context, *args, *dict(kws).items())
    if key not in _call_types:
        _call_types[key] = _find_call_type(function, context, args, kws)
    return _call_types[key]


def _remembered_size(context: Any, kind: Any) -> int:
    """Numba has LLVM parse a new module each time that it needs the size of a type."""
    if (key := str(kind)) not in _sizes:
        _sizes[key] = kind.get_abi_size(context.target_data)
    return _sizes[key]


def _resume_collecting() -> None:
    """Move all objects to the oldest generation first, or they would be searched three times."""
    if not gc.get_freeze_count():  # What the program itself has frozen must stay so.
        gc.freeze()
        gc.unfreeze()
    gc.enable()


@contextmanager
def _compiling(announce: Callable[[], None]) -> Iterator[None]:
    """Set numba up for one kernel. Its lock is held, so nobody else's code compiles meanwhile."""
    announce()
    with ExitStack() as undo:
        if gc.isenabled():
            gc.disable()  # The compiler makes millions of objects, and keeps most of them.
            undo.callback(_resume_collecting)
        cpu_target.target_context.refresh()  # This may compile numba's runtime, in the usual way.
        for owner, name, value in (
            (cpu_target.target_context.codegen(), "_library_class", _Library),
            (BaseFunction, "get_call_type", _remembered_call_type),
            (BaseContext, "get_abi_sizeof", _remembered_size),
        ):
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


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
