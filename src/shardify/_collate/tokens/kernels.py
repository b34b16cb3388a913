"""The kernels that turn a batch's sparse rows into token sequences."""

from typing import NamedTuple

import numpy as np

from shardify._collate.kernels import Scaling, rescale, stream_row
from shardify._collate.tokens.random_choices import (
    ZeroCandidates,
    draw_zeros,
    keep_random,
    quantise,
)
from shardify._collate.tokens.ranking import HALF, CellEntries, Scratch, rank, score, sort_picks
from shardify._collate.tokens.renaming import sum_genes
from shardify._native.intrinsics import fence
from shardify._native.kernels import i64, inner_kernel, kernel, u64
from shardify._schema.classes import UNKNOWN
from shardify._store.codec.encoded_rows import EncodedRows, load_row


class SequenceOptions(NamedTuple):
    """What a sequence holds. `Tokens` documents the options.

    Attributes:
        tokens: The int32 token of each stored column. Empty if each column is its own token.
        first: The start token in an int64 array, which is empty without one. `last` is the same
            for the end token.
    """

    k: int
    zeros: int
    fill: bool
    tokens: np.ndarray
    first: np.ndarray
    last: np.ndarray
    pad_token: int
    pad_value: float


class BatchCells(NamedTuple):
    """The depth, the seed and the panel of each cell of a batch."""

    depths: np.ndarray
    seeds: np.ndarray
    panels: np.ndarray


class Sequences(NamedTuple):
    """The output: matrices of cells by places in the sequence.

    `columns` has the int32 stored column at each place, or -1, for `fill_layer`. It and `positions`
    have no rows if they are not wanted.
    """

    tokens: np.ndarray
    values: np.ndarray
    mask: np.ndarray
    positions: np.ndarray
    columns: np.ndarray


@kernel
def fill_tokens(
    rows: EncodedRows,
    cells: BatchCells,
    layout: SequenceOptions,
    summed_into: np.ndarray | None,
    eligible: np.ndarray | None,
    medians: np.ndarray | None,
    random_among_all: bool | None,
    binning: tuple[int, bool, bool] | None,
    candidates: ZeroCandidates | None,
    scaling: Scaling | None,
    sort_keys: np.ndarray | None,
    positions: np.ndarray,
    scratch: Scratch,
    out: Sequences,
) -> int:
    """Write every element of `out`, and return the length of the longest sequence.

    An argument that is None switches its step off. `summed_into`, `eligible`, `medians`,
    `sort_keys` and `positions` have an element for each stored column.

    Args:
        summed_into: The targets of `sum_genes`.
        eligible: Whether the gene may be a token, as uint8.
        medians: What to divide the gene's value by before ranking, as float64.
        random_among_all: True to choose the `k` at random among all expressed genes, and False to
            choose at random only among those that tie at the cut.
        binning: The number of bins, whether to take the quantiles before choosing the `k`, and
            whether a value that equals several edges takes one of their bins at random.
        sort_keys: The gene's uint32 key, by which the chosen genes are sorted.
        positions: The gene's int32 position bin.
    """
    genes, values = ranked = scratch.ranked
    enough = layout.k if random_among_all is None and binning is None else len(genes)
    longest = 0
    for i in range(len(out.tokens)):
        columns, counts = load_row(rows, i)
        if summed_into is not None:
            sum_genes(columns, counts, summed_into, scratch.dense)
        cell, seed = CellEntries(columns, counts), cells.seeds[i]

        # 1. Rank the expressed genes, keep `count` of them, and bin or scale their values.
        expressed = rank(cell, eligible, medians, enough, scratch)
        count = expressed if expressed < layout.k else layout.k
        if random_among_all is not None:
            low, high = i64(0), expressed
            if count < expressed and not random_among_all:
                low, high = _tied_range(ranked, medians, expressed, count)
        if binning is not None and binning[1]:
            _bin(values[:expressed], binning[0], binning[2], seed, scratch)
        if random_among_all is not None and count < expressed:
            keep_random(ranked, low, high, count - low, seed)
        if binning is not None and not binning[1]:
            _bin(values[:count], binning[0], binning[2], seed, scratch)
        if scaling is not None:
            rescale(values[:count], cells.depths[i], scaling, scratch.memo)

        # 2. Add genes whose count is zero.
        if candidates is not None:
            added = genes[count : (layout.k if layout.fill else count) + layout.zeros]
            drawn = draw_zeros(cell, candidates, cells.panels[i], seed, scratch.taken, added)
            for k in range(count, count + drawn):
                values[k] = 0
            count += drawn

        # 3. Sort the genes, and write their tokens with the special tokens and the padding.
        if sort_keys is not None:
            _reorder(genes[:count], values, sort_keys, scratch)
        length = _write_sequence(genes[:count], layout, positions, scratch.row, out, i)
        longest = length if length > longest else longest
    fence()
    return longest


