"""How we compile functions."""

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
from numba.extending import register_jitable

from shardify._core.errors import ShardifyError
from shardify._native.forks import install_fork_hooks
from shardify._native.kernel_cache import KernelCache

F = TypeVar("F", bound=Callable[..., Any])

# Casts for kernels, where they are plain integers and not the NumPy scalars that mypy would see.
# An unsigned index spares numba's check for a negative one. Unsigned plus signed gives signed.
# A bare constant as an argument has its callee compiled once more, for that value.
i64: Any = np.int64
u64: Any = np.uint64

# Without numba's runtime, slicing an array counts no references, and compiling is quicker.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}

# Any thread may be compiling or loading a kernel when another one forks.
install_fork_hooks()


@cache
def _stamp(name: str) -> int:
    """A checksum of a module, and of those of its package from which it takes code."""
    module, package = sys.modules[name], name.partition(".")[0] + "."
    homes = {
        value.__name__ if isinstance(value, ModuleType) else value.__module__
        for value in vars(module).values()
        if isinstance(value, ModuleType | FunctionType)
        or type(value).__module__.startswith("numba.")
    }
    others = [_stamp(home) for home in sorted(homes - {name}) if home.startswith(package)]
    return zlib.crc32(Path(module.__file__ or "").read_bytes() + repr(others).encode())


def kernel(function: F) -> F:
    """Compile on first use, release the GIL, and cache on disk wherever something is writable.

    Numba checks no bounds: a kernel checks whatever it takes from a file before it uses it.
    A kernel cannot allocate, so its caller gives it any scratch.
    """
    return _cached(function, _OPTIONS)


def kernel_holding_gil(function: F) -> F:
    """A kernel that keeps the GIL, as it ends sooner than it could win that back."""
    return _cached(function, _OPTIONS | {"nogil": False})


def _refuse_without_jit(*_: Any, **__: Any) -> NoReturn:
    raise ShardifyError(
        "NUMBA_DISABLE_JIT is set, and shardify cannot read or write samples without numba's "
        "compiler. Unset it, or set it to 0, and run again."
    )


def _cached(function: F, options: dict[str, Any]) -> F:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        # Kernels use LLVM intrinsics, which have no Python version. Importing them still works.
        return cast(F, _refuse_without_jit)
    compiled: Any = numba.njit(**options)(function)
    with suppress(OSError, RuntimeError):
        # Numba names its cache after this, and would not itself notice that a callee has changed.
        function.__qualname__ += f"_{_stamp(function.__module__):08x}"
        compiled._cache = KernelCache(function)
    return cast(F, compiled)


def inner_kernel(function: F) -> F:
    """A kernel that only other kernels call. Having no entry from Python, it compiles sooner."""
    return register_jitable(**_OPTIONS)(function)
