import numpy as np
import pytest
from batches import run

from shardify import InputError, Pad, SoftLabels

CLASSES = ("neg", "pos")
SOFT = SoftLabels(score="score", targets={"pos": (0.5, 1), "*": 0})


def scores(*values):
    return [None if value is None else np.array(value, np.float32) for value in values]


def test_the_target_follows_the_score_within_each_class():
    targets = {"neg": (0.2, 0), "pos": (0.5, 1)}
    collator = SoftLabels(score="score", targets=targets, collate=Pad(multiple=4))
    data = {"score": scores([0.5], [0.5], [1], [0.3]), "signal": [np.ones(n) for n in range(4)]}
    batch = run(collator, data, classes=CLASSES, labels=[0, 1, 1, -1])
    np.testing.assert_array_equal(batch["target"], np.float32([0.1, 0.75, 1, -1]), strict=True)
    assert batch["signal"].shape == (4, 4)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_only_a_class_with_a_constant_target_may_lack_scores(missing):
    data = {"score": scores(missing, 0.5)}
    assert run(SOFT, data, classes=CLASSES, labels=[0, 1])["target"].tolist() == [0, 0.75]
    with pytest.raises(InputError, match="class 'pos' has no finite 'score'"):
        run(SOFT, data, classes=CLASSES, labels=[1, 1])


@pytest.mark.parametrize(
    ("score", "targets", "message"),
    [
        ("scores", {"*": 0}, "Did you mean 'score'"),
        ("wide", {"*": 0}, "one real number"),
        ("score", {"Pos": 1, "*": 0}, "Did you mean 'pos'"),
        ("score", {"pos": 1}, "leaves out 'neg'"),
        ("score", {"*": (0, 1, 2)}, "a number or a pair"),
    ],
)
def test_bad_scores_and_targets_are_refused(score, targets, message):
    data = {"score": scores(0.5), "wide": scores([1, 2])}
    with pytest.raises(InputError, match=message):
        run(SoftLabels(score=score, targets=targets), data, classes=CLASSES)
