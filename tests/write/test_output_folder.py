"""What may be in the output folder, and what replaces it."""

import pytest
from builders import files_of, run_cli, write_adata

from shardify import InputError, ShardifyError, convert, open_shards


@pytest.fixture
def converted(tmp_path):
    """Two inputs, and the shard set made from the first."""
    write_adata(tmp_path / "a.h5ad")
    write_adata(tmp_path / "b.h5ad", (9, 9), seed=1)
    convert(tmp_path / "a.h5ad", tmp_path / "out", val=0.2, quiet=True)
    return tmp_path / "a.h5ad", tmp_path / "b.h5ad", tmp_path / "out"


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "train/mine.tar", "a/b/c"])
def test_a_folder_that_holds_anything_else_is_refused_and_untouched(tmp_path, name):
    write_adata(tmp_path / "a.h5ad")
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(InputError, match=name.split("/")[0]):
        convert(tmp_path / "a.h5ad", tmp_path / "out", overwrite=True, quiet=True)
    assert files_of(tmp_path / "out") == {name: b"{}"}
    assert not (tmp_path / "out/.shardify").exists()


def test_a_file_of_the_users_among_the_tars_stops_an_overwrite(converted):
    _, b, out = converted
    (out / "train/model.pt").write_text("weights")
    with pytest.raises(InputError, match=r"train/model\.pt"):
        convert(b, out, overwrite=True, quiet=True)


@pytest.mark.slow
def test_a_shard_set_is_replaced_only_when_asked_and_then_wholly(converted, tmp_path):
    _, b, out = converted
    with pytest.raises(InputError, match="--overwrite"):
        convert(b, out, quiet=True)
    convert(b, out, overwrite=True, quiet=True)
    convert(b, tmp_path / "fresh", quiet=True)
    assert files_of(out) == files_of(tmp_path / "fresh")
    assert sorted(path.name for path in out.iterdir()) == ["manifest.json", "meta", "train"]


@pytest.mark.slow
def test_overwriting_with_the_same_content_repairs_damage(converted):
    a, _, out = converted
    before = files_of(out)
    first, second, *_ = out.glob("train/*")
    first.unlink()
    second.write_bytes(bytes(second.stat().st_size))
    convert(a, out, val=0.2, overwrite=True, quiet=True)
    assert files_of(out) == before


def test_a_failed_overwrite_leaves_the_old_set(converted):
    _, b, out = converted
    before = files_of(out)
    with pytest.raises(InputError):
        convert(b, out, overwrite=True, min_genes=1000, quiet=True)
    assert files_of(out) == before


def test_an_unfinished_overwrite_never_lets_a_later_run_replace_the_set(converted, serial_executor):
    a, b, out = converted
    with pytest.raises(KeyboardInterrupt):
        convert(b, out, overwrite=True, executor=serial_executor(1), quiet=True)
    for path in (a, b):
        with pytest.raises(InputError, match="--overwrite"):
            convert(path, out, quiet=True)
    assert len(open_shards(out)) == 58


@pytest.mark.slow
def test_a_second_run_on_the_folder_is_refused_and_the_first_ends_well(converted, serial_executor):
    a, b, out = converted

    class StartsASecondRun(serial_executor):
        def submit(self, *call):
            with pytest.raises(ShardifyError, match="Another shardify is writing"):
                convert(a, out, overwrite=True, quiet=True)
            return super().submit(*call)

    assert len(convert(b, out, overwrite=True, executor=StartsASecondRun(), quiet=True)) == 18
    assert run_cli("verify", out).status == 0


@pytest.mark.slow
def test_a_task_that_outlives_its_job_writes_nothing(converted, serial_executor):
    a, b, out = converted
    with pytest.raises(KeyboardInterrupt):
        convert(a, out, overwrite=True, executor=(first := serial_executor(1)), quiet=True)
    ((function, args),) = first.calls

    class RunsTheOldTaskToo(serial_executor):
        def submit(self, *call):
            with pytest.raises(ShardifyError, match="does not find the job"):
                function(*args)
            return super().submit(*call)

    assert len(convert(b, out, overwrite=True, executor=RunsTheOldTaskToo(), quiet=True)) == 18
