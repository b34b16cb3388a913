import pickle
import pickletools

import numpy as np
import pandas as pd
import pytest
from batches import Batch, context_of, make_var, random_counts, run

from shardify import InputError, ShardifyWarning, Tokens

RNG = np.random.default_rng(0)
NAMES = {f"G{i}": int(token) + 4 for i, token in enumerate(RNG.permutation(300)) if i % 7}
VOCABULARY = {"<pad>": 0, "<cls>": 2, "<eos>": 3} | NAMES
KNOWN = np.arange(300) % 7 > 0
TOKEN = np.array([VOCABULARY.get(f"G{i}", -1) for i in range(300)])


def real(batch, key, i):
    return batch[key][i][batch["mask"][i]]


def ranked(scores):
    return np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > 0)]


def bin_range(values, among, bins):
    """The lowest and highest bin that scGPT's `_digitize` can give each value."""
    edges = np.quantile(among.astype(np.float64), np.linspace(0, 1, bins - 1)).round(6)
    highest = np.digitize(values, edges)
    return np.minimum(np.digitize(values, edges, right=True) + 1, highest), highest


@pytest.mark.parametrize("k", [1, 40, 400])
@pytest.mark.parametrize("values", ["counts", "huge", "fractions", "signed"])
@pytest.mark.slow
def test_top_genes_are_those_of_a_stable_argsort(k, values):
    x = random_counts(k)
    if values == "huge":
        x[::2] **= 3
    elif values == "fractions":
        x = np.log1p(x / 3)
    elif values == "signed":
        x[:, ::5] *= -1
        x[::2, 1], x[::3, 2] = np.nan, np.inf
    batch = run(Tokens(k=k), x)
    assert batch.keys() == {"genes", "x", "mask", "depth"}
    for i, cell in enumerate(x):
        top = ranked(cell)[:k]
        padding = (0, k - len(top))
        np.testing.assert_array_equal(batch["genes"][i], np.pad(top, padding, constant_values=-1))
        np.testing.assert_array_equal(batch["x"][i], np.pad(cell[top], padding), strict=True)
        np.testing.assert_array_equal(batch["mask"][i], np.arange(k) < len(top))


@pytest.mark.parametrize("width", [1, 31, 32, 33, 4095, 4096, 70_000])
@pytest.mark.slow
def test_counts_of_any_depth_are_ranked_up_to_and_past_what_shares_a_word_with_a_column(width):
    rng, limit = np.random.default_rng(width), 2 ** (31 - width.bit_length())
    x = np.array([rng.geometric(p, width) for p in (0.9, 0.6, 0.2, 0.05, 0.002) * 4], np.float32)
    x *= rng.random(x.shape) < np.repeat([1, 0.5, 0.1, 0.01], 5)[:, None]
    x[1::5, -1], x[2::5, -1], x[8, 0] = (
        np.floor(np.float32(limit * (1 - 2**-23))),
        limit,
        1 + 2**-23,
    )
    for k in 7, 1000:
        batch = run(Tokens(k=k), x)
        for i, cell in enumerate(x):
            top = ranked(cell)[:k]
            np.testing.assert_array_equal(real(batch, "genes", i), top)
            np.testing.assert_array_equal(real(batch, "x", i), cell[top])


@pytest.mark.slow
def test_only_loaded_genes_are_tokens_and_a_token_is_the_column_that_dense_gives():
    x, genes = random_counts(1), RNG.permutation(300)[:90]
    is_gene = np.arange(300) % 4 > 0
    batch = run(Tokens(k=None), x, genes=genes, var=make_var(300, is_gene=is_gene))
    assert batch["genes"].shape == (24, is_gene[genes].sum())
    for i, cell in enumerate(x * (is_gene & np.isin(np.arange(300), genes))):
        np.testing.assert_array_equal(genes[real(batch, "genes", i)], ranked(cell))


