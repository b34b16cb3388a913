import os
import re

import numpy as np
import pytest
from builders import files_of, make_adata, run_cli

from shardify import convert

ARRAYS = [{"signal": np.full(5, i), "cell_type": "ab"[i % 2]} for i in range(20)]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="needs a way to evict files")
@pytest.mark.parametrize("samples", [make_adata(), ARRAYS], ids=["cells", "arrays"])
def test_bench_gives_the_disks_and_the_loaders_rates_and_changes_nothing(tmp_path, samples):
    convert(samples, tmp_path, label="cell_type", quiet=True)
    before = files_of(tmp_path)
    ran = run_cli("bench", tmp_path, "--batch-size", 8)
    titles = re.findall(r"^(\w+, \w+) +[1-9].* a second$", ran.out, re.MULTILINE)
    assert (ran.status, titles) == (0, ["disk, sequential", "loader, cold", "loader, warm"])
    assert files_of(tmp_path) == before


def test_a_folder_that_is_no_shard_set_is_named(tmp_path):
    ran = run_cli("bench", tmp_path)
    assert ran.status == 1 and f"{tmp_path} is not a shard set" in ran.err
