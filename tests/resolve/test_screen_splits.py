"""`--train-where` and `--combination-separator`."""

from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from obs_sources import Rows, samples, split_names, table

from shardify import InputError, ShardifyWarning

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")

DRUGS = {"train_where": "drug == 'DMSO'", "val": 0.15, "test": 0.15}
GENES = {
    "label": "condition",
    "split_by": "condition",
    "combination_separator": "+",
    "train_where": "condition == 'ctrl'",
}


def drug_screen(drugs=range(20), name="a"):
    pairs = list(product(["DMSO", *(f"drug {number}" for number in drugs)], range(12)))
    drug, line = zip(*np.repeat(pairs, np.arange(len(pairs)) // 12 % 5 + 2, axis=0), strict=True)
    return samples(name, drug=drug, line=line)


def gene_screen(rng, genes, name="a", controls=50):
    """Singles in each of GEARS's spellings, and a third of the pairs, some in both orders."""
    singles = [rng.choice([gene, f"{gene}+ctrl", f"ctrl+{gene}"]) for gene in genes * 2]
    pairs = [pair for pair in combinations(genes, 2) if rng.random() < 1 / 3]
    values = singles + [f"{a}+{b}" for a, b in pairs] + [f"{b} + {a}" for a, b in pairs[::4]]
    column = [*np.repeat(values, rng.integers(2, 9, len(values))), *["ctrl"] * controls]
    return samples(name, condition=column)


def members_of(obs, control="ctrl"):
    return pd.Series(
        [frozenset(map(str.strip, value.split("+"))) - {control} for value in obs["condition"]],
        obs.index,
    )


def check_combinations(obs, control="ctrl"):
    """Check what holds for any split of combinations, and return each split's members."""
    members = members_of(obs, control)
    assert obs["_split"].groupby(members.map(sorted).map(str).to_numpy()).nunique().max() == 1
    assert set(obs["_split"][(members.map(len) == 0).to_numpy()]) == {"train"}
    found = {
        split: set().union(*members[(obs["_split"] == split).to_numpy()])
        for split in ("train", "val", "test")
    }
    assert obs["_seen"].tolist() == [len(some & found["train"]) for some in members]
    # A single is held out only with its member, which then occurs in no earlier split.
    for some, split in zip(members, obs["_split"], strict=True):
        if len(some) == 1 and split != "train":
            assert not some & found["train"]
            assert split == "val" or not some & found["val"]
    return found


@pytest.mark.parametrize("split_by", [["drug"], ["line"], ["drug", "line"]])
@pytest.mark.parametrize("label", ["drug", ("drug", "line")])
def test_groups_are_held_out_whole_and_controls_stay(convert, split_by, label):
    obs = convert(drug_screen(), label=label, split_by=split_by, **DRUGS).obs
    assert set(obs.query("drug == 'DMSO'")["_split"]) == {"train"}
    treated = obs.query("drug != 'DMSO'")
    assert treated.groupby(split_by, observed=True)["_split"].nunique().max() == 1
    shares = obs["_split"].value_counts(normalize=True)
    assert shares[["val", "test"]].tolist() == pytest.approx([0.15, 0.15], abs=0.03)


@pytest.mark.parametrize(
    ("label", "share"), [("drug", 0.1), ("line", 0.3), (("drug", "line"), 0.3)]
)
def test_held_out_pairs_leave_each_drug_and_line_in_train(convert, label, share):
    lines = np.repeat(range(8), [20, 10, 8, 6, 5, 4, 3, 2])
    drug, line = zip(*product(["DMSO", *"ABCDEFGHIJKLMNOPQRST"], lines), strict=True)
    options = DRUGS | {"split_by": ["drug", "line"], "val": share, "test": share}
    obs = convert(samples(drug=drug, line=line), label=label, **options).obs
    train, test = (obs.query(f"drug != 'DMSO' and _split == '{s}'") for s in ("train", "test"))
    assert (train["drug"].nunique(), train["line"].nunique()) == (20, 8)
    assert test["line"].nunique() > 4
    assert len(test) / len(obs) == pytest.approx(share, abs=0.01)


def test_donors_that_are_named_within_a_study_can_be_held_out(convert):
    source = samples(
        drug=["DMSO", "A", "B"] * 20, donor=np.arange(60) // 3, study=[0] * 30 + [1] * 30
    )
    obs = convert(source, label="drug", split_by=["study", "donor"], **DRUGS).obs
    assert obs["_split"].value_counts()[["val", "test"]].tolist() == [8, 8]


def test_each_seed_holds_out_other_drugs(convert):
    held_out = set()
    for seed in range(4):
        obs = convert(drug_screen(), label="drug", split_by="drug", seed=seed, **DRUGS).obs
        held_out.add(frozenset(obs.query("_split == 'test'")["drug"]))
    assert len(held_out) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"test": 4},
        {"test_where": "row < 8"},
        {"split_column": "given"},
        {"split_blocks": "1,0,3,0"},
        {},
    ],
)
def test_controls_stay_in_train_whatever_else_applies(convert, options):
    frame = table(row=range(12), given=[None, "test"] * 4 + ["test", "train"] * 2, kind="a")
    source = Rows(frame, split=None if options else "given")
    where = "row in [0, 2, 4, 6, 8, 10]"
    splits = split_names(convert(source, label="kind", train_where=where, **options))
    assert set(splits[::2]) == {"train"}
    assert "test" in splits[1::2]
    assert "test" not in options or splits.count("test") == 4


