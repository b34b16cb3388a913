import doctest
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from shardify import BalancedBatchSampler, DistributedBalancedSampler, InputError, ShardifyWarning

LABELS = np.repeat(["b", "a", "c"], [80, 15, 6])


@pytest.mark.parametrize("kind", [BalancedBatchSampler, DistributedBalancedSampler])
def test_the_docstrings_examples_hold(kind):
    parser, name = doctest.DocTestParser(), kind.__name__
    examples = parser.get_doctest(kind.__doc__, {name: kind}, name, None, None)
    assert tuple(doctest.DocTestRunner().run(examples)) == (0, 2)


@pytest.mark.parametrize(
    ("labels", "classes", "codes"),
    [
        ([10, 2, 10, -1], [2, 10], [1, 0, 1, -1]),
        (["b", None, "a", "unknown"], ["a", "b"], [1, -1, 0, -1]),
        ([1, "1", 1], [1, "1"], [0, 1, 0]),
        (np.array([1.0, np.nan, 0.0]), [0, 1], [1, -1, 0]),
        (np.array([True, False]), [False, True], [1, 0]),
        (np.array([[3], [2]]), [2, 3], [1, 0]),
        (torch.tensor([3, 2]), [2, 3], [1, 0]),
        (list(torch.tensor([3, 2, 3])), [2, 3], [1, 0, 1]),
        (pd.Categorical(["z", None, "y"], ["z", "x", "y"]), ["y", "z"], [1, -1, 0]),
        (pd.Series([5, None, 4], index=[9, 9, 7], dtype="Int64"), [4, 5], [1, -1, 0]),
        ([("b", 1), ("a", 2), ("b", 1)], [("a", 2), ("b", 1)], [1, 0, 1]),
        (
            pd.DataFrame({"t": list("bab"), "d": [None, "x", "x"]}),
            [("a", "x"), ("b", "x")],
            [-1, 0, 1],
        ),
    ],
)
def test_labels_of_any_type_become_sorted_classes(labels, classes, codes):
    assert DistributedBalancedSampler(labels).classes == classes
    for code, name in enumerate(classes):
        alone = DistributedBalancedSampler(labels, ratios={name: 1, "*": 0})
        assert set(alone) == {index for index, own in enumerate(codes) if own == code}


@pytest.mark.parametrize("labels", ["cell_type", 5, [], {"a": 1}, np.zeros((2, 2, 2)), [[[1]]]])
def test_what_is_not_a_label_a_sample_is_refused(labels):
    with pytest.raises(InputError, match=r"[Ll]abels must"):
        DistributedBalancedSampler(labels)


def test_labels_of_minus_one_and_one_are_warned_of():
    with pytest.warns(ShardifyWarning, match="-1 means unknown"):
        DistributedBalancedSampler([-1, 1, 1])


def test_a_data_loader_gets_p_by_k_batches_and_a_true_length():
    sampler = BalancedBatchSampler(LABELS, batch_size=8, classes_per_batch=2)
    loader = DataLoader(range(len(LABELS)), batch_sampler=sampler)
    batches = [sorted(Counter(LABELS[batch.numpy()]).values()) for batch in loader]
    assert batches == [[4, 4]] * len(loader) == [[4, 4]] * 13


@pytest.mark.parametrize(("drop_last", "each"), [(False, 34), (True, 33)])
def test_ranks_get_equally_many_indices_at_the_ratios(drop_last, each):
    ranks = [
        DistributedBalancedSampler(LABELS, drop_last=drop_last, rank=rank, world_size=3)
        for rank in range(3)
    ]
    drawn = [list(sampler) for sampler in ranks]
    assert [len(own) for own in drawn] == [len(sampler) for sampler in ranks] == [each] * 3
    assert Counter(LABELS[np.concatenate(drawn)]) == dict.fromkeys("abc", each)


def test_without_shuffle_there_is_no_balancing():
    assert list(DistributedBalancedSampler(LABELS, shuffle=False)) == list(range(101))
    batches = [
        batch
        for rank in range(2)
        for batch in BalancedBatchSampler(
            LABELS, batch_size=10, shuffle=False, rank=rank, world_size=2
        )
    ]
    assert sorted(np.concatenate(batches)) == list(range(101))


def test_padding_an_unshuffled_epoch_is_warned_of():
    sampler = DistributedBalancedSampler(LABELS, shuffle=False, rank=1, world_size=2)
    with pytest.warns(ShardifyWarning, match="given again"):
        assert list(sampler) == [*range(51, 101), 0]


