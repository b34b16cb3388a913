"""An append takes only what is new at a known path, and stores no duplicate without a warning."""

import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
from builders import files_of, make_adata, run_cli, write_adata
from other_inputs import write_chunk, write_files, write_session, write_tar

from shardify import InputError, ShardifyWarning, convert, preview

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")

PHOTOS = ["cat/0.png", "cat/1.png", "dog/0.png"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Each of these writes one kind of input, whose samples depend on `version`, and returns its path.


def folder(version):
    for name in PHOTOS:
        write_files(Path("in"), [name])
        Path("in", name).write_bytes(f"{name} {version}".encode())
    return "in"


def file_list(version):
    folder(version)
    Path("list.txt").write_text("".join(f"in/{name} {name[:3]}\n" for name in PHOTOS))
    return "list.txt"


def npz(version):
    write_chunk(Path("in/pos/0.npz"), seed=version, save=np.savez)
    return "in"


def tar(version):
    write_tar(Path("0.tar"), {"a.txt": b"%d" % version, "a.cls": b"1"})
    return "0.tar"


def session(version):
    write_session(Path("in/day"), seed=version)
    return "in"


def zarr(version):
    adata = make_adata()
    adata.X.data += version
    adata.write_zarr("a.zarr")
    return "a.zarr"


@pytest.mark.filterwarnings("ignore:Writing zarr")
@pytest.mark.parametrize("write", [folder, file_list, npz, tar, session, zarr])
@pytest.mark.slow
def test_a_path_is_refused_until_it_holds_other_samples(write):
    size = len(convert(given := write(0), "out", quiet=True))
    for version in (1, 2):
        before = files_of("out")
        with pytest.raises(InputError, match="already in") as caught:
            convert(given, "out", append=True, quiet=True)
        assert preview(given, "out", append=True)["problems"] == [str(caught.value)]
        assert files_of("out") == before
        assert len(convert(write(version), "out", append=True, quiet=True)) == size * (version + 1)


@pytest.mark.slow
def test_only_the_new_files_of_a_folder_that_has_grown_are_added():
    write_files(Path("in"), PHOTOS)
    convert("in", "out", quiet=True)
    write_files(Path("in"), ["cat/2.png", "bird/0.png"])
    Path("in/dog/0.png").write_bytes(b"retaken")
    messages = run_cli("plan", "in", "out", "--append").err
    assert "2 of the 5 files of in are already in" in messages
    for step in ("prepare", "encode"):
        assert run_cli("task", "out", step).status == 0
    assert "Carrying on" in run_cli("in", "out", "--append").err
    write_files(Path("in"), ["dog/1.png"])
    with pytest.warns(ShardifyWarning, match="5 of the 6 files"):
        shards = convert("in", "out", append=True, quiet=True)
    stored = [shards[row]["image"].decode() for row in range(len(shards))]
    assert stored == [*PHOTOS, "bird/0.png", "cat/2.png", "retaken", "dog/1.png"]


def test_files_that_a_filter_dropped_are_not_new():
    write_files(Path("in"), PHOTOS)
    convert("in", "out", max_per_class=1, quiet=True)
    with pytest.raises(InputError, match="already in"):
        convert("in", "out", append=True, quiet=True)


@pytest.mark.slow
def test_only_the_new_inputs_of_a_folder_that_has_grown_are_added():
    Path("in").mkdir()
    write_adata("in/a.h5ad")
    convert("in", "out", quiet=True)
    write_adata("in/b.h5ad", (5, 5), seed=1, prefix="b")
    with pytest.warns(ShardifyWarning, match=r"Left out, being already in .*'a\.h5ad'"):
        shards = convert("in", "out", append=True, quiet=True)
    assert shards.obs["_source"].value_counts().to_dict() == {"a.h5ad": 58, "b.h5ad": 10}


def test_an_input_under_another_filter_is_refused_with_a_remedy_that_works():
    write_adata("a.h5ad")
    first = len(convert("a.h5ad", "out", where="_row < 20", quiet=True))
    with pytest.raises(InputError, match=r"dropped 38 samples .* NEW \S*out --overwrite"):
        convert("a.h5ad", "out", where="_row >= 20", append=True, quiet=True)
    convert("a.h5ad", "new", where="_row >= 20", quiet=True)
    with pytest.warns(ShardifyWarning, match="Samples that both have kept"):
        merged = convert(["out", "new"], "out", overwrite=True, quiet=True)
    assert (first, len(merged), merged.obs.index.nunique()) == (20, 58, 58)


@pytest.mark.parametrize("how", ["renamed", "copied"])
def test_stored_files_under_another_name_or_in_another_folder_get_a_warning(how):
    write_files(Path("in"), PHOTOS)
    convert("in", "out", quiet=True)
    if how == "renamed":
        shutil.rmtree("in/cat")
        given = Path("in/dog").rename("in/wolf").parent
    else:
        shutil.copytree("in/dog", "more/dog")
        given = Path("more")
    write_files(given, ["bird/0.png"])
    with pytest.warns(ShardifyWarning, match="1 of the 2 new samples has the same content"):
        convert(given, "out", append=True, quiet=True)


@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.slow
def test_stored_cells_among_new_ones_get_a_warning_and_a_shared_barcode_does_not(encoding):
    old = make_adata()
    convert(old, "out", encoding=encoding, quiet=True)
    mixed = ad.concat([old[:3], make_adata(seed=1)[3:]])[:, ::-1].copy()
    with pytest.warns(ShardifyWarning, match="3 of the 58 new .* 'cell0', 'cell1', 'cell2'"):
        convert(mixed, "out", append=True, quiet=True)


@pytest.mark.filterwarnings("ignore:Field 'a' has shape")
@pytest.mark.parametrize("new", [{"a": np.ones(2)}, {"b": np.ones(3)}], ids=["shape", "field"])
def test_a_sample_with_a_stored_name_may_differ_in_its_fields(new):
    convert([{"a": np.ones(3)}], "out", no_label=True, quiet=True)
    shards = convert([new], "out", append=True, quiet=True)
    assert all(shards[1][name].tolist() == value.tolist() for name, value in new.items())
