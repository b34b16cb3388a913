import numpy as np
import pandas as pd
import pytest
from builders import make_adata
from mix_cases import converted


@pytest.fixture(scope="module")
def inputs():
    """Three inputs that differ in their genes, the order of those, their classes and their obs."""
    first = make_adata((30, 12, 6), genes=40, prefix="a")[:, :32].copy()
    second = make_adata((0, 20, 0, 10), genes=40, seed=1, donors=6, prefix="b")[:, 6:].copy()
    third = make_adata((5, 5, 0, 0, 8), genes=44, seed=2, prefix="c")
    third = third[:, np.random.default_rng(0).permutation(44)[:30]].copy()
    second.obs["cell_type"] = second.obs["cell_type"].where(np.arange(30) > 1)
    first.obs["plate"] = pd.Categorical(np.tile(["p2", "p3"], 24))
    third.obs["plate"] = np.tile(["p1", "p2"], 9).astype(object)  # Plain text has no encoder.
    for adata in (first, second, third):
        adata.obs["fold"] = np.where(np.arange(len(adata)) % 6 == 5, "val", "train")
    return first, second, third


@pytest.fixture(scope="module")
def sets(inputs, tmp_path_factory):
    """The inputs as shard sets: plain, packed, and packed in two parts."""
    root, options = tmp_path_factory.mktemp("sets"), {"split_column": "fold"}
    converted(inputs[2][:10].copy(), root / "c", encoding="packed", **options)
    return [
        converted(inputs[0], root / "a", encoding="plain", **options),
        converted(inputs[1], root / "b", encoding="packed", **options),
        converted(inputs[2][10:].copy(), root / "c", append=True),
    ]


@pytest.fixture(scope="module")
def together(inputs, tmp_path_factory):
    return converted(list(inputs), tmp_path_factory.mktemp("together"), split_column="fold")
