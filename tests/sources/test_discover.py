import json
import logging
import shutil

import h5py
import numpy as np
import pytest
from cell_inputs import annotated, assert_same, counts, read_matrix, source_of, written

from shardify import InputError, ShardifyWarning
from shardify._sources.discover import describe, discover, revive
from shardify._sources.options import ReadOptions


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return written(tmp_path_factory.mktemp("template") / "a.h5ad")


@pytest.fixture
def make(template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def make(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(template, tmp_path / name)

    return make


def names(*inputs, **options):
    return [source.name for source in discover(inputs, ReadOptions(**options)).sources]


@pytest.mark.slow
def test_inputs_keep_their_order_and_folders_and_globs_are_sorted(make):
    make("z.h5ad", "d/b.h5ad", "d/a/c.h5ad", "d/._b.h5ad", "g/2.h5ad", "g/1.h5ad")
    assert names("z.h5ad", "d", "g/*.h5ad") == ["z.h5ad", "c.h5ad", "b.h5ad", "1.h5ad", "2.h5ad"]
    assert names("d/**/*.h5ad") == ["c.h5ad", "b.h5ad"]


def test_braces_expand_in_order_and_every_name_must_exist(make):
    make("p-008.h5ad", "p-009.h5ad", "p-010.h5ad")
    assert names("p-{010..008}.h5ad") == ["p-010.h5ad", "p-009.h5ad", "p-008.h5ad"]
    with pytest.raises(InputError, match=r"p-011\.h5ad does not exist"):
        names("p-{008..011}.h5ad")


def test_a_name_that_exists_is_never_a_pattern(make):
    odd = ["[a].h5ad", "{a,b}.h5ad", "@a.h5ad", "~a.h5ad"]
    make("a.h5ad", "b.h5ad", *odd)
    assert names(*odd) == odd


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_gives_paths_and_patterns_from_its_folder_or_the_working_one(
    make, tmp_path, encoding
):
    make("d[1]/b.h5ad", "d[1]/x/a 1.h5ad", "top.h5ad")
    text = '# inputs\r\n "b.h5ad" \r\n\r\nx/*.h5ad\r\ntop.h5ad\r\n'
    (tmp_path / "d[1]/paths.txt").write_bytes(text.encode(encoding))
    assert names("@d[1]/paths.txt") == ["b.h5ad", "a 1.h5ad", "top.h5ad"]
    make("b.h5ad")
    with pytest.raises(InputError, match="both beside the list and in the working directory"):
        names("@d[1]/paths.txt")


def test_names_are_short_unique_and_the_same_from_any_directory(make, monkeypatch):
    make("one/outs/m.h5ad", "two/outs/m.h5ad", "two/n.h5ad")
    expected = ["one/outs/m.h5ad", "n.h5ad", "two/outs/m.h5ad"]
    assert names("one", "two") == expected
    monkeypatch.chdir("one/outs")
    assert names("m.h5ad", "../../two") == expected


def test_an_input_given_twice_is_an_error_under_any_name(make, tmp_path):
    make("d/a.h5ad")
    (tmp_path / "link.h5ad").symlink_to("d/a.h5ad")
    adata = annotated()
    for inputs in (["d", "d/a.h5ad"], ["d/a.h5ad", "link.h5ad"], [adata, adata]):
        with pytest.raises(InputError, match="is given twice"):
            names(*inputs, skip_bad=True)


def test_a_link_back_to_a_folder_above_is_not_followed(make, tmp_path):
    make("d/e/a.h5ad")
    (tmp_path / "d/e/up").symlink_to(tmp_path / "d")
    assert names("d") == ["a.h5ad"]


@pytest.mark.parametrize(
    ("item", "options", "message"),
    [
        ("atlsa.h5ad", {}, "does not exist. Did you mean 'atlas.h5ad'"),
        ("*.zarr", {}, "No file matches"),
        ("{0..99999999999}.h5ad", {}, "more than 1,000,000 paths"),
        ("{a.h5ad", {}, "does not exist"),
        ("s4://bucket/a.h5ad", {}, "which fsspec does not know"),
        ("", {}, "is not a path"),
        ("@none.txt", {}, "none.txt does not exist"),
        ("@blank.bin", {}, "lists no paths"),
        ("blank.bin", {}, "is not in a format that shardify recognises"),
        (".", {"from_": "mtx"}, "holds no mtx input"),
        ("atlas.h5ad", {"from_": "10x"}, "holds no Cell Ranger matrix"),
        ("atlas.h5ad", {"root": "."}, "--root applies to files inputs, not to h5ad"),
        (7, {}, "is not an input"),
    ],
)
def test_a_wrong_request_gets_the_cause(make, tmp_path, item, options, message):
    make("atlas.h5ad")
    (tmp_path / "blank.bin").touch()
    with pytest.raises(InputError, match=message):
        names(item, **options)


def test_hdf5_files_are_told_apart_by_content(make, tmp_path, caplog):
    make("d/cells.h5", "download")
    with h5py.File(tmp_path / "d/molecule_info.h5", "w") as file:
        file["umi"] = [1]
    with caplog.at_level(logging.INFO, "shardify"):
        assert names("d", "download") == ["cells.h5", "download"]
    assert "molecule_info.h5" in caplog.text


def test_a_folder_with_raw_and_filtered_copies_is_refused(make):
    make("outs/raw_feature_bc_matrix.h5", "outs/filtered_feature_bc_matrix.h5")
    with pytest.raises(InputError, match="the same cells twice"):
        names("outs")


def test_bad_files_stop_a_run_or_are_all_listed_or_are_skipped(make, tmp_path):
    make("a.h5ad", "c.h5ad")
    (tmp_path / "b.h5ad").write_text("<html>Not found</html>")
    with h5py.File(tmp_path / "c.h5ad", "a") as file:
        del file["obs/_index"]
    with pytest.raises(InputError, match=r"b\.h5ad"):
        names(".")
    problems = []
    found = discover([".", "none.h5ad"], ReadOptions(), problems=problems)
    assert (len(found.sources), len(problems), found.skipped) == (1, 3, {})
    with pytest.warns(ShardifyWarning, match="Left out"):
        found = discover(["."], ReadOptions(skip_bad=True))
    assert list(found.skipped) == [str(tmp_path / "b.h5ad"), str(tmp_path / "c.h5ad")]
    with pytest.raises(InputError, match="No input can be read"):
        names("b.h5ad", skip_bad=True)


def test_a_described_source_is_revived_with_its_decisions(tmp_path, caplog):
    path = written(tmp_path / "a.h5ad", counts().log1p(), layers={"counts": counts()})
    source = source_of(path, layer="counts")
    with caplog.at_level(logging.INFO, "shardify"):
        again = revive(json.loads(json.dumps(describe(source))))
        assert_same(read_matrix(again, tmp_path), counts())
    assert (again.name, again.fields(), caplog.messages) == (source.name, source.fields(), [])


def test_objects_are_named_by_kind_and_sources_pass_through(make):
    make("a.h5ad")
    own, rows = source_of("a.h5ad"), ({"v": np.ones(2)} for _ in range(3))
    sources = discover([annotated(), own, annotated(), rows], ReadOptions()).sources
    assert [source.name for source in sources] == ["AnnData 1", "a.h5ad", "AnnData 2", "iterable"]
    assert sources[1] is own
    assert len(sources[3].obs()) == 3


def test_other_formats_are_found_named_apart_and_revived(tmp_path):
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        np.savez(tmp_path / folder / "0.npz", signal=np.ones((4, 2)))
    sources = discover([tmp_path / "one", tmp_path / "two"], ReadOptions()).sources
    assert [source.name for source in sources] == ["one/0.npz", "two/0.npz"]
    again = revive(json.loads(json.dumps(describe(sources[1]))))
    assert (again.name, len(again.obs())) == ("two/0.npz", 4)
    with pytest.raises(InputError, match="--counts applies to"):
        names(tmp_path / "one", counts="X")
