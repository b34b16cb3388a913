import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from shardify import Hierarchy, InputError

BLOOD = Hierarchy(
    values=("lymphocyte", "CD4 T", "T cell", "B"),
    parents={
        "B": ("lymphocyte",),
        "CD4 T": ("T cell",),
        "T cell": ("lymphocyte",),
        "cell": (),
        "lymphocyte": ("cell",),
    },
)


def random_dag(seed, size=30):
    """A hierarchy, and by matrix powers whether each term is at or above each other."""
    rng = np.random.default_rng(seed)
    edges = np.triu(rng.random((size, size)) < 0.12, 1)
    parents = {f"t{j}": tuple(f"t{i}" for i in np.flatnonzero(edges[:, j])) for j in range(size)}
    values = tuple(f"t{i}" for i in rng.choice(size, 12, replace=False))
    return Hierarchy(values, parents), np.linalg.matrix_power(edges + np.eye(size), size) > 0


def numbers(terms):
    return [int(term[1:]) for term in terms]


def drawn(hierarchy):
    """The roots, and the children of every term, as read from the lines of `tree()`."""
    roots, children, path = [], {}, []
    for indent, term in re.findall(r"^(\W*?)(t\d+)", hierarchy.tree(), re.MULTILINE):
        path = path[: len(indent) // 3]
        (children[path[-1]] if path else roots).append(term)
        children.setdefault(term, [])
        path.append(term)
    return roots, children


def test_leaves_come_first_as_in_scdataloader():
    assert BLOOD.terms == ("CD4 T", "B", "lymphocyte", "T cell")
    assert BLOOD.leaves_under == {2: [0, 1], 3: [0]}
    assert BLOOD.leaf_first([0, 1, 2, 3, -1]).tolist() == [2, 0, 3, 1, -1]
    assert BLOOD.leaf_first(torch.tensor([3, -1], dtype=torch.int8)).equal(torch.tensor([1, -1]))


@pytest.mark.parametrize("seed", range(20))
def test_relations_equal_the_transitive_closure(seed):
    hierarchy, above = random_dag(seed)
    for i in range(len(above)):
        assert {i, *numbers(hierarchy.ancestors(f"t{i}"))} == set(np.flatnonzero(above[:, i]))
        assert {i, *numbers(hierarchy.descendants(f"t{i}"))} == set(np.flatnonzero(above[i]))
    coded = above[np.ix_(numbers(hierarchy.terms), numbers(hierarchy.terms))]
    np.testing.assert_array_equal(hierarchy.descendant_matrix().numpy(), coded)
    leaves = len(hierarchy.leaves)
    assert (coded.sum(1) == 1).tolist() == [code < leaves for code in range(len(coded))]
    for code, under in hierarchy.leaves_under.items():
        assert under == np.flatnonzero(coded[code, :leaves]).tolist()


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_keeps_every_relation_and_no_implied_edge(seed):
    hierarchy, above = random_dag(seed)
    roots, children = drawn(hierarchy)
    assert set(hierarchy.terms) <= children.keys()
    kept = list(children)
    strict = above[np.ix_(numbers(kept), numbers(kept))] & ~np.eye(len(kept), dtype=bool)
    edges = [[child in children[parent] for child in kept] for parent in kept]
    np.testing.assert_array_equal(edges, strict & ~(strict @ strict))
    assert set(roots) == {term for term, has in zip(kept, strict.any(0), strict=True) if not has}


def test_the_tree_shows_totals_and_own_counts():
    assert BLOOD.tree({"CD4 T": 1200, "T cell": 30, "B": 5, "lymphocyte": 0}).splitlines() == [
        "lymphocyte  1,235",
        "├─ T cell  1,230 (30 its own)",
        "│  └─ CD4 T  1,200",
        "└─ B  5",
    ]


def test_a_term_with_two_parents_is_drawn_under_both():
    diamond = Hierarchy(("a", "b", "c"), {"a": (), "b": (), "c": ("a", "b")})
    assert diamond.tree().splitlines() == ["a", "└─ c", "b", "└─ c  [also above]"]


def test_terms_are_found_by_name_or_id_and_mistakes_are_named():
    parents = dict.fromkeys(["CL:0000236", "X:1", "X:2"], ())
    hierarchy = Hierarchy((), parents, {"CL:0000236": "B cell", "X:1": "same", "X:2": "same"})
    assert {hierarchy.find(t) for t in ("B cell", "CL_0000236", "CL:0000236")} == {"CL:0000236"}
    with pytest.raises(InputError, match="Did you mean 'B cell'"):
        hierarchy.find("B cells")
    with pytest.raises(InputError, match="'X:1', 'X:2'"):
        hierarchy.find("same")


def test_ordinary_labels_are_not_taken_for_ids():
    hierarchy = Hierarchy((), dict.fromkeys(["donor:12", "CL:1", "T:cell"], ()))
    assert [hierarchy.matches(label) for label in ("donor_12", "CL_1", "T cell")] == [()] * 3


def test_a_hierarchy_survives_json():
    assert Hierarchy.from_json(json.loads(json.dumps(BLOOD.to_json()))) == BLOOD


@pytest.mark.slow
def test_importing_it_needs_neither_pandas_nor_torch():
    code = "import sys, shardify; shardify.Hierarchy; print({'pandas', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
