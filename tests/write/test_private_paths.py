"""A shard set names none of the folders of whoever converted it."""

import shutil
from pathlib import Path

import pytest
from builders import ROOT, files_of, make_adata, run_cli, write_adata
from other_inputs import write_files
from servers import Proxy, from_folder
from stored_cases import HIERARCHY, quietly

from shardify import InputError, open_shards

GENES = make_adata().var_names
TABLES = {
    "tree.csv": HIERARCHY + "type 4,small\n",
    "renames.csv": "old,new\ntype 1,type 0\ntype 4,fourth\n",
    "donors.csv": "donor_id,site\n" + "".join(f"donor {n},site {n}\n" for n in range(6)),
    "genes.txt": "\n".join(GENES[:20]),
    "map.csv": f"old,new\n{GENES[25]},{GENES[0]}\n",
    "genes.bed": "".join(f"chr1\t{n}\t{n + 9}\t{gene}\n" for n, gene in enumerate(GENES)),
    "labels.csv": "cell,qc\n" + "".join(f"cell{n},ok\n" for n in range(58)),
}


@pytest.fixture
def private(tmp_path):
    (folder := tmp_path / "home of ann" / "secret project").mkdir(parents=True)
    for name, text in TABLES.items():
        (folder / name).write_text(text)
    write_adata(folder / "a.h5ad")
    (folder / "bad.h5ad").write_text("not HDF5")
    return folder


def assert_private(out, tmp_path):
    content = b"".join(files_of(out).values())
    for word in ("of ann", "secret", "project", tmp_path.name, tmp_path.parent.name):
        assert word.encode() not in content


def convert_with_every_file(folder, out):
    return quietly(
        [folder / "a.h5ad", folder / "bad.h5ad"],
        out,
        skip_bad=True,
        label="cell_type",
        hierarchy={"cell_type": folder / "tree.csv"},
        rename_labels=folder / "renames.csv",
        obs_table={"donor_id": folder / "donors.csv"},
        genes=folder / "genes.txt",
        gene_map=folder / "map.csv",
        gene_positions=folder / "genes.bed",
        labels=folder / "labels.csv",
    )


@pytest.mark.parametrize("converted_again", [False, True])
def test_an_append_finds_the_files_that_the_manifest_hides(private, tmp_path, converted_again):
    convert_with_every_file(private, tmp_path / "out")
    out = shutil.move(tmp_path / "out", tmp_path / "moved/out")
    if converted_again:
        quietly(out, out, overwrite=True, encoding="packed")
    assert_private(out, tmp_path)
    shards = quietly(make_adata((2, 2, 2, 2, 4), donors=6, prefix="new"), out, append=True)
    assert shards.counts()["fourth"] == 4 and shards.obs["site"].iloc[-1] == "site 5"
    assert "small" in shards.schema.hierarchies["cell_type"].ancestors("type 4")
    assert_private(out, tmp_path)


def test_elsewhere_an_append_uses_what_is_stored_and_asks_for_the_rest(private, tmp_path):
    out = convert_with_every_file(private, tmp_path / "out").path
    assert "skipped" in (summary := run_cli("inspect", out).out) and " bad.h5ad" in summary
    private.parent.rename(tmp_path / "other")
    assert quietly(make_adata(seed=1, prefix="new"), out, append=True).counts()["type 0"] == 104
    assert_private(out, tmp_path)
    with pytest.raises(InputError, match=r"renames\.csv.*is no longer there"):
        quietly(make_adata((1, 1, 1, 1, 1), prefix="more"), out, append=True)


def test_a_list_of_files_and_like_leave_no_folder_either(private, tmp_path):
    write_files(private / "photos", ["0.png", "1.png"])
    (private / "list.txt").write_text("0.png cat\n1.png dog\n")
    quietly(private / "list.txt", tmp_path / "photos", root=private / "photos")
    assert_private(tmp_path / "photos", tmp_path)
    model = quietly(make_adata(), private / "model")
    assert_private(quietly(private / "a.h5ad", tmp_path / "out", like=model).path, tmp_path)


def test_only_a_list_with_absolute_paths_gets_a_warning_and_its_names_stay(private, tmp_path):
    write_files(private, ["0.png", "1.png"])
    (private / "list.txt").write_text("0.png cat\n1.png dog\n")
    assert "Warning" not in run_cli(private / "list.txt", tmp_path / "relative").err
    (private / "list.txt").write_text(f"0.png cat\n{private}/1.png dog\n")
    assert "names 1 file by absolute path" in run_cli(private / "list.txt", tmp_path / "out").err
    assert open_shards(tmp_path / "out").obs.index.tolist() == ["0.png", f"{private}/1.png"]


@pytest.mark.parametrize("command", ["report", "export"])
def test_a_report_and_an_export_name_no_folder_even_of_a_released_set(private, tmp_path, command):
    released = ROOT / "tests/frozen/plain"
    assert b"/tmp/tree.csv" in files_of(released)["manifest.json"]
    for number, out in enumerate([released, convert_with_every_file(private, private / "o").path]):
        (folder := tmp_path / f"published-{number}").mkdir()
        file = folder / ("a.html" if command == "report" else "a.h5ad")
        assert run_cli(command, out, file).status == 0
        assert b"tree.csv" in file.read_bytes() and b"/tmp/" not in file.read_bytes()
        assert_private(folder, tmp_path)


def test_the_token_in_the_url_of_like_is_used_and_not_saved(tmp_path):
    model = quietly(make_adata(genes=20), tmp_path / "model")
    with Proxy(from_folder(tmp_path)) as web:
        web.misbehave = lambda request: None if "TOKEN" in request.target else 403
        shards = quietly(make_adata(), tmp_path / "out", like=f"{web.url}/model?key=TOKEN")
    assert shards.var.index.equals(model.var.index)
    manifest = Path(shards.path, "manifest.json").read_text()
    assert "TOKEN" not in manifest and f"{web.url}/model" in manifest