@pytest.mark.slow
def test_genome_order_puts_unplaced_genes_last_and_gives_position_bins():
    x, order = random_counts(2), RNG.permutation(300) * 50
    order[::9] = -1
    var = make_var(300, genomic_order=order, position_bin=order // 400)
    batch = run(Tokens(k=50, order="genome", start_token=300), x, var=var)
    for i, cell in enumerate(x):
        want = sorted(ranked(cell)[:50], key=lambda gene: (order[gene] < 0, order[gene], gene))
        assert real(batch, "genes", i).tolist() == [300, *want]
        assert real(batch, "x", i).tolist() == [0, *cell[want]]
        assert batch["positions"][i].tolist() == [-1, *order[want] // 400, *[-1] * (50 - len(want))]
    with pytest.raises(InputError, match="--gene-positions"):
        run(Tokens(order="genome"), x)


@pytest.mark.parametrize(("zeros", "fill"), [(5, False), (5, True), (0, True), (400, False)])
@pytest.mark.slow
def test_zero_count_genes_are_distinct_and_were_measured(zeros, fill):
    measured, panels = RNG.random((3, 300)) < [[1], [0.6], [0.1]], np.arange(24) % 3
    x = random_counts(3) * measured[panels]
    collator = Tokens(k=60, zeros=zeros, fill=fill, vocabulary=VOCABULARY)
    batch = run(collator, x, measured=measured, panels=panels)
    for i, cell in enumerate(x):
        top, pool = ranked(cell * KNOWN)[:60], TOKEN[(cell == 0) & measured[panels[i]] & KNOWN]
        kept, added = np.split(real(batch, "genes", i), [len(top)])
        np.testing.assert_array_equal(kept, TOKEN[top])
        assert len(set(added)) == len(added) == min(len(pool), zeros + fill * (60 - len(top)))
        assert set(added) <= set(pool)
        assert not batch["x"][i, len(top) :].any()


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"k": 3, "select": "random"}, [0.5] * 6 + [0] * 6),
        ({"k": 3, "ties": "random"}, [1, 0.5, 0.5, 0.5, 0.5, 0] + [0] * 6),
        ({"k": 6, "zeros": 2}, [1] * 6 + [2 / 6] * 6),
        ({"k": 6, "zeros": 5}, [1] * 6 + [5 / 6] * 6),
    ],
)
@pytest.mark.slow
def test_random_choices_are_uniform(options, shares):
    x = np.tile(np.float32([9, 2, 2, 2, 2, 1] + [0] * 6), (4000, 1))
    genes = run(Tokens(**options), x)["genes"]
    np.testing.assert_allclose(np.bincount(genes.ravel(), minlength=12) / 4000, shares, atol=0.03)
    assert (np.diff(np.sort(genes), axis=1) > 0).all()


RANDOM = Tokens(k=20, select="random", zeros=4, fill=True, bins=11, bins_over="kept")


@pytest.mark.slow
def test_random_choices_depend_on_the_cells_seed_alone():
    x = random_counts(4)
    collate = RANDOM.bind(context_of({"x": x})).collate
    forward, backward = Batch({"x": x}), Batch({"x": x[:3:-1]})
    backward.seeds = lambda: forward.seeds()[:3:-1].copy()
    whole, part = collate(forward), collate(backward)
    for key in whole:
        np.testing.assert_array_equal(whole[key][:3:-1], part[key])
    assert (run(RANDOM, x, seed=1)["genes"] != whole["genes"]).any(axis=1).all()


@pytest.mark.slow
def test_the_draws_of_a_seed_are_pinned_so_that_saved_states_outlive_upgrades():
    x = np.float32([np.arange(60) % 3])
    samples = Batch({"x": x})
    samples.seeds = lambda: np.uint64([7])
    batch = RANDOM.bind(context_of({"x": x})).collate(samples)
    assert batch["genes"][0, ::3].tolist() == [8, 20, 29, 47, 4, 13, 43, 48]
    assert batch["x"][0, ::3].tolist() == [8, 6, 7, 7, 3, 4, 4, 0]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["most expr", "random expr", "all"])
