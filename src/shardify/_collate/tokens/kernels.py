"""Kernels that turn CSR rows into token sequences.

An argument that may be None switches a step off when the kernel is compiled.
"""

from typing import NamedTuple

import numpy as np

from shardify._collate.scaling import Scaling, rescale
from shardify._collate.streaming import stream
from shardify._collate.tokens.random_choices import Pools, draw_zeros, quantise, thin
from shardify._collate.tokens.ranking import HALF, CellEntries, Scratch, rank, score, sort_picks
from shardify._native.intrinsics import fence
from shardify._native.kernels import i64, inner_kernel, kernel, u64
from shardify._schema.classes import UNKNOWN


class SequenceOptions(NamedTuple):
    """What a sequence holds. `Tokens` documents the options.

    Attributes:
        tokens: int32 token of each stored column. Empty where each column is its own token.
        first: int64 tokens, none or one, to put before the genes. `last` are put after them.
    """

    k: int
    zeros: int
    fill: bool
    tokens: np.ndarray
    first: np.ndarray
    last: np.ndarray
    pad_token: int
    pad_value: float


class BatchRows(NamedTuple):
    """A batch's CSR rows, with uint32 columns, and each cell's depth, seed and panel."""

    indptr: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    depths: np.ndarray
    seeds: np.ndarray
    panels: np.ndarray


class Sequences(NamedTuple):
    """Cells by places in the sequence. The last two have no rows where they are not wanted.

    Attributes:
        columns: int32 stored column at each place, or -1.
    """

    tokens: np.ndarray
    values: np.ndarray
    mask: np.ndarray
    positions: np.ndarray
    columns: np.ndarray


@kernel
def fill_tokens(
    cells: BatchRows,
    layout: SequenceOptions,
    eligible: np.ndarray | None,
    medians: np.ndarray | None,
    random_among_all: bool | None,
    binning: tuple[int, bool] | None,
    pools: Pools | None,
    scaling: Scaling | None,
    order: np.ndarray | None,
    positions: np.ndarray,
    scratch: Scratch,
    out: Sequences,
) -> int:
    """Write every element of `out`, and return the length of the longest sequence.

    Args:
        eligible: uint8, for each stored column: whether it may be a token.
        medians: float64, for each stored column: what to divide by before ranking.
        random_among_all: Choose at random among all expressed genes, or else among those that
            tie at the cut. None for no random choice.
        binning: The number of bins, and whether to take quantiles before choosing the `k`.
        order: uint32, for each stored column: a key to order the chosen genes by.
        positions: int32, for each stored column: its position bin.
    """
    genes, levels = ranked = scratch.ranked
    enough = layout.k if random_among_all is None and binning is None else len(genes)
    longest = 0
    for i in range(len(out.tokens)):
        start, end, seed = cells.indptr[i], cells.indptr[i + 1], cells.seeds[i]
        cell = CellEntries(cells.columns[start:end], cells.values[start:end])

        expressed = rank(cell, eligible, medians, enough, scratch)
        count = expressed if expressed < layout.k else layout.k
        if random_among_all is not None:
            low, high = i64(0), expressed
            if count < expressed and not random_among_all:
                low, high = _tie(ranked, medians, expressed, count)
        if binning is not None and binning[1]:
            quantise(levels[:expressed], binning[0], seed)
        if random_among_all is not None and count < expressed:
            thin(ranked, low, high, count - low, seed)
        if binning is not None and not binning[1]:
            quantise(levels[:count], binning[0], seed)
        if scaling is not None:
            rescale(levels[:count], cells.depths[i], scaling, scratch.memo)

        if pools is not None:
            added = genes[count : (layout.k if layout.fill else count) + layout.zeros]
            drawn = draw_zeros(cell, pools, cells.panels[i], seed, scratch.taken, added)
            for k in range(count, count + drawn):
                levels[k] = 0
            count += drawn
        if order is not None:
            _reorder(genes[:count], levels, order, scratch)
        length = _write(genes[:count], layout, positions, scratch.row, out, i)
        longest = length if length > longest else longest
    fence()
    return longest


@inner_kernel
def _tie(ranked: CellEntries, medians: np.ndarray | None, size: int, cut: int) -> tuple[int, int]:
    """The range of ranked genes that tie with the last one before `cut`."""
    level = score(ranked, medians, u64(cut - 1))
    low, high = cut - 1, cut
    while low > 0 and score(ranked, medians, u64(low - 1)) == level:
        low -= 1
    while high < size and score(ranked, medians, u64(high)) == level:
        high += 1
    return low, high


@inner_kernel
def _reorder(genes: np.ndarray, levels: np.ndarray, order: np.ndarray, scratch: Scratch) -> None:
    words, picks, spare = levels.view(np.uint32), scratch.picks, scratch.spare
    for k in range(len(genes)):
        picks[k] = u64(order[genes[k]]) << HALF | u64(k)
    sort_picks(picks[: len(genes)], spare, scratch.buckets)
    for k in range(len(genes)):
        spare[k] = u64(words[k]) << HALF | u64(genes[k])
    for k in range(len(genes)):
        pair = spare[np.uint32(picks[k])]
        genes[k], words[k] = pair, pair >> HALF


@inner_kernel
def _write(
    genes: np.ndarray,
    layout: SequenceOptions,
    positions: np.ndarray,
    own: CellEntries,
    out: Sequences,
    i: int,
) -> int:
    """Complete `own`, which `genes` are part of, as row `i`. Return the sequence's length."""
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

    table, tokens, values, mask = layout.tokens, own.columns.view(np.int32), own.values, out.mask[i]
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
    stream(tokens, out.tokens[i])
    stream(values, out.values[i])
    return length


@kernel
def fill_layer(
    cells: BatchRows,
    scratch: Scratch,
    places: np.ndarray,
    scaling: Scaling | None,
    pad_value: float,
    out: np.ndarray,
) -> None:
    """Write another sparse field's values at the columns that `fill_tokens` chose."""
    spread = scratch.spread
    for i in range(len(out)):
        start, end = cells.indptr[i], cells.indptr[i + 1]
        columns, values = cells.columns[start:end], cells.values[start:end]
        if scaling is not None:
            rescale(values, cells.depths[i], scaling, scratch.memo)
        for j in range(len(columns)):
            spread[columns[j]] = values[j]
        for k in range(out.shape[1]):
            out[i, k] = pad_value if places[i, k] < 0 else spread[u64(places[i, k])]
        for j in range(len(columns)):
            spread[columns[j]] = 0
