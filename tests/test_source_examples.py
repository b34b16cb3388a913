import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["npz_chunks", "sessions", "image_list", "webdataset_tars", "own_source"]
)
def test_the_example_makes_its_input_and_learns(tmp_path, name):
    losses = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](tmp_path)
    assert np.mean(losses[-5:]) < 0.8 * np.mean(losses[:2])