def test_scdataloader_preset(how):
    x = np.pad(random_counts(5), ((0, 0), (0, 10)))
    depth = x.sum(axis=1) + 7
    preset = Tokens.scdataloader(how=how, max_len=80, add_zero_genes=10, norm_to=1e4, logp1=True)
    batch = run(preset, x, totals=depth)
    assert batch["mask"].all()
    np.testing.assert_array_equal(batch["depth"], depth)
    chosen = np.take_along_axis(x, batch["genes"], axis=1)
    np.testing.assert_allclose(batch["x"], np.log2(1 + chosen * 1e4 / depth[:, None]), rtol=1e-5)
    for cell, genes, counts in zip(x, batch["genes"], chosen, strict=True):
        if how == "all":
            np.testing.assert_array_equal(genes, np.arange(310))
            continue
        assert len(set(genes)) == 90
        assert np.count_nonzero(counts) == min(80, np.count_nonzero(cell))
        if how == "most expr":
            np.testing.assert_array_equal(counts[:80], np.sort(cell)[::-1][:80])


@pytest.mark.slow
@pytest.mark.parametrize("bins", [2, 3, 11, 51])
@pytest.mark.parametrize("fractions", [False, True])
def test_scdataloader_digitises_the_genes_that_it_kept_as_numpy_does(bins, fractions):
    x = random_counts(6, cells=400)
    x[2] = np.arange(300) == 8
    x = np.log1p(x / 3) if fractions else x
    batch = run(Tokens.scdataloader(how="random expr", max_len=246, n_bins=bins), x)
    assert not batch["x"][0].any()
    for i, cell in enumerate(x):
        counts = cell[real(batch, "genes", i)]
        if counts.any():
            edges = np.quantile(counts[counts > 0], np.linspace(0, 1, bins - 1))
            np.testing.assert_array_equal(real(batch, "x", i), np.digitize(counts, edges))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("spread", [3, 1e-7])
@pytest.mark.slow
def test_geneformer_preset(stored, spread):
    x, medians = random_counts(7), 1.1 + RNG.random(300) * spread
    medians[5] = np.nan
    by_id = pd.Series(medians, make_var(300).index, name="nonzero_median")
    preset = Tokens.geneformer(VOCABULARY, medians=stored or by_id.to_dict(), length=64)
    batch = run(preset, x, statistics=by_id.to_frame() if stored else None)
    for cell, got in zip(x.astype(np.float64), batch["genes"], strict=True):
        scores = cell * KNOWN / max(cell.sum(), 1) * 1e4 / medians
        want = [2, *TOKEN[ranked(scores)[:62]], 3]
        assert got.tolist() == want + [0] * (64 - len(want))


def test_geneformer_without_special_tokens_fills_its_length_with_genes():
    preset = Tokens.geneformer({"<pad>": 0} | NAMES, length=2048)
    assert (preset.k, preset.start_token, preset.end_token) == (2048, None, None)


def test_geneformer_version_1_has_2048_genes_and_no_special_tokens():
    first, second = Tokens.geneformer(VOCABULARY, version=1), Tokens.geneformer(VOCABULARY)
    assert (first.k, first.start_token, first.end_token) == (2048, None, None)
    assert (first.pad_token, second.k) == ("<pad>", 4094)


