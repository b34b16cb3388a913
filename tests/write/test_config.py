"""Options from a TOML file."""

import pytest
from builders import documented_flags, files_of, make_adata, run_cli, write_adata
from stock import manifest_of

from shardify import InputError, convert

CONFIG = """\
label = ["cell_type", "donor_id"]
shard-size = "1MB"

[splits]
val = 0.2
seed = 4
"""


@pytest.mark.slow
def test_a_config_file_does_what_flags_do_and_the_manifest_records_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_adata("a.h5ad")
    (tmp_path / "c.toml").write_text(CONFIG)
    run_cli("a.h5ad", "one", "--config", "c.toml")
    flags = "--label cell_type --label donor_id --shard-size 1MB --val 0.2 --seed 4"
    run_cli("a.h5ad", "two", *flags.split())
    assert files_of("one") == files_of("two")
    recorded = manifest_of("one")["parts"][0]["provenance"]["options"]
    flags = ["--" + name.rstrip("_").replace("_", "-") for name in recorded]
    # Options that release 0.1 lacks are recorded only when they are used.
    later = "--indices --var --cells-in --obsp --modality --obs-table --obs-alias --gene-map"
    later += " --train-where --combination-separator"
    documented = documented_flags()[: documented_flags().index("--overwrite")]
    assert flags == [flag for flag in documented if flag not in later.split()]
    assert (recorded["val"], recorded["shard_size"]) == (0.2, 1_000_000)

    assert run_cli("a.h5ad", "three", "--config", "c.toml", "--no-label", "--seed", 0).status == 0
    recorded = manifest_of("three")["parts"][0]["provenance"]["options"]
    assert (recorded["label"], recorded["seed"], recorded["val"]) == ([], 0, 0.2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-8"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.slow
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "c.toml").write_text(CONFIG, encoding, newline=newline)
    convert(make_adata((20,), donors=1), tmp_path / "out", config=path, quiet=True)
    recorded = manifest_of(tmp_path / "out")["parts"][0]["provenance"]["options"]
    expected = {"label": ["cell_type", "donor_id"], "shard_size": 1_000_000, "val": 0.2, "seed": 4}
    assert expected.items() <= recorded.items()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("lable = 'a'", "Did you mean 'label'"),
        ("label = cell_type", "not valid TOML"),
        ("seed =\xa01", "non-breaking"),
        ("val = -1", "--val must be"),
        ("seed = 1\n[a]\nSeed = 2", "twice"),
        ("overwrite = 'yes'", "true or false"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("a." * 1500 + "a = 1", "option"),
    ],
    ids=range(8),
)
def test_a_bad_config_names_the_file_and_the_cause(tmp_path, text, cause):
    (path := tmp_path / "c.toml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=rf"c\.toml.*{cause}"):
        convert(make_adata(), tmp_path / "out", config=path)


@pytest.mark.parametrize("name", ["inherited_files", "cls", "run", "output"])
def test_internal_names_are_not_options(tmp_path, name):
    with pytest.raises(InputError, match=f"There is no option '{name}'"):
        convert(make_adata(), tmp_path, **{name: ["a"]})
