import pandas as pd
import pytest
from other_inputs import (
    classes_of,
    loaded_samples,
    mutations,
    samples_of,
    sources_of,
    write_files,
)

from shardify import InputError, ShardifyWarning

NAMES = ["a/my photo 1.jpg", "a/v1.b 2.JPG", "b/é.png", "b/4.jpg"]
LABELS = ["NA", "01", "1", "St.Bernard dog"]


def listed(form, above="", end="\n"):
    return above + "".join(form.format(*row) + end for row in zip(NAMES, LABELS, strict=True))


SAVED = {
    "plain.txt": listed("{} {}"),
    "windows.txt": listed("{} {}", "\ufeff", "\r\n\r\n"),
    "spaced.txt": listed("  {}    {} "),
    "quoted.txt": listed('"{}" "{}"'),
    "heading.txt": listed("{} {}", "My images\n\npath label\n"),
    "tabs.txt": listed("{}\t{}"),
    "commas.txt": listed("{},{}"),
    "spaces.csv": listed("{} {}"),
    "bare.csv": listed("{},{}"),
    "reversed.csv": listed("{1};{0}"),
    "named.csv": listed("{1}, x, {0}", "Report\nClass, Notes, File Name\n"),
    "foreign.tsv": listed("{}\t{}", "Foto\tTier\n"),
}


@pytest.fixture
def root(tmp_path):
    write_files(tmp_path, NAMES)
    return tmp_path


