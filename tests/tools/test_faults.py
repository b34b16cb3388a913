import ast
import re
import signal
import subprocess
import sys

import pytest
from builders import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux")

STRAY = """
import numpy as np
from campaign.guards import guarded
from shardify._native.crc import running_crcs

running_crcs(guarded(20, np.uint8), np.array([20]), 0)
print("inside", flush=True)
running_crcs(guarded(20, np.uint8), np.array([21]), 0)
"""


def python(*words):
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=ROOT / "tools", capture_output=True, text=True)


@pytest.mark.slow
def test_a_slice_of_the_campaign_finds_no_wrong_sample_and_no_other_failure():
    ran = python("faults.py", "--scale", "0.02")
    assert ran.returncode == 0, ran.stderr

    def rows(text):
        cells = [line.strip("| ").split(" | ") for line in text.splitlines()]
        return {row[0]: row[4:6] for row in cells if len(row) > 5 and row[1][:1].isdigit()}

    found, documented = rows(ran.stdout), rows((ROOT / "docs/reliability.md").read_text("utf-8"))
    assert len(found) > 20 and {name for name in found if "epochs" not in name} <= documented.keys()
    assert all(counts == ["0", "0"] for counts in (*found.values(), *documented.values()))


def test_the_fuzzers_that_the_campaign_names_exist():
    # The slice does not run them. Their table is read as text, which spares importing the campaign.
    table = (ROOT / "tools/campaign/fuzz.py").read_text("utf-8").partition("FUZZERS = ")[2]
    fuzzers = ast.literal_eval(table[: table.index("}") + 1])
    assert fuzzers
    for file, name, function in fuzzers.values():
        text = (ROOT / "tests" / file).read_text("utf-8")
        assert re.search(rf"def test_\w*{name}", text) and re.search(rf"\b{function}\(", text), file


@pytest.mark.slow
def test_a_kernel_that_reads_one_byte_too_far_hits_a_guard_page():
    ran = python("-c", f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)){STRAY}")
    assert (ran.stdout, ran.returncode) == ("inside\n", -signal.SIGSEGV)
