import pytest
from builders import make_adata, run_cli

from shardify import convert
from shardify._review import summary


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_inspect_gives_the_command_that_joins_many_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(summary, "_RECOMMEND_JOINING_FROM", 3)
    out = tmp_path / "my shards"
    for seed in range(3):
        cells = make_adata((3, 2), seed=seed, prefix=f"part{seed}-")
        convert(cells, out, label="cell_type", append=seed > 0, quiet=True)
        last_line = run_cli("inspect", out).out.splitlines()[-1]
        assert (last_line == f"  shardify '{out}' '{out}' --overwrite") == (seed == 2)
