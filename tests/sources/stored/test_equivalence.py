"""Converting a shard set with some options equals converting its inputs with them."""

import numpy as np
import pandas as pd
import pytest
from stored_cases import STORED, by_name, quietly

pytestmark = pytest.mark.slow


def gene(number):
    return f"ENSG{number:011d}"


def random_options(rng, folder, names):
    """At most one choice from each group of options."""
    tables = {
        "genes.txt": "\n".join(gene(n) for n in [0, *rng.permutation(np.arange(1, 33))[:19]]),
        "map.csv": f"old,new\n{gene(3)},{gene(4)}\n{gene(5)},{gene(77)}\n",
        "renames.csv": "old,new\ntype 1,type 0\ntype 2,a type\ntype 3,unknown\n",
        "labels.csv": pd.DataFrame(
            {"cell": names, "cell_type": rng.choice(["type 0", "type 9"], len(names))}
        ).to_csv(index=False),
        "tissues.csv": "tissue,organ\nlung,chest\ngut,belly\n",
    }
    for name, text in tables.items():
        (folder / name).write_text(text)
    groups = [
        [
            {"label": "tissue"},
            {"label": ["cell_type", "tissue"]},
            {"no_label": True},
            {"rename_labels": folder / "renames.csv"},
            {"roll_up": "small"},
            {"roll_up": 15},
            {"labels": folder / "labels.csv"},
        ],
        [{"obs_table": {"tissue": folder / "tissues.csv"}}, {"obs_alias": {"donor_id": "donor"}}],
        [
            {"genes": "intersection"},
            {"genes": 0.6},
            {"genes": folder / "genes.txt"},
            {"gene_map": folder / "map.csv"},
        ],
        [
            {"where": "age != 40 and tissue != 'gut'"},
            {"where": "_source != 'in1.h5ad' or age < 30"},
            {"where": "_source != 'in0.h5ad' and _row != 3"},
        ],
        [{"min_genes": 8}, {"min_counts": 25}, {"max_mito": 0.1}],
        [{"min_class_size": 6}, {"max_per_class": 9}],
        [
            {"val": 0.2, "test": 0.1},
            {"val": 0.3, "split_by": "_source"},
            {"test_where": "age > 70"},
            {"split_blocks": "4,2,2,1"},
        ],
        [{"encoding": "plain"}],
    ]
    chosen = (group[rng.integers(len(group))] for group in groups if rng.random() < 0.6)
    return {name: value for options in chosen for name, value in options.items()}


@pytest.mark.parametrize("seed", range(8))
def test_a_shard_set_converts_as_its_inputs_do(atlas, tmp_path, seed):
    options = random_options(np.random.default_rng(seed), tmp_path, atlas.shards.obs.index)
    first = dict(atlas.options)
    if options.keys() & {"val", "test_where", "split_blocks"}:
        del first["val_where"]
    direct = quietly(atlas.inputs, tmp_path / "direct", **first | options)
    again = quietly(atlas.shards.path, tmp_path / "again", **options)
    # A random split breaks ties by class code, and only the shard set keeps an emptied class.
    splits = "val" not in options or again.classes == direct.classes
    assert by_name(again, splits=splits) == by_name(direct, splits=splits), options
    assert again.obs.index.equals(direct.obs.index)
    pd.testing.assert_frame_equal(again.var, direct.var, check_categorical=False)
    assert again.fields == direct.fields


@pytest.mark.parametrize("genes", [None, "intersection"])
def test_merged_appended_and_joined_sets_equal_one_conversion(atlas, tmp_path, genes):
    options = STORED | {"val_where": "age < 30"}
    expected = by_name(quietly(atlas.inputs, tmp_path / "direct", genes=genes, **options))
    a = quietly(atlas.inputs[:2], tmp_path / "a", encoding="packed", **options)
    b = quietly(atlas.inputs[2], tmp_path / "b", **options)
    assert by_name(quietly([a, b.path], tmp_path / "merged", genes=genes)) == expected
    with_file = quietly([a, atlas.inputs[2]], tmp_path / "with file", genes=genes, **options)
    assert by_name(with_file) == expected
    parts = quietly(b, a.path, append=True, encoding="plain")
    assert by_name(quietly(parts, tmp_path / "joined", genes=genes)) == expected
    if genes is None:
        assert by_name(parts) == expected
