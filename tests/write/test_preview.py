"""Dry runs, and the disk that a run needs."""

import json
import shutil

import pytest
from builders import files_of, make_adata, run_cli, write_adata

from shardify import InputError, convert, preview


def test_a_dry_run_says_what_the_run_then_does_and_writes_nothing(tmp_path):
    write_adata(path := tmp_path / "a.h5ad")
    flags = ["--val", "0.2", "--where", "age > 30"]
    ran = run_cli(path, tmp_path / "out", "--dry-run", *flags)
    assert (ran.status, "disk" in ran.out, "type 1" in ran.out) == (0, True, True)
    assert list(tmp_path.iterdir()) == [path]
    before = json.loads(run_cli("inspect", path, "--json", *flags).out)
    run_cli(path, tmp_path / "out", *flags)
    after = json.loads(run_cli("inspect", tmp_path / "out", "--json").out)
    assert before.keys() ^ after.keys() == {"estimate", "problems", "shards", "bytes"}
    assert all(before[key] == after[key] for key in before.keys() & after.keys())
    assert after["bytes"] + len(files_of(tmp_path / "out")["manifest.json"]) == sum(
        map(len, files_of(tmp_path / "out").values())
    )


def test_every_problem_in_every_file_is_listed(tmp_path):
    write_adata(tmp_path / "good.h5ad")
    (tmp_path / "short.h5ad").write_bytes((tmp_path / "good.h5ad").read_bytes()[:5000])
    (tmp_path / "text.h5ad").write_text("<html>")
    logged, ageless = make_adata(seed=1), make_adata(seed=2)
    logged.X = logged.X.log1p()
    logged.write_h5ad(tmp_path / "logged.h5ad")
    del ageless.obs["age"]
    ageless.write_h5ad(tmp_path / "ageless.h5ad")
    inputs = [tmp_path / "*.h5ad", tmp_path / "absent.h5ad"]
    flags = ["--where", "age > 30", "--val", "0.1", "--split-by", "donor"]
    ran = run_cli(*inputs, tmp_path, "--dry-run", *flags)
    problems = [line for line in ran.out.splitlines() if line.startswith("Problem")]
    assert ran.status == 1
    for word in ("short", "text", "logged", "ageless", "absent", "'donor'", "not part of a shard"):
        assert any(word in problem for problem in problems), word


def test_a_dry_run_that_keeps_no_sample_lists_that_as_a_problem(tmp_path):
    write_adata(path := tmp_path / "a.h5ad")
    error = run_cli(path, tmp_path / "out", "--where", "age > 1000").err.rpartition("Error: ")[2]
    ran = run_cli(path, tmp_path / "out", "--where", "age > 1000", "--dry-run")
    assert (ran.status, f"Problem: {error}" in ran.out) == (1, True)


@pytest.mark.slow
def test_a_dry_run_of_an_append_names_each_repeated_input(tmp_path):
    inputs = [tmp_path / f"{seed}.h5ad" for seed in range(3)]
    for seed, path in enumerate(inputs):
        write_adata(path, seed=seed)
    convert(inputs[:2], tmp_path / "out", quiet=True)
    problems = preview(inputs, tmp_path / "out", append=True)["problems"]
    assert [problem[:20] for problem in problems] == [f"{i}.h5ad is already in" for i in range(2)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.parametrize(
    ("name", "label"),
    [("scp1884", "Celltype"), ("mouse_cellxgene", None), ("anndata_v0_5_0", "bulk_labels")],
)
@pytest.mark.slow
def test_the_disk_estimate_is_close(shared_data, tmp_path, encoding, name, label):
    path, options = shared_data / f"h5ad/{name}.h5ad", {"label": label, "encoding": encoding}
    convert(path, tmp_path, quiet=True, **options)
    size = sum(path.stat().st_size for path in tmp_path.glob("train/*"))
    assert 0.8 < preview(path, **options)["estimate"]["shards"] / size < 1.3


def test_a_run_checks_free_disk_first(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(InputError, match="has 100 kB free, and about"):
        convert(make_adata(), tmp_path / "out", quiet=True)
    assert not (tmp_path / "out").exists()
    assert "100 kB free" in preview(make_adata(), tmp_path / "out")["problems"][0]
    assert len(convert(make_adata(), tmp_path / "out", encoding="packed", quiet=True)) == 58


def test_python_points_from_dry_run_to_preview(tmp_path):
    with pytest.raises(InputError, match=r"shardify\.preview"):
        convert(make_adata(), tmp_path, dry_run=True)
