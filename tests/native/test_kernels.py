"""The kernels' cache on disk, and kernels on other CPUs. Every test starts processes."""

import os
import platform
import subprocess
import sys

import pytest
from builders import ROOT, write_adata

pytestmark = pytest.mark.slow

HEAD = "from shardify._native.kernels import kernel\n"
CALLER = HEAD + "from sums.callee import inner\n@kernel\ndef outer():\n    return inner()\n"
PROGRAM = "from sums.caller import outer; print(outer(), sum(outer.stats.cache_hits.values()))"


def write_package(folder, value):
    (folder / "sums").mkdir(exist_ok=True)
    (folder / "sums" / "caller.py").write_text(CALLER)
    os.utime(folder / "sums" / "caller.py", (0, 0))
    (folder / "sums" / "callee.py").write_text(f"{HEAD}@kernel\ndef inner():\n    return {value}\n")


def start(folder, program=PROGRAM, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", program]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def result(process):
    return process.communicate()[0].split()


def test_the_cache_is_used_until_a_callee_in_another_file_changes(tmp_path):
    write_package(tmp_path, 1)
    assert result(start(tmp_path)) == ["1", "0"]
    assert result(start(tmp_path)) == ["1", "1"]
    write_package(tmp_path, 2)
    assert result(start(tmp_path)) == ["2", "0"]


def test_the_cache_notices_a_change_to_a_plain_function_that_shapes_a_kernel(tmp_path):
    write_package(tmp_path, 0)
    callee = "from sums.plain import number\nN = number()\n@kernel\ndef inner():\n    return N\n"
    (tmp_path / "sums" / "callee.py").write_text(HEAD + callee)
    for value in "12":
        (tmp_path / "sums" / "plain.py").write_text(f"def number():\n    return {value}\n")
        assert result(start(tmp_path)) == [value, "0"]


def test_kernels_run_where_nothing_can_be_cached(tmp_path):
    write_package(tmp_path, 3)
    # A file in a folder's place stops even root.
    blocked = tmp_path / "sums" / "__pycache__"
    blocked.touch()
    nowhere = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert [result(start(tmp_path, **nowhere)) for _ in range(2)] == [["3", "0"]] * 2


def test_eight_processes_can_fill_an_empty_cache_at_once(tmp_path):
    write_package(tmp_path, 4)
    processes = [start(tmp_path) for _ in range(8)]
    assert [result(process)[:1] for process in processes] == [["4"]] * 8
    assert result(start(tmp_path)) == ["4", "1"]


INTERRUPTED = """
import os, subprocess, sys
from sums.twice import twice

def elsewhere(value):
    program = f"from sums.twice import twice; print(twice({value}))"
    subprocess.run([sys.executable, "-B", "-c", program])

def replace(*paths, real=os.replace):
    os.replace = real
    elsewhere(1.25)
    real(*paths)
    elsewhere(4)

os.replace = replace
print(twice(3))
"""


def test_processes_that_compile_different_things_at_once_never_get_each_others(tmp_path):
    write_package(tmp_path, 0)
    (tmp_path / "sums" / "twice.py").write_text(f"{HEAD}@kernel\ndef twice(x):\n    return 2 * x\n")
    assert result(start(tmp_path, INTERRUPTED)) == ["2.5", "8", "6"]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_that_a_power_cut_has_emptied_is_filled_again(tmp_path, suffix):
    write_package(tmp_path, 5)
    assert result(start(tmp_path)) == ["5", "0"]
    for file in tmp_path.rglob(f"*.{suffix}"):
        file.write_bytes(b"")
    assert [result(start(tmp_path)) for _ in range(2)] == [["5", "0"], ["5", "1"]]


def test_kernels_run_where_the_caches_disk_is_full(tmp_path):
    write_package(tmp_path, 6)
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); "
    assert result(start(tmp_path, full + PROGRAM)) == ["6", "0"]


NOTED = """
import logging, sys
from sums.twice import twice

sys.stderr = sys.stdout
{}
twice(1), twice(1.5)
"""

WORKERS = """
from torch.utils.data import DataLoader
list(DataLoader([1j] * 3, None, num_workers=3, collate_fn=twice, multiprocessing_context="fork"))
raise SystemExit
"""

QUIET = """
from shardify._core.errors import showing_notes
with showing_notes(quiet=True):
    twice(1j)
"""


@pytest.mark.parametrize(
    ("setup", "variables", "lines"),
    [
        ("", {}, [1, 0]),
        ("logging.basicConfig(format='%(message)s')", {"RANK": "0"}, [1]),
        ("logging.getLogger('shardify').setLevel('WARNING')", {}, [0]),
        ("", {"LOCAL_RANK": "1"}, [0]),
        (WORKERS, {}, [1]),
        (f"{QUIET}raise SystemExit", {}, [0]),
        (QUIET, {}, [1]),
    ],
    ids=["default", "logging", "hidden", "other rank", "workers", "quiet", "after quiet"],
)
def test_one_process_of_a_first_run_says_that_it_is_compiling(tmp_path, setup, variables, lines):
    write_package(tmp_path, 0)
    (tmp_path / "sums" / "twice.py").write_text(f"{HEAD}@kernel\ndef twice(x):\n    return 2 * x\n")
    for expected in lines:
        process = start(tmp_path, NOTED.format(setup), **variables)
        assert (result(process).count("Compiling"), process.returncode) == (expected, 0)


WHOLE_JOB = """
import sys
from shardify import Dense, Tokens, convert, wds_loader

shards = convert("cells.h5ad", "out", encoding="packed", overwrite=True, quiet=True)
for collate in (Dense(normalize=100, log1p=True), Tokens(k=8)):
    print(sum(batch["x"].sum().item() for batch in wds_loader(shards, collate=collate)))
print("numba.np.linalg" in sys.modules)
"""


def test_a_second_run_compiles_nothing_and_does_without_the_compilers_tables(tmp_path):
    write_adata(tmp_path / "cells.h5ad")
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (result(start(tmp_path, WHOLE_JOB, **cache)) for _ in range(2))
    assert first[2:] == ["True"]
    assert second == [*first[:2], "False"]


@pytest.mark.parametrize("features", ["", "+ssse3"])
def test_vector_kernels_are_right_on_processors_with_fewer_instructions(tmp_path, features):
    if features and platform.machine() != "x86_64":
        pytest.skip("SSSE3 is an x86 extension")
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | cpu | {"NUMBA_CACHE_DIR": str(tmp_path)}
    tests = "tests/store/test_row_codec.py", "tests/native/test_row_filter.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    ran = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout
