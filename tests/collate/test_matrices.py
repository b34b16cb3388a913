import pickle
import warnings

import numpy as np
import pytest
import torch
from batches import context_of, random_counts, run

from shardify import Dense, InputError, ShardifyWarning, Sparse
from shardify._collate.collators import as_collator
from shardify._collate.dtypes import BFLOAT16, narrow
from shardify._schema.columns import SparseRows

both = pytest.mark.parametrize("kind", [Dense, Sparse])
SHUFFLED = np.random.default_rng(0).permutation(300)[:170]


def tensor(array):
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def dense(entry):
    if not isinstance(entry, SparseRows):
        return tensor(entry)
    with warnings.catch_warnings(action="ignore"):
        size = (len(entry.indptr) - 1, entry.width)
        parts = map(tensor, entry[:3])
        return torch.sparse_csr_tensor(*parts, size=size, check_invariants=True).to_dense()


@both
@pytest.mark.parametrize("genes", [None, np.sort(SHUFFLED), SHUFFLED, [299]])
@pytest.mark.slow
def test_values_are_unchanged_and_genes_come_in_the_order_asked(kind, genes):
    x = random_counts(1)
    x[2, SHUFFLED[:3]] = np.nan, -2.5, 0.25
    got = dense(run(kind(), x, genes=genes, values="other")["x"])
    np.testing.assert_array_equal(got, x if genes is None else x[:, genes])
    assert got.dtype == torch.float32


@both
@pytest.mark.parametrize("normalize", [None, 1e4])
@pytest.mark.parametrize(("log1p", "log"), [(False, None), (True, np.log), (2, np.log2)])
@pytest.mark.slow
def test_scaling_uses_the_total_before_genes_are_chosen(kind, normalize, log1p, log):
    x = random_counts(2)
    x[3] *= np.random.default_rng(0).random(300)
    want = x.astype(np.float64)
    if normalize:
        want *= normalize / np.maximum(want.sum(axis=1, keepdims=True), 1e-9)
    if log:
        want = log(1 + want)
    got = run(kind(normalize=normalize, log1p=log1p), x, genes=SHUFFLED)["x"]
    np.testing.assert_allclose(dense(got), want[:, SHUFFLED], rtol=2e-7)


def test_depth_can_come_from_an_obs_column():
    x, depth = random_counts(3), np.arange(1, 25)
    collator = Dense(normalize=10, depth="umis")
    bound = collator.bind(context_of({"x": x}))
    assert (bound.needs_obs, bound.needs_totals) == (("umis",), False)
    got = run(collator, x, obs={"umis": depth})["x"]
    np.testing.assert_allclose(got, x * 10 / depth[:, None], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, -1, np.inf])
def test_a_depth_that_is_no_total_is_refused(bad):
    with pytest.raises(InputError, match="'umis' holds"):
        run(Dense(normalize=10, depth="umis"), random_counts(3), obs={"umis": np.full(24, bad)})


def test_category_codes_are_not_taken_for_depths():
    with pytest.raises(InputError, match="categories"):
        run(Dense(normalize=10, depth="donor"), random_counts(3))


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.slow
def test_other_types_round_as_torch_does(kind, dtype):
    x = random_counts(4)
    full, got = (
        dense(run(kind(normalize=1e4, log1p=True, dtype=d), x, genes=SHUFFLED)["x"])
        for d in (np.float32, dtype)
    )
    assert got.dtype == dtype
    assert torch.equal(got, full.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_narrowing_agrees_with_torch_at_every_rounding_boundary(dtype):
    upper = np.arange(2**20, dtype=np.uint32) << 12
    values = np.concatenate([upper, upper + 1, upper - 1]).view(np.float32)
    out = np.empty(len(values), np.uint16)
    narrow(values, out, dtype == torch.bfloat16)
    got, want = torch.from_numpy(out).view(dtype), torch.from_numpy(values).to(dtype)
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@both
@pytest.mark.slow
def test_a_count_too_large_for_float16_is_an_error_not_infinity(kind):
    x = random_counts(5)
    x[4, SHUFFLED[0]] = 67_938
    with pytest.raises(InputError, match="65,504"):
        run(kind(dtype="float16", normalize=1), x, genes=SHUFFLED, totals=np.ones(24))


@both
@pytest.mark.parametrize("options", [{"normalize": 1e4}, {"log1p": True}])
def test_values_that_are_not_counts_are_scaled_only_when_told(kind, options):
    x = random_counts(6)
    with pytest.raises(InputError, match="assume_counts=True"):
        run(kind(**options), x, values="other")
    told = run(kind(**options, assume_counts=True), x, values="other", genes=SHUFFLED)
    assert torch.equal(dense(told["x"]), dense(run(kind(**options), x, genes=SHUFFLED)["x"]))


@both
def test_the_mask_appears_with_one_warning_when_a_loaded_gene_was_not_always_measured(kind):
    measured = np.ones((2, 300), bool)
    measured[1, SHUFFLED[5]] = False
    panels = np.arange(24) % 2
    with pytest.warns(ShardifyWarning, match="1 of the 170 genes") as caught:
        batch = run(kind(), random_counts(7), measured=measured, panels=panels, genes=SHUFFLED)
    assert len(caught) == 1
    np.testing.assert_array_equal(batch["measured"], measured[panels][:, SHUFFLED])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("option", "genes", "present"),
    [(None, [1, 2], False), (True, [1, 2], True), (True, None, True), (False, None, False)],
)
def test_the_mask_is_otherwise_there_only_on_request(option, genes, present):
    measured = [np.arange(300) > 0]
    batch = run(Dense(measured=option), random_counts(7), measured=measured, genes=genes)
    assert ("measured" in batch) == present


@both
def test_layers_come_like_x_and_arrays_beside_them(kind):
    x, spliced = random_counts(8) + 1, random_counts(9)
    pca = np.random.default_rng(0).random((24, 5))
    data = {"x": x, "spliced": spliced, "pca": list(pca)}
    batch = run(kind(normalize=100), data, genes=SHUFFLED)
    want = spliced * 100 / x.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(dense(batch["spliced"]), want[:, SHUFFLED], rtol=1e-6)
    np.testing.assert_array_equal(batch["pca"], pca)


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": True},
        {"normalize": 0},
        {"normalize": "1e4"},
        {"log1p": 10},
        {"dtype": "int8"},
        {"depth": "umis"},
        {"measured": "yes"},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Dense(**options)


def test_a_repeated_gene_is_refused():
    with pytest.raises(InputError, match="repeats"):
        run(Dense(), random_counts(1), genes=[3, 4, 3])


def test_names_stand_for_collators():
    fields = context_of({"x": random_counts(1)}).fields
    assert as_collator("dense", fields) == as_collator(None, fields) == Dense()
    assert as_collator("sparse", fields) == pickle.loads(pickle.dumps(Sparse()))
    with pytest.raises(InputError, match=r"write Dense\(\)"):
        as_collator(Dense, fields)
    with pytest.raises(InputError, match="'tokens'"):
        as_collator("tokens", fields)


def test_only_plain_dense_serves_samples_with_no_sparse_field():
    data = {"text": [b"a", b"bc"]}
    assert run(Dense(), data) == run(as_collator("dense", context_of(data).fields), data) == data
    for collator in (Sparse(), Dense(log1p=True)):
        with pytest.raises(InputError, match="no sparse field"):
            run(collator, data)
