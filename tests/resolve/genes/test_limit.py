"""The limit on features holds for one input, and for all of them together."""

import pytest
from builders import make_adata

from shardify import InputError, convert
from shardify._resolve.genes import inputs
from shardify._sources.cells import survey


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    for module in inputs, survey:
        monkeypatch.setattr(module, "MAX_FEATURES", 30)


def test_one_input_may_reach_the_limit_and_not_pass_it(tmp_path):
    assert len(convert(make_adata(genes=30), tmp_path / "full", quiet=True).var) == 30
    with pytest.raises(InputError, match="AnnData has 31 features, and the limit is 30"):
        convert(make_adata(genes=31), tmp_path / "over", quiet=True)


def test_inputs_may_not_pass_it_together(tmp_path):
    both = [make_adata(genes=30), make_adata(genes=31, prefix="other")[:, 1:].copy()]
    with pytest.raises(InputError, match="31 distinct features, and the limit is 30"):
        convert(both, tmp_path / "out", quiet=True)