def write(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize("name", SAVED)
def test_a_list_is_the_same_however_it_was_saved(root, name):
    (source,) = sources_of(write(root / name, SAVED[name]))
    labels = source.obs()[source.default_label()[0]]
    assert labels.to_dict() == dict(zip(NAMES, LABELS, strict=True))
    extensions = ["jpg", "jpg", "png", "jpg"]
    expected = [{"image": (e, n.encode())} for e, n in zip(extensions, NAMES, strict=True)]
    assert samples_of(source, 1, 4, memory=1000) == expected[1:]


def test_paths_spelled_by_another_system_are_found(converted, tmp_path):
    write_files(tmp_path, ["a/e\u0301.jpg", "b/é.jpg"])
    shards = converted(write(tmp_path / "l.txt", "a\\é.jpg 0\nb/e\u0301.jpg 1\n"))
    assert [s["image"].decode() for s in loaded_samples(shards)] == ["a/e\u0301.jpg", "b/é.jpg"]


def test_a_tables_other_columns_are_kept_and_its_split_is_used(root):
    table = {"path": NAMES, "label": [3, 1, 2, 10], "Split": ["train"] * 3 + ["val"]}
    table |= {"weight": [0.5, 1.0, 2.5, None], "zip": ["01", "02", "10", "11"]}
    pd.DataFrame(table).to_csv(root / "l.csv", index=False)
    (source,) = sources_of(root / "l.csv")
    assert source.default_split() == "Split"
    expected = pd.DataFrame(table).set_index("path").rename_axis(None)
    pd.testing.assert_frame_equal(source.obs(), expected)


def test_lists_named_for_splits_give_them(converted, root):
    lists = [write(root / f"{split}.txt", f"{NAMES[0]} 0") for split in ("train", "val")]
    assert converted(*lists).obs["split"].tolist() == ["train", "val"]


def test_a_list_may_have_no_labels(root):
    (source,) = sources_of(write(root / "l.txt", listed("{}")))
    assert (source.obs().index.tolist(), source.default_label()) == (NAMES, ())


def test_a_folder_for_each_class_may_be_under_splits(converted, tmp_path):
    names = ["train/cat/2.wav", "train/cat/10.wav", "train/dog/x/1.wav", "val/cat/1.wav"]
    write_files(tmp_path, [*names, "README.md", "train/cat/.DS_Store"])
    shards = converted(tmp_path)
    assert loaded_samples(shards) == [{"audio": name.encode()} for name in names]
    assert classes_of(shards) == ["cat", "cat", "dog", "cat"]
    assert shards.obs["_split"].tolist() == ["train"] * 3 + ["val"]


def test_other_files_keep_their_own_extensions(converted, tmp_path):
    write_files(tmp_path, ["a/scan.nii.gz", "a/v1.2.gz", "b/plain", "b/x.png"])
    (field,) = converted(tmp_path).schema.fields
    assert (field.name, field.extensions) == ("file", ("bin", "gz", "nii.gz", "png"))


def test_paths_start_at_the_root_or_the_list_or_the_current_folder(root, monkeypatch):
    (root / "lists").mkdir()
    path = write(root / "lists/l.txt", SAVED["plain.txt"])
    with pytest.raises(InputError, match=r"None of the 4 files.*--root"):
        sources_of(path)
    assert len(samples_of(*sources_of(path, root=root))) == 4
    monkeypatch.chdir(root)
    (source,) = sources_of(path)
    monkeypatch.chdir(root / "a")
    assert len(samples_of(source)) == 4


def test_all_missing_files_are_reported_at_once_or_skipped(converted, root):
    path = write(root / "l.txt", SAVED["plain.txt"])
    (root / NAMES[0]).unlink()
    (root / NAMES[2]).unlink()
    with pytest.raises(InputError) as raised:
        converted(path)
    assert [line.strip() for line in str(raised.value).splitlines()[1:]] == NAMES[::2]
    with pytest.warns(ShardifyWarning, match="Left out"):
        shards = converted(path, skip_bad=True)
    assert shards.obs["label"].tolist() == LABELS[1::2]
    assert loaded_samples(shards) == [{"image": name.encode()} for name in NAMES[1::2]]


def test_repeated_and_empty_files_get_a_warning(converted, root):
    (root / "b/4.jpg").write_bytes(b"")
    with pytest.warns(ShardifyWarning) as warned:
        converted(write(root / "l.txt", "b/4.jpg 0\nb/4.jpg 1\n"))
    assert "1 empty file:" in str(warned[0].message)
    assert "1 file more than once" in str(warned[1].message)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
@pytest.mark.parametrize("name", ["plain.txt", "quoted.txt", "bare.csv", "named.csv"])
def test_a_damaged_list_gives_listed_files_or_an_error_that_names_it(root, name):
    for data in mutations(SAVED[name].encode(), 120, b',;\t"\n\r #./\\a\xff\0'):
        (root / name).write_bytes(data)
        try:
            (source,) = sources_of(root / name)
        except InputError as error:
            assert name in str(error)
        else:
            assert len(samples_of(source)) == len(source.obs()) > 0


def test_a_row_without_a_file_is_named(converted, root):
    with pytest.raises(InputError, match="names no file in 1 row, starting with row 2"):
        converted(write(root / "l.csv", "path,label\nb/4.jpg,a\n,b\n"))


def test_a_second_column_of_files_gets_a_note_and_is_no_label(tmp_path, caplog):
    write_files(tmp_path, ["0.jpg", "0.png", "1.jpg", "1.png"])
    (path := tmp_path / "pairs.csv").write_text("photo,mask\n0.jpg,0.png\n1.jpg,1.png\n")
    with caplog.at_level("INFO", "shardify"):
        (source,) = sources_of(path)
    assert "such as '0.jpg'. The column 'mask' names files too" in caplog.text
    assert source.default_label() == ()


def test_paths_that_fit_two_folders_and_a_root_without_effect_get_a_warning(
    converted, tmp_path, monkeypatch
):
    write_files(tmp_path, ["cat/0.png", "data/cat/0.png"])
    (tmp_path / "data/list.txt").write_text("cat/0.png cat\n")
    monkeypatch.chdir(tmp_path)
    with pytest.warns(ShardifyWarning, match="fit both its own folder and the current one"):
        assert loaded_samples(converted("data/list.txt")) == [{"image": b"data/cat/0.png"}]
    with pytest.warns(ShardifyWarning, match="--root is for lists"):
        converted("cat", root="data")
