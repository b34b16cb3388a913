"""The decorators that turn a Python function into a kernel: machine code, compiled by numba.

    @kernel
    def double(values, out):
        for i in range(len(values)):
            out[i] = 2 * values[i]

A kernel is compiled on first use, and cached on disk if a folder is writable. It cannot allocate,
so its caller passes in outputs and scratch space. Numba checks no bounds, so a kernel must check
any number from a file before it uses it as an index or a length.
"""

import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn, TypeVar, cast

import numba
import numpy as np

from shardify._core.errors import ShardifyError, note_by_default
from shardify._core.first_process import is_first_process
from shardify._native.forks import install_fork_hooks
from shardify._native.numba_internals import Kernel, enable_cache, let_kernels_call

F = TypeVar("F", bound=Callable[..., Any])

# Casts for use in kernels, typed as Any because their results are plain integers there.
# `array[u64(i)]` skips numba's check for a negative index. Unsigned plus signed gives signed.
i64: Any = np.int64
u64: Any = np.uint64

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_has_announced = False

# Any thread may be compiling or loading a kernel when another one forks.
install_fork_hooks()


@cache
def _source_fingerprint(name: str) -> int:
    """Return a checksum of a module's source, and of our modules whose functions it imports."""
    module, package = sys.modules[name], name.partition(".")[0] + "."
    imported = {
        value.__name__ if isinstance(value, ModuleType) else value.__module__
        for value in vars(module).values()
        if isinstance(value, ModuleType | FunctionType | Kernel)
        or type(value).__module__.startswith("numba.")
    }
    ours = [other for other in sorted(imported - {name}) if other.startswith(package)]
    fingerprints = repr([_source_fingerprint(other) for other in ours])
    return zlib.crc32(Path(module.__file__ or "").read_bytes() + fingerprints.encode())


def kernel(function: F) -> F:
    """Compile a function that releases the GIL while it runs."""
    return _compile(function, _OPTIONS)


def kernel_holding_gil(function: F) -> F:
    """Compile a function that keeps the GIL, for work that is quicker than reacquiring it."""
    return _compile(function, _OPTIONS | {"nogil": False})


def _refuse_without_jit(*_: Any, **__: Any) -> NoReturn:
    raise ShardifyError(
        "NUMBA_DISABLE_JIT is set, and shardify cannot read or write samples without numba's "
        "compiler. Unset it, or set it to 0, and run again."
    )


def _announce_compiling() -> None:
    """Explain the wait, once. A forked worker knows whether its parent has done so."""
    global _has_announced
    if not _has_announced and is_first_process():
        _has_announced = note_by_default(
            "Compiling shardify for this machine, which takes a few seconds. Later runs reuse it."
        )


def _compile(function: F, options: dict[str, Any]) -> F:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        # Kernels use LLVM intrinsics, which have no Python version. Importing them still works.
        return cast(F, _refuse_without_jit)
    compiled = Kernel(function, options, _announce_compiling)
    with suppress(OSError, RuntimeError):
        # Numba does not notice when a callee in another file changes. It names its cache files
        # after `__qualname__`, so a new fingerprint there gives a new cache.
        function.__qualname__ += f"_{_source_fingerprint(function.__module__):08x}"
        enable_cache(compiled)
    return cast(F, compiled)


def inner_kernel(function: F) -> F:
    """Mark a function that only kernels call. It is compiled as a part of each of them."""
    let_kernels_call(function, _OPTIONS)
    return function