@pytest.mark.slow
def test_a_gene_map_gives_the_tokens_of_a_matrix_whose_columns_were_summed():
    ids = np.array([f"ENSG{i:011d}" for i in range(320)])
    # Fifty old ids each meet another gene or each other. The rest of the genes are not in the map.
    new = np.arange(300)
    new[100:150] = RNG.choice([*range(90, 100), *range(200, 210), *range(300, 320)], 50)
    gene_map = dict(zip(ids[100:150], ids[new[100:150]], strict=True)) | {"S0": ids[1]}
    medians = dict(zip(ids, 1 + RNG.random(320), strict=True))
    options = {"vocabulary": ["<pad>", *ids], "medians": medians, "length": 200}
    data = {"x": random_counts(11), "spliced": random_counts(12)}
    var = make_var(300).set_axis([f"{id_}.7" for id_ in ids[:300]])
    got = run(Tokens.geneformer(gene_map=gene_map, **options), data, var=var)
    summed = {name: x @ np.eye(320, dtype=np.float32)[new] for name, x in data.items()}
    want = run(Tokens.geneformer(**options), summed, var=make_var(320).set_axis(ids))
    for key in want:
        np.testing.assert_array_equal(got[key], want[key])
    with pytest.raises(InputError, match="no medians of those sums"):
        run(Tokens.geneformer(gene_map=gene_map), data, var=var)


@pytest.mark.slow
def test_a_summed_gene_is_a_zero_once_and_only_if_all_its_parts_are():
    x, measured = np.float32([[0, 3, 1, 0], [0, 0, 1, 0]]), [[False, True, True, False]]
    collator = Tokens(k=None, fill=True, order="column", gene_map={"S1": "G0"})
    batch = run(collator, x, measured=measured)
    assert (batch["genes"].tolist(), batch["x"].tolist()) == ([[0, 2]] * 2, [[3, 1], [0, 1]])
    assert pickle.loads(pickle.dumps(collator)) == collator
    with pytest.warns(ShardifyWarning, match="gene_map names none"):
        run(Tokens(gene_map={"other": "G0"}), x)


@pytest.mark.slow
def test_start_value_changes_only_the_value_of_cls():
    x = random_counts(8)
    want, got = (run(Tokens.scgpt(VOCABULARY, start_value=v), x)["x"] for v in (None, 0))
    want[:, 0] = 0
    np.testing.assert_array_equal(got, want)


@pytest.mark.slow
def test_scgpt_preset():
    x = random_counts(8)
    x[2] = np.arange(300) == 8
    batch = run(Tokens.scgpt(VOCABULARY, length=100), x)
    assert (batch["genes"][:, 0] == 2).all()
    assert (batch["x"][batch["genes"] < 4] == -2).all()
    np.testing.assert_array_equal(batch["mask"], batch["genes"] != 0)
    for i, cell in enumerate((x * KNOWN)[1:], 1):
        genes = np.flatnonzero(np.isin(TOKEN, real(batch, "genes", i)))
        np.testing.assert_array_equal(TOKEN[genes], real(batch, "genes", i)[1:])
        assert len(genes) == np.count_nonzero(cell[genes]) == min(99, np.count_nonzero(cell))
        low, high = bin_range(cell[genes], cell[cell > 0], 51)
        assert ((low <= real(batch, "x", i)[1:]) & (real(batch, "x", i)[1:] <= high)).all()


@pytest.mark.slow
def test_tied_values_spread_over_their_bins_as_in_scgpt():
    cell = np.float32([0] + [1] * 200 + [2] * 70 + [5] * 29)
    edges = np.quantile(cell[1:], np.linspace(0, 1, 50))
    left, right = np.digitize(cell[1:], edges), np.digitize(cell[1:], edges, right=True)
    want = np.ceil(RNG.random((200, 299)) * (right - left) + left).astype(int)
    got = run(Tokens.scgpt(VOCABULARY | {f"G{i}": i for i in range(300)}), np.tile(cell, (200, 1)))
    bins = got["x"][:, 1:300].astype(int)
    np.testing.assert_allclose(np.bincount(bins.ravel()), np.bincount(want.ravel()), rtol=0.15)


