"""Paths that start with `~`."""

from builders import make_adata

from shardify import convert, open_shards, wds_loader


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "~scratch").mkdir()
    adata = make_adata()
    convert(adata, "~draft", tmp="~scratch", quiet=True)
    convert("~draft", "~/copy", like="~draft", quiet=True)
    assert len(open_shards(tmp_path / "home" / "copy")) == len(open_shards("~draft")) == len(adata)

    loader = wds_loader(f"file://{tmp_path}/~draft", cache_dir="~cache")
    assert sum(len(batch["index"]) for batch in loader) == len(adata)
    assert any((tmp_path / "~cache").iterdir())
