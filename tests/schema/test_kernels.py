import os
import subprocess
import sys

HEAD = "from shardify._schema.kernels import kernel\n"
CALLER = HEAD + "from sums.callee import inner\n@kernel\ndef outer():\n    return inner()\n"
PROGRAM = "from sums.caller import outer; print(outer(), sum(outer.stats.cache_hits.values()))"


def write_package(folder, value):
    (folder / "sums").mkdir(exist_ok=True)
    (folder / "sums" / "caller.py").write_text(CALLER)
    os.utime(folder / "sums" / "caller.py", (0, 0))
    (folder / "sums" / "callee.py").write_text(f"{HEAD}@kernel\ndef inner():\n    return {value}\n")


def start(folder, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-B", "-c", PROGRAM]
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def result(process):
    return process.communicate()[0].split()


def test_the_cache_is_used_until_a_callee_in_another_file_changes(tmp_path):
    write_package(tmp_path, 1)
    assert result(start(tmp_path)) == ["1", "0"]
    assert result(start(tmp_path)) == ["1", "1"]
    write_package(tmp_path, 2)
    assert result(start(tmp_path)) == ["2", "0"]


def test_kernels_run_where_nothing_can_be_cached(tmp_path):
    write_package(tmp_path, 3)
    # A file in a folder's place stops even root.
    blocked = tmp_path / "sums" / "__pycache__"
    blocked.touch()
    nowhere = {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert [result(start(tmp_path, **nowhere)) for _ in range(2)] == [["3", "0"]] * 2