@pytest.mark.slow
def test_layers_give_their_values_at_the_same_genes():
    x, spliced = random_counts(9) + 1, random_counts(10)
    collator = Tokens(k=30, normalize=50, depth="umis", dtype="float16", end_token=9, pad_value=-1)
    data = {"x": x, "spliced": spliced, "name": [b"n"] * 24}
    batch = run(collator, data, obs={"umis": np.full(24, 100)})
    assert batch["name"] == data["name"]
    for name in ("x", "spliced"):
        want = np.take_along_axis(data[name], batch["genes"], axis=1) / 2
        want[:, -1] = -1
        np.testing.assert_array_equal(batch[name], want.astype(np.float16), strict=True)


def test_a_vocabulary_is_matched_by_id_before_symbol_and_may_be_a_list():
    batch = run(Tokens(k=3, vocabulary=["S0", "S2", "G0"]), np.float32([[1, 9, 5]]))
    assert batch["genes"].tolist() == [[1, 2, -1]]


def test_a_vocabulary_that_hardly_matches_is_reported_with_examples():
    others = [f"ENSMUSG{i}" for i in range(50)]
    with pytest.raises(InputError, match=r"0 of 300.*'ENSMUSG49'.*'G0'"):
        run(Tokens(vocabulary=others), random_counts(0))
    with pytest.warns(ShardifyWarning, match="1 of 300"):
        run(Tokens(vocabulary=["G1", *others]), random_counts(0))


def test_values_that_are_not_counts_are_ranked_only_when_told():
    x = random_counts(0)
    with pytest.raises(InputError, match="assume_counts=True"):
        run(Tokens(), x, values="other")
    assert run(Tokens(assume_counts=True), x, values="other")["mask"].sum() == np.count_nonzero(x)


def test_samples_that_are_not_cells_are_refused():
    with pytest.raises(InputError, match="sparse field 'x'"):
        run(Tokens(), {"text": [b"a"]})


def test_a_collator_pickles_and_its_repr_is_short_but_tells_vocabularies_apart():
    collator = Tokens.scgpt(VOCABULARY)
    copy = pickle.loads(pickle.dumps(collator))
    assert (copy, hash(copy), repr(copy)) == (collator, hash(collator), repr(collator))
    assert len(repr(collator)) < 600
    assert repr(Tokens.scgpt(VOCABULARY | {"G1": 1})) != repr(collator)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k must"),
        ({"zeros": 1.5}, "zeros must"),
        ({"select": "most"}, "select must"),
        ({"order": "genomic"}, "order must"),
        ({"bins": 1}, "bins"),
        ({"bins": 1000, "dtype": "bfloat16"}, "256"),
        ({"bins": 51, "log1p": True}, "Leave those out"),
        ({"vocabulary": "vocab.json"}, "must map"),
        ({"vocabulary": {0: "G1"}}, "must map"),
        ({"vocabulary": ["G1", "G1"]}, "repeats 'G1'"),
        ({"medians": [1.0, 2.0]}, "must map"),
        ({"gene_map": ["G1"]}, "must map"),
        ({"gene_map": {"G1": 2}}, "must map"),
        ({"gene_map": pd.Series(["G2", "G3"], ["G1", "G1"])}, "two new ids"),
        ({"start_value": 0}, "needs a start_token"),
        ({"start_token": "<cls>"}, "needs a vocabulary"),
        ({"vocabulary": VOCABULARY, "start_token": "<CLS>"}, "Did you mean '<cls>'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Tokens(**options)


@pytest.mark.slow
def test_a_pickle_names_no_private_class_and_gives_the_same_collator():
    collator = Tokens.geneformer(["<pad>", "<cls>", "G1", "G0"], medians={"G0": 2.0, "G1": 0.5})
    pickled = pickle.dumps(collator, protocol=2)
    names = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert names == {"shardify Tokens"}
    loaded = pickle.loads(pickled)
    assert (loaded, hash(loaded), repr(loaded)) == (collator, hash(collator), repr(collator))
    counts = random_counts(0)
    assert np.array_equal(run(loaded, counts)["genes"], run(collator, counts)["genes"])