@inner_kernel
def _bin(values: np.ndarray, bins: int, at_random: bool, seed: int, scratch: Scratch) -> None:
    """Replace `values`, which are in falling order, with their quantile bins, from 1."""
    if at_random:
        quantise(values, bins, seed)
        return
    rising = scratch.spare.view(np.float32)[: len(values)]
    for k in range(len(values)):
        rising[k] = values[len(values) - 1 - k]
    # As `np.digitize` does, count the edges at or under each value.
    edges, edge = i64(0), _quantile(rising, i64(0), bins - 2) if len(values) else 0.0
    for k in range(len(values)):
        while edges < bins - 1 and edge <= rising[k]:
            edges += 1
            edge = _quantile(rising, edges, bins - 2)
        values[len(values) - 1 - k] = edges


@inner_kernel
def _quantile(rising: np.ndarray, number: int, gaps: int) -> float:
    """Return `np.quantile(rising, np.linspace(0, 1, gaps + 1))[number]`, rounded as NumPy does.

    An edge that is rounded to just above a count puts every gene with that count in a lower bin.
    """
    last = len(rising) - 1
    if number == 0 or number >= gaps or last == 0:
        return np.float64(rising[last if number else 0])
    place = last * (number * (1 / gaps))
    low, high, weight = rising[int(place)], rising[int(place) + 1], place - int(place)
    return low + (high - low) * weight if weight < 0.5 else high - (high - low) * (1 - weight)


@inner_kernel
def _tied_range(
    ranked: CellEntries, medians: np.ndarray | None, size: int, cut: int
) -> tuple[int, int]:
    """Return the range of the ranked genes that tie with the last one before `cut`."""
    last = score(ranked, medians, u64(cut - 1))
    low, high = cut - 1, cut
    while low > 0 and score(ranked, medians, u64(low - 1)) == last:
        low -= 1
    while high < size and score(ranked, medians, u64(high)) == last:
        high += 1
    return low, high


@inner_kernel
def _reorder(
    genes: np.ndarray, values: np.ndarray, sort_keys: np.ndarray, scratch: Scratch
) -> None:
    """Sort `genes` by their keys, and their `values` with them."""
    words, picks, spare = values.view(np.uint32), scratch.picks, scratch.spare
    for k in range(len(genes)):
        picks[k] = u64(sort_keys[genes[k]]) << HALF | u64(k)
    sort_picks(picks[: len(genes)], spare, scratch.buckets)
    for k in range(len(genes)):
        spare[k] = u64(words[k]) << HALF | u64(genes[k])
    for k in range(len(genes)):
        pair = spare[np.uint32(picks[k])]
        genes[k], words[k] = pair, pair >> HALF


@inner_kernel
def _write_sequence(
    genes: np.ndarray,
    layout: SequenceOptions,
    positions: np.ndarray,
    sequence: CellEntries,
    out: Sequences,
    i: int,
) -> int:
    """Complete `sequence`, write it as row `i` of `out`, and return its unpadded length.

    `genes` is the part of `sequence.columns` that is filled already. Its columns become tokens.
    """
    lead, count = len(layout.first), len(genes)
    length = lead + count + len(layout.last)
    if len(out.positions):
        row = out.positions[i]
        for k in range(lead):
            row[k] = UNKNOWN
        for k in range(count):
            row[u64(lead + k)] = positions[genes[k]]
        for k in range(u64(lead + count), u64(len(row))):
            row[k] = UNKNOWN
    if len(out.columns):
        places = out.columns[i]
        for k in range(len(places)):
            places[k] = genes[k - lead] if lead <= k < lead + count else UNKNOWN

    tokens, values = sequence.columns.view(np.int32), sequence.values
    table, mask = layout.tokens, out.mask[i]
    for k in range(count if len(table) else 0):
        genes[k] = table[genes[k]]
    for k in range(u64(lead + count), u64(len(mask))):
        tokens[k], values[k] = layout.pad_token, layout.pad_value
    for k in range(lead):
        tokens[k], values[k] = layout.first[k], layout.pad_value
    for k in range(len(layout.last)):
        tokens[lead + count + k] = layout.last[k]
    for k in range(length):
        mask[k] = True
    for k in range(u64(length), u64(len(mask))):
        mask[k] = False
    stream_row(tokens, out.tokens[i])
    stream_row(values, out.values[i])
    return length


@kernel
def fill_layer(
    rows: EncodedRows,
    depths: np.ndarray,
    summed_into: np.ndarray | None,
    scratch: Scratch,
    places: np.ndarray,
    scaling: Scaling | None,
    pad_value: float,
    out: np.ndarray,
) -> None:
    """Write another sparse field's values at the columns, `places`, that `fill_tokens` chose."""
    dense = scratch.dense
    for i in range(len(out)):
        columns, values = load_row(rows, i)
        if summed_into is not None:
            sum_genes(columns, values, summed_into, dense)
        if scaling is not None:
            rescale(values, depths[i], scaling, scratch.memo)
        for j in range(len(columns)):
            dense[columns[j]] = values[j]
        for k in range(out.shape[1]):
            out[i, k] = pad_value if places[i, k] < 0 else dense[u64(places[i, k])]
        for j in range(len(columns)):
            dense[columns[j]] = 0
