"""Hugging Face's `datasets` reads plain tars, also where an append has widened their types."""

import numpy as np
import pytest
from builders import ROOT, make_adata
from stock import assert_same_matrix, matrix_of

from shardify import convert

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")]


def documented_features():
    page = (ROOT / "docs" / "huggingface.md").read_text()
    names = {}
    exec(page[page.index("from datasets import") : page.index("files = ")], names)
    return names["features"]


def read(urls, folder, **options):
    from datasets import load_dataset

    cells = load_dataset("webdataset", data_files=urls, split="train", cache_dir=folder, **options)
    vectors = ("genes.npy", "counts.npy")
    return [cell | {name: np.array(cell[name]) for name in vectors} for cell in cells]


@pytest.mark.parametrize("wider", ["counts", "genes"])
def test_parts_of_different_types_load_as_one_table(wider, tmp_path):
    width = 2**16 + 9 if wider == "genes" else 30
    old, new = make_adata((6, 3)), make_adata((2, 2), genes=width, prefix="new", seed=1)
    new.X.data[0] = 70_000 if wider == "counts" else 1
    for adata in (old, new):
        adata.obs.loc[adata.obs_names[0], "cell_type"] = None
    convert(old, tmp_path / "out", quiet=True)
    shards = convert(new, tmp_path / "out", append=True, quiet=True)
    want = np.vstack([np.pad(old.X.toarray(), ((0, 0), (0, width - 30))), new.X.toarray()])

    narrow_first = shards.urls()[1:] + shards.urls()[:1]
    for urls, features in ((shards.urls(), None), (narrow_first, documented_features())):
        cells = read(urls, str(tmp_path / "cache"), features=features)
        assert_same_matrix(matrix_of(cells, width), want)
        assert [cell["cls"] for cell in cells if cell["json"]["class"] is None] == [-1, -1]