def test_an_append_keeps_a_line_held_out_although_its_controls_are_in_train(convert):
    first = convert(drug_screen(), label="drug", split_by="line", **DRUGS)
    obs = convert(drug_screen(range(20, 30), "b"), append_to=first).obs
    assert set(obs.query("drug == 'DMSO'")["_split"]) == {"train"}
    assert obs.query("drug != 'DMSO'").groupby("line")["_split"].nunique().max() == 1


@pytest.mark.parametrize("seed", range(6))
def test_combinations_do_not_leak(convert, seed):
    rng = np.random.default_rng(seed)
    val, test = rng.uniform(0.1, 0.25, 2).tolist()
    source = gene_screen(rng, [f"G{number}" for number in range(30)])
    obs = convert(source, val=val, test=test, seed=seed, **GENES).obs
    check_combinations(obs)
    shares = obs["_split"].value_counts(normalize=True)
    assert shares[["val", "test"]].tolist() == pytest.approx([val, test], abs=0.02)
    for split in ("val", "test"):
        assert set(obs["_seen"][obs["_split"] == split]) == {0, 1, 2}


def test_new_combinations_follow_their_stored_members(convert):
    rng, genes = np.random.default_rng(0), [f"G{number}" for number in range(30)]
    first = convert(gene_screen(rng, genes[:20]), val=0.2, test=0.2, **GENES)
    before = check_combinations(first.obs)
    both = convert(gene_screen(rng, genes, "b", controls=0), append_to=first)
    after = check_combinations(both.obs)
    assert not (before["val"] | before["test"]) - before["train"] & after["train"]


def test_a_combination_that_must_be_in_train_keeps_its_members_there(convert):
    source = samples(condition=["ctrl", "A+B", "A", "B", "C", "A+C", "D"] * 3)
    options = GENES | {"train_where": "condition in ['ctrl', 'A+B']"}
    for seed in range(4):
        found = check_combinations(convert(source, test=0.3, seed=seed, **options).obs)
        assert {"A", "B"} <= found["train"]
        assert found["test"] - found["train"]


def test_controls_may_be_a_pair_of_control_guides(convert):
    source = samples(condition=["ctrl+ctrl", *(f"{g}+ctrl" for g in "ABCDEF"), "A+B", "C+D"] * 3)
    options = GENES | {"train_where": "condition == 'ctrl+ctrl'"}
    check_combinations(convert(source, test=0.3, **options).obs)


def test_controls_may_be_pairs_of_different_control_guides(convert):
    controls = ["neg1+neg0", "neg2+neg0"]
    singles = [f"{gene}+neg{guide}" for gene in "ABCDEF" for guide in (0, 1)]
    source = samples(condition=[*controls, *singles, "A+B", "C+D", "A+E"] * 3)
    options = GENES | {"train_where": f"condition in {controls}"}
    for seed in range(3):
        obs = convert(source, test=0.3, seed=seed, **options).obs
        obs["condition"] = obs["condition"].str.replace(r"neg\d", "ctrl", regex=True)
        check_combinations(obs)


def test_a_real_screen(convert, shared_data):
    options = GENES | {"train_where": "condition == 'control'", "counts": "X"}
    obs = convert(shared_data / "other/perturbench.h5ad", val=0.1, test=0.2, **options).obs
    found = check_combinations(obs, "control")
    assert found["test"] - found["train"]


def test_a_forgotten_control_and_a_wrong_separator_get_warnings(convert):
    source = samples(condition=["ctrl", "other", *(f"{gene}+ctrl" for gene in "ABCDEF")] * 2)
    for change, message in (
        ({"train_where": None}, "'ctrl' is a member of most values of 'condition'"),
        ({"train_where": "condition == 'other'"}, "samples whose value is 'ctrl'"),
        ({"combination_separator": "_"}, "No value of 'condition' holds '_'"),
    ):
        with pytest.warns(ShardifyWarning) as caught:
            convert(source, test=0.3, **GENES | change)
        assert any(message in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"combination_separator": "+", "test": 2}, "needs exactly one --split-by column"),
        ({"train_where": "dose == 0"}, "no obs column 'dose', which --train-where needs"),
        ({"train_where": "row >= 0", "test": 2}, "--train-where leaves too few samples"),
        ({"train_where": "row < 2", "test_where": "row == 0"}, "--train-where"),
    ],
)
def test_errors(convert, options, message):
    with pytest.raises(InputError, match=message):
        convert(samples(cell_type="a", row=range(4)), label="cell_type", **options)
