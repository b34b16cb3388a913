import pytest
from builders import make_adata

from shardify import convert


@pytest.fixture(scope="module")
def adata():
    return make_adata((45, 15, 7, 1))


@pytest.fixture(scope="module")
def shards(adata, tmp_path_factory):
    """53 cells to train on, one of them alone in its class."""
    out = tmp_path_factory.mktemp("frameworks") / "out"
    return convert(adata, out, val=11, test=4, quiet=True)
