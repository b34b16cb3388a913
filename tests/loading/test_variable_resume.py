import pytest
from builders import make_adata

from shardify import HighlyVariable, InputError, convert, wds_loader


def test_a_state_is_refused_once_an_append_has_changed_the_variable_genes(tmp_path):
    convert(make_adata((60, 40), genes=200), tmp_path, quiet=True)
    before = wds_loader(tmp_path, batch_size=8, genes=HighlyVariable(20))
    batches = iter(before)
    next(batches)
    state = before.state_dict()
    wds_loader(tmp_path, batch_size=8, genes=HighlyVariable(20)).load_state_dict(state)

    convert(
        make_adata((90, 90), genes=200, seed=1, prefix="new"), tmp_path, append=True, quiet=True
    )
    with pytest.raises(InputError, match="other genes"):
        wds_loader(tmp_path, batch_size=8, genes=HighlyVariable(20)).load_state_dict(state)
    after = wds_loader(tmp_path, batch_size=8, genes=before.var.index)
    after.load_state_dict(state)
    assert next(iter(after))["x"].equal(next(batches)["x"])
