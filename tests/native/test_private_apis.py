"""Private names of other libraries that we use. If one of them goes, a test here fails."""

import gc
import os
import pickle
import sys
import threading
import zlib

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from isal import isal_zlib
from llvmlite.binding import ffi
from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import _pass_registry
from numba.core.registry import cpu_target

from shardify._native import crc, numba_internals
from shardify._native.addresses import c_function


def test_numbas_nrt_option_turns_its_runtime_off():
    def tail(array):
        return array[1:]

    assert numba.njit(tail)(np.arange(3)).tolist() == [1, 2]
    # Returning a new array needs a reference count.
    with pytest.raises(numba.NumbaError, match="returning of array"):
        numba.njit(**numba_internals.NO_REFERENCE_COUNTS)(tail)(np.arange(3))


def test_the_compiler_locks_are_those_that_numba_and_llvmlite_take():
    def try_to_take(lock):
        taken.append(lock.acquire(blocking=False))

    wrappers, taken = (global_compiler_lock, ffi.lib._lock), []
    for wrapper, lock in zip(wrappers, numba_internals.compiler_locks(), strict=True):
        with wrapper:
            (thread := threading.Thread(target=try_to_take, args=(lock,))).start()
            thread.join()
    assert taken == [False, False]


@pytest.mark.skipif("NUMBA_CPU_FEATURES" in os.environ, reason="the features are overridden")
def test_the_codegens_magic_tuple_lists_the_cpus_features():
    features = numba_internals.target_features(cpu_target.target_context)
    assert ("+ssse3" in features) == bool(llvm.get_host_cpu_features().get("ssse3"))


def test_a_dispatchers_cache_attribute_and_load_overload_serve_our_cache(tmp_path, monkeypatch):
    def twice(x):
        return 2 * x

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    for hits in (0, 1):
        numba_internals.enable_cache(compiled := numba.njit(twice))
        assert compiled(4) == 8 and sum(compiled.stats.cache_hits.values()) == hits


def test_numba_has_the_passes_and_the_methods_that_kernels_do_without():
    names = {entry.name() for entry in _pass_registry._registry}
    assert names >= numba_internals.UNUSED_PASSES
    ours = {name for name in vars(numba_internals._Library) if not name.startswith("__")}
    assert ours - set(dir(JITCodeLibrary)) == {"_has_wrapper"}


def test_a_callee_is_compiled_once_for_all_constants_and_only_into_its_caller():
    def add(x, y):
        return x + min(y, 10)

    def caller(x):
        return add(x, 1) * add(x, 20)

    announced = []
    add = numba_internals.Kernel(add, {"no_cfunc_wrapper": True}, lambda: announced.append("add"))
    caller = numba_internals.Kernel(caller, {}, lambda: announced.append("caller"))
    assert (caller(2), caller(3), announced) == (36, 52, ["caller"])
    (callee,) = add._callee.overloads.values()
    assert not callee.library.get_pointer_to_function(callee.fndesc.llvm_func_name)
    assert (add(2, 3), announced) == (5, ["caller", "add"])


def test_compiling_a_kernel_leaves_numba_as_it_was_even_if_it_fails():
    def wrong(x):
        return x.missing

    frozen = gc.get_freeze_count()
    with pytest.raises(numba.TypingError):
        numba_internals.Kernel(wrong, {}, lambda: None)(1)
    assert cpu_target.target_context.codegen()._library_class is JITCodeLibrary
    assert types.Function.get_call_type.__module__ == "numba.core.types.functions"
    assert type(cpu_target.target_context).get_abi_sizeof.__module__ == "numba.core.base"
    assert gc.isenabled() and bool(gc.get_freeze_count()) == bool(frozen)


def test_a_kernel_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(crc._fill_running_crcs)) is crc._fill_running_crcs


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of isal export no routine")
@pytest.mark.parametrize("name", ["crc32_gzip_refl", "crc32_gzip_refl_avx2"])
def test_isal_exports_the_crc_routine(name):
    has = llvm.get_host_cpu_features().get
    if name.endswith("avx2") and not (has("avx2") and has("vpclmulqdq")):
        pytest.skip("this CPU cannot run the routine")
    assert c_function(isal_zlib.__file__, name)


@pytest.mark.parametrize("missing", [(), ("avx2",), ("avx2", "refl")], ids=str)
def test_checksums_are_zlibs_whichever_routines_isal_lacks(missing, monkeypatch):
    def find(library, name):
        return 0 if name.endswith(missing) else c_function(library, name)

    monkeypatch.setattr(crc, "c_function", find)
    monkeypatch.setattr(crc, "ISAL_CRC", crc._find_routine())
    if missing:
        assert find(isal_zlib.__file__, "crc32_gzip_refl") == crc.ISAL_CRC
    ends = np.cumsum([*range(70), 4096, 100_001])
    data = np.random.default_rng(0).integers(0, 256, ends[-1], np.uint8)
    for before in (0, 0xDEADBEEF, 2**32 - 1):
        expected = [zlib.crc32(data[:end], before) for end in ends]
        assert crc.running_crcs(data, ends, before).tolist() == expected