def test_the_rank_is_looked_up_when_first_needed(monkeypatch):
    sampler = DistributedBalancedSampler(LABELS)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(sampler) == list(DistributedBalancedSampler(LABELS, rank=1, world_size=2))


def test_asking_for_the_length_before_the_job_starts_does_not_fix_the_rank(monkeypatch):
    sampler = DistributedBalancedSampler(LABELS)
    assert len(sampler) == 101
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert list(sampler) == list(DistributedBalancedSampler(LABELS, rank=1, world_size=2))


def test_a_state_from_between_the_closing_steps_resumes_on_one_rank():
    labels = np.arange(1000) % 3
    arguments = {"batch_size": 83, "ratios": "natural"}
    ranks = [BalancedBatchSampler(labels, rank=r, world_size=4, **arguments) for r in range(4)]
    before = [batch for sampler in ranks for batch in islice(sampler, 3)]
    alone = BalancedBatchSampler(labels, **arguments)
    alone.load_state_dict(ranks[0].state_dict())
    assert sorted(np.concatenate([*before, *alone])) == list(range(1000))


def test_undersampling_is_refused_where_a_sample_for_each_rank_would_repeat_some():
    with pytest.raises(InputError, match=r"undersample.* one step"):
        DistributedBalancedSampler([0, 0, 0, 1], epoch_size="undersample", rank=0, world_size=3)


@pytest.mark.parametrize(
    "argument", [{"ratios": {"a": 2, "*": 1}}, {"epoch_size": 10}, {"epoch_fraction": 0.5}]
)
def test_an_argument_that_shuffle_false_ignores_is_warned_of(argument):
    with pytest.warns(ShardifyWarning, match=f"ignores {next(iter(argument))}"):
        assert len(DistributedBalancedSampler(LABELS, shuffle=False, **argument)) == 101


def test_rows_with_different_numbers_of_labels_are_refused():
    with pytest.raises(InputError, match="from 1 to 2 labels"):
        DistributedBalancedSampler([["a"], ["a", "b"], ["b", "c"]])


def test_a_dataset_sorted_by_donor_gives_batches_as_many_donors_as_random_ones():
    donors = np.arange(200_000) // 1000
    labels = np.arange(200_000) % 2
    batches = islice(BalancedBatchSampler(labels, batch_size=256), 200)
    ours = np.mean([len(set(donors[batch])) for batch in batches])
    assert ours > 0.99 * 200 * (1 - (1 - 1 / 200) ** 256)


@pytest.mark.slow
def test_more_than_two_to_the_24_samples():
    labels = np.zeros(2**24 + 1000, np.int8)
    labels[-1000:] = 1
    sampler = DistributedBalancedSampler(labels, epoch_size=2000)
    assert sorted(index for index in sampler if labels[index]) == list(range(2**24, len(labels)))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("batched", [True, False])
def test_a_stateful_data_loader_resumes_with_the_next_batch(batched, workers):
    def build():
        if batched:
            arguments = {"batch_sampler": BalancedBatchSampler(LABELS, batch_size=8)}
        else:
            arguments = {"sampler": DistributedBalancedSampler(LABELS), "batch_size": 8}
        return StatefulDataLoader(range(len(LABELS)), num_workers=workers, **arguments)

    unbroken, stopped, resumed = build(), build(), build()
    expected = [batch.tolist() for _ in range(3) for batch in unbroken]
    got = [batch.tolist() for batch in stopped] + [b.tolist() for b in islice(stopped, 4)]
    resumed.load_state_dict(stopped.state_dict())
    assert got + [batch.tolist() for _ in range(2) for batch in resumed] == expected


def test_a_pickled_sampler_keeps_its_epoch():
    sampler = BalancedBatchSampler(LABELS, batch_size=8)
    first = list(sampler)
    sampler.sampler.set_epoch(5)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) != first


def test_a_state_is_refused_over_other_labels():
    state = DistributedBalancedSampler(LABELS).state_dict()
    with pytest.raises(InputError, match="other samples"):
        DistributedBalancedSampler(LABELS[::-1]).load_state_dict(state)


def test_the_summary_and_class_weights_are_in_the_order_of_the_classes():
    sampler = DistributedBalancedSampler(LABELS, ratios={"a": 2, "*": 1})
    assert list(sampler.summary().index) == sampler.classes == ["a", "b", "c"]
    assert sampler.class_weights() == pytest.approx([2 / 3, 4 / 3, 4 / 3])
