"""`Tokens(mlm=)` and `Tokens(mask_values=)`."""

import numpy as np
import pytest
import torch
from batches import Batch, context_of, random_counts, run
from builders import make_adata

from shardify import InputError, Tokens, convert, wds_loader

VOCABULARY = ["<pad>", "<mask>", "<cls>", "<eos>", *(f"G{i}" for i in range(300) if i % 7)]
MEDIANS = dict.fromkeys(VOCABULARY[4:], 1.0)
X = random_counts(0, cells=2000)


def assert_share(hits, share):
    """Within four standard errors."""
    assert abs(hits.mean() - share) <= 4 * np.sqrt(share * (1 - share) / hits.size)


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.15, 1])
def test_genes_are_masked_by_berts_rule_and_nothing_else_is(share):
    batch = run(Tokens.geneformer(VOCABULARY, medians=MEDIANS, length=200, mlm=share), X)
    for key, unmasked in run(Tokens.geneformer(VOCABULARY, medians=MEDIANS, length=200), X).items():
        np.testing.assert_array_equal(batch[key], unmasked)
    genes, inputs, labels = batch["genes"], batch["input_ids"], batch["labels"]
    assert inputs.dtype == labels.dtype == batch["attention_mask"].dtype == np.int64
    np.testing.assert_array_equal(batch["attention_mask"], genes != 0)
    chosen = labels != -100
    assert not chosen[genes < 4].any()
    np.testing.assert_array_equal(np.where(chosen, labels, inputs), genes)
    assert_share(chosen[genes >= 4], share)
    for place in (1, 100, 198):
        assert_share(chosen[genes[:, place] >= 4, place], share)

    inputs, labels = inputs[chosen], labels[chosen]
    replaced = (inputs != 1) & (inputs != labels)
    assert_share(inputs == 1, 0.8)
    assert_share(replaced, 0.1 * (1 - 1 / len(MEDIANS)))
    assert set(inputs[replaced]) == set(range(4, len(VOCABULARY)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_values_are_hidden_at_genes_only_and_apart_from_tokens(dtype):
    options = {"length": 200, "start_value": 0, "end_token": "<eos>", "dtype": dtype}
    batch = run(Tokens.scgpt(VOCABULARY, mask_values=0.4, mlm=0.4, **options), X)
    hidden, is_gene = batch["masked_x"] == -1, batch["genes"] >= 4
    np.testing.assert_array_equal(batch["masked_x"][~hidden], batch["x"][~hidden], strict=True)
    np.testing.assert_array_equal(batch["x"], run(Tokens.scgpt(VOCABULARY, **options), X)["x"])
    assert not hidden[~is_gene].any()
    assert_share(hidden[is_gene], 0.4)
    assert_share(hidden[batch["labels"] != -100], 0.4)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "token"), [({}, 300), ({"pad_token": 301}, 302)])
def test_without_a_vocabulary_the_mask_token_follows_all_others(options, token):
    batch = run(Tokens(k=None, mlm=0.5, **options), X[2:5])
    assert batch["input_ids"].shape == batch["genes"].shape == (3, (X[2:5] > 0).sum(1).max())
    assert set(batch["input_ids"][batch["mask"]]) - set(range(300)) == {token}


@pytest.mark.slow
def test_the_masks_of_a_seed_are_pinned_so_that_saved_states_outlive_upgrades():
    x = np.ones((1, 12), np.float32)
    samples = Batch({"x": x})
    samples.seeds = lambda: np.uint64([7])
    batch = Tokens(k=12, mlm=0.9, mask_values=0.5).bind(context_of({"x": x})).collate(samples)
    assert batch["input_ids"][0].tolist() == [0, 1, 12, 12, 12, 5, 6, 12, 12, 12, 12, 12]
    assert np.flatnonzero(batch["masked_x"][0] < 0).tolist() == [2, 3, 4, 5, 8]


@pytest.mark.slow
def test_masks_differ_by_seed_epoch_and_draw_and_a_resumed_run_repeats_them(tmp_path):
    shards = convert(make_adata((30, 1), genes=200), tmp_path, quiet=True)
    rare = shards.classes.index("type 1")

    def loader(**options):
        collate = Tokens(k=60, mlm=0.5, mask_values=0.5)
        return wds_loader(shards, batch_size=8, ratios="balanced", collate=collate, **options)

    epochs = [list(one) for one in (loader(), loader(seed=1)) for _ in range(2)]
    for key in ("input_ids", "masked_x"):
        repeats = torch.cat([b[key][b["label"] == rare] for epoch in epochs for b in epoch])
        assert len(repeats.unique(dim=0)) == len(repeats) > 50

    stopped, resumed = loader(), loader(threads=3)
    next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    torch.testing.assert_close([*resumed, *resumed], epochs[0][1:] + epochs[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mlm": 15}, "such as 0.15"),
        ({"mlm": True}, "such as 0.15"),
        ({"mask_values": float("nan")}, "such as 0.15"),
        ({"mask_values": 0.1, "pad_value": -1}, "other numbers"),
        ({"mlm": 0.1, "vocabulary": ["G1"]}, "has no '<mask>'"),
        ({"mlm": 0.1, "mask_token": "<mask>"}, "needs a vocabulary"),
        ({"mlm": 0.1, "mask_token": -5}, "mask_token must"),
        ({"mlm": 0.1, "mask_token": 5}, "also a gene's token"),
        ({"mlm": 0.1, "mask_token": 300, "pad_token": 300}, "also another special token"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        run(Tokens(**options), X[:2])


def test_a_field_that_is_named_like_a_new_key_is_refused():
    with pytest.raises(InputError, match="'labels'"):
        run(Tokens(mlm=0.1), {"x": X[:1], "labels": [np.zeros(2)]})
