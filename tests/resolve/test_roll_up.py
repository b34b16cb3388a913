from collections import Counter

import numpy as np
import pytest

from shardify import Hierarchy, InputError, ShardifyWarning
from shardify._resolve.labels.roll_up import roll_up

BLOOD = Hierarchy(
    (),
    {
        "cell": (),
        "lymphocyte": ("cell",),
        "killer": ("cell",),
        "T": ("lymphocyte",),
        "B": ("lymphocyte",),
        "CD4": ("T",),
        "CD8": ("killer", "T"),
        "NK": ("killer", "lymphocyte"),
        "neuron": ("cell",),
    },
)


def moves(counts, *targets, hierarchy=BLOOD):
    rolled = roll_up(counts, hierarchy, targets)
    assert rolled.keys() == counts.keys()
    return {old: new for old, new in rolled.items() if old != new}


def test_a_label_goes_to_the_deepest_target_above_it_and_others_stay():
    counts = dict.fromkeys(["CD4", "CD8", "B", "NK", "neuron", "not in the file"], 1)
    expected = {"CD4": "T", "CD8": "T", "B": "lymphocyte", "NK": "killer"}
    assert moves(counts, "lymphocyte", "killer", "T") == expected
    assert moves(counts, "T", "killer", "lymphocyte") == expected


def test_small_classes_climb_until_they_are_large_enough():
    counts = {"CD4": 6, "CD8": 6, "B": 10, "NK": 50}
    assert moves(counts, "10") == {"CD4": "T", "CD8": "T"}
    assert moves(counts, "20") == dict.fromkeys(["CD4", "CD8", "B"], "lymphocyte")


def test_a_small_class_joins_an_ancestor_that_is_a_class():
    assert moves({"CD4": 1, "lymphocyte": 50, "B": 50}, "10") == {"CD4": "lymphocyte"}


def test_what_is_left_at_the_top_joins_its_closest_relative():
    assert moves({"CD4": 1, "CD8": 50, "B": 20, "neuron": 10}, "10") == {"CD4": "T", "CD8": "T"}


def test_a_small_class_without_relatives_is_warned_about():
    with pytest.warns(ShardifyWarning, match="'odd' stays under 10"):
        assert moves({"odd": 1, "B": 10}, "10") == {}


def test_new_labels_are_spelled_like_the_old():
    parents = {"CL:0000624": ("CL:0000084",), "CL:0000084": ()}
    named = Hierarchy((), parents, {"CL:0000624": "CD4", "CL:0000084": "T cell"})
    assert moves({"CD4": 1}, "CL:0000084", hierarchy=named) == {"CD4": "T cell"}
    assert moves({"CL:0000624": 1}, "T cell", hierarchy=named) == {"CL:0000624": "CL:0000084"}
    carried = {"CL_0000624": 1, "CL_0000084": 1}
    assert moves(carried, "T cell", hierarchy=named) == {"CL_0000624": "CL_0000084"}


def test_bad_targets_are_errors():
    with pytest.raises(InputError, match=r"--roll-up.*Did you mean 'lymphocyte'"):
        moves({"B": 1}, "lymphocytes")
    with pytest.raises(InputError, match="not both"):
        moves({"B": 1}, "T", "10")


@pytest.mark.filterwarnings("error")
def test_under_one_root_every_class_reaches_the_size_and_labels_only_move_up():
    rng = np.random.default_rng(0)
    for _ in range(300):
        parents = {"t0": ()} | {
            f"t{i}": tuple({f"t{p}" for p in rng.integers(0, i, rng.integers(1, 3))})
            for i in range(1, 25)
        }
        hierarchy = Hierarchy((), parents)
        labels = rng.choice(25, rng.integers(1, 20), replace=False)
        counts = {f"t{i}": int(rng.choice([1, 3, 10, 100])) for i in labels}
        least = int(rng.integers(1, min(sum(counts.values()), 120) + 1))
        rolled = roll_up(counts, hierarchy, (str(least),))
        assert rolled == roll_up(dict(reversed(counts.items())), hierarchy, (str(least),))
        sizes = Counter()
        for old, new in rolled.items():
            assert new == old or new in hierarchy.ancestors(old)
            sizes[new] += counts[old]
        assert min(sizes.values()) >= least
