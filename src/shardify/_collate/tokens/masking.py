"""Hiding some genes' tokens or values from a model, for it to predict.

These steps run on the finished sequences. Whether a place is hidden depends only on the cell's seed
and the place's number, so the batch's width and its other cells make no difference.
"""

import numpy as np

from shardify._collate.tokens.random_choices import MASKING, REPLACING, VALUE_MASKING, below
from shardify._native.kernels import inner_kernel, kernel, u64

IGNORED = -100
"""The label that torch's and Hugging Face's losses skip."""

HIDDEN_VALUE = -1

_STEPS = 1 << 32
"""A probability is applied by comparing a random number below this with a threshold."""


@inner_kernel
def _end_of_genes(mask: np.ndarray, trail: int) -> int:
    """Return the place after a sequence's last gene. `trail` special tokens follow the genes."""
    length = 0
    for k in range(len(mask)):
        length += mask[k]
    return length - trail


@kernel
def mask_tokens(
    tokens: np.ndarray,
    mask: np.ndarray,
    specials: tuple[int, int],
    seeds: np.ndarray,
    share: float,
    mask_token: int,
    replacements: np.ndarray,
    out: tuple[np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """Write `input_ids`, `attention_mask` and `labels`, the three matrices of `out`, as BERT does.

    Each gene is chosen with probability `share`. Of those chosen, 80% become `mask_token`, 10%
    become one of the `replacements`, and 10% stay. `specials` is the number of special tokens
    before the genes, and after them.
    """
    chosen = int(share * _STEPS)
    masked, changed = chosen * 8 // 10, chosen * 9 // 10
    for i in range(len(tokens)):
        row, real, seed = tokens[i], mask[i], seeds[i]
        inputs, attention, labels = out[0][i], out[1][i], out[2][i]
        for k in range(len(row)):
            inputs[k], attention[k], labels[k] = row[k], real[k], IGNORED
        for k in range(specials[0], _end_of_genes(real, specials[1])):
            number, place = below(seed, MASKING + k, _STEPS), u64(k)
            if number >= chosen:
                continue
            labels[place] = row[place]
            if number < masked:
                inputs[place] = mask_token
            elif number < changed:
                inputs[place] = replacements[u64(below(seed, REPLACING + k, len(replacements)))]


@kernel
def mask_values(
    values: np.ndarray,
    mask: np.ndarray,
    specials: tuple[int, int],
    seeds: np.ndarray,
    share: float,
    out: np.ndarray,
) -> None:
    """Copy `values` to `out`, hiding each gene's with probability `share`. See `mask_tokens`."""
    chosen = int(share * _STEPS)
    for i in range(len(values)):
        row, hidden, seed = values[i], out[i], seeds[i]
        for k in range(len(row)):
            hidden[k] = row[k]
        for k in range(specials[0], _end_of_genes(mask[i], specials[1])):
            is_chosen = below(seed, VALUE_MASKING + k, _STEPS) < chosen
            hidden[u64(k)] = np.float32(HIDDEN_VALUE) if is_chosen else row[u64(k)]
