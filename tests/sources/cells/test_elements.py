import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from cell_inputs import annotated, assert_same, counts, read_matrix, source_of, written

from shardify import InputError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr"])
@pytest.mark.slow
def test_every_kind_of_column_and_a_named_repeating_index_come_back(tmp_path, name):
    obs = pd.DataFrame(
        {
            "text": ["NA", "01", "é🧬"],
            "category": pd.Categorical(["b", None, "b"], ["unused", "b"], ordered=True),
            "numbered": pd.Categorical([3, 1, None]),
            "flag": [True, False, True],
            "real": [0.5, np.nan, 1],
            "nullable integer": pd.array([1, None, 2**60], "Int64"),
            "nullable flag": pd.array([True, None, False], "boolean"),
            "nullable text": pd.array(["a", None, ""], "string"),
            "CD4/CD8": [1, 2, 3],
        },
        index=pd.Index(["c", "c", "d"], name="barcode", dtype=object),
    )
    path = tmp_path / name
    adata = annotated(counts(3), obs=obs.rename(columns={"CD4/CD8": "ratio"}))
    with ad.settings.override(allow_write_nullable_strings=True):
        write = adata.write_h5ad if name == "a.h5ad" else adata.write_zarr
        write(path, convert_strings_to_categoricals=False)
    if name == "a.h5ad":
        with h5py.File(path, "a") as file:
            file.move("obs/ratio", "obs/CD4/CD8")
            file["obs"].attrs["column-order"] = list(obs)
    else:
        obs = obs.rename(columns={"CD4/CD8": "ratio"})
    # Under pandas 3, anndata stores plain text as nullable text.
    ours, theirs = (frame.astype({"text": object}) for frame in (source_of(path).obs(), obs))
    pd.testing.assert_frame_equal(ours, theirs)


def test_the_habits_of_r_writers_are_understood(tmp_path):
    path = written(tmp_path / "a.h5ad", counts(3))
    with h5py.File(path, "a") as file:
        del file["obs"]
        obs = file.create_group("obs")
        obs.attrs.update({"_index": np.array([b"_index"]), "column-order": np.bytes_("type")})
        obs["_index/values"], obs["_index/mask"] = np.array([b"a", b"b", b"NA"]), np.int8([0, 0, 1])
        obs["type/codes"] = np.int32([0, -(2**31), 0])
        obs["type/categories"] = np.bytes_("γδ T".encode())
        obs["type"].attrs["ordered"] = np.int8([0])
        file["var"].attrs["column-order"] = h5py.Empty("f8")
        file["X"].attrs.update({"encoding-type": np.array([b"csr_matrix"]), "shape": [3.0, 40.0]})
    source = source_of(path)
    expected = pd.DataFrame(
        {"type": pd.Categorical(["γδ T", None, "γδ T"])}, pd.Index(["a", "b", ""], dtype=object)
    )
    pd.testing.assert_frame_equal(source.obs(), expected)
    assert_same(read_matrix(source, tmp_path), counts(3))


def test_a_text_of_fixed_length_may_hold_a_zero_byte(tmp_path):
    path = written(tmp_path / "a.h5ad", counts(3))
    with h5py.File(path, "a") as file:
        file["obs/note"] = np.array([b"a\0b", b"", "é".encode()])
        file["obs"].attrs["column-order"] = ["note"]
    assert source_of(path).obs()["note"].tolist() == ["a\0b", "", "é"]


def test_an_unknown_kind_of_column_is_named(tmp_path):
    path = written(tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        file.create_group("obs/odd").attrs["encoding-type"] = "awkward-array"
        file["obs"].attrs["column-order"] = ["odd"]
    with pytest.raises(InputError, match="stores obs/odd as 'awkward-array'"):
        source_of(path).obs()
