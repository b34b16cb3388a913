"""The classes of the samples that come from a shard set, and corrections of them.

A stored class need not be the value in obs, since `--rename-labels` and `--roll-up` leave obs as it
is. So a sample keeps its class until its label is corrected, by a table or in an exported file. A
corrected label is taken as it is written.

Each of the label's columns is handled as codes into one list of texts, in which -1 is no value.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from shardify._core.blocks import code_type
from shardify._core.errors import listing
from shardify._core.units import by_number, counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.obs import InputSamples
from shardify._schema.classes import name_parts
from shardify._sources.base import Source
from shardify._sources.stored.base import Origin, StoredInput
from shardify._tables.block_table import BlockTable, sliced
from shardify._tables.user_tables import as_read

_WHOLE_FLOAT = re.compile(r"^(-?[0-9]+)\.0$")


def with_stored_classes(
    samples: InputSamples,
    before: BlockTable,
    sources: Sequence[Source],
    origins: Sequence[Origin],
    label: tuple[str, ...],
    replaced: Collection[str],
    diagnostics: Diagnostics,
) -> InputSamples:
    """Return the samples with the classes of `origins` in the label's columns.

    Args:
        before: obs as it was before any table was joined.
        replaced: The columns that a table has changed.
    """
    if not origins or not label:
        return samples
    columns = [_LabelColumn(name, samples.obs, before, name in replaced) for name in label]
    has_them = [isinstance(s, StoredInput) and s.origin in origins for s in sources]
    stored, firsts = _stored_codes(before, origins), np.cumsum([0, *samples.sizes]).tolist()
    for source, has, first in zip(sources, has_them, firsts, strict=False):
        if has and isinstance(source, StoredInput) and not source.number:
            rows = slice(first, first + int(source.origin.edges[-1]))
            _put_classes(columns, source.origin, rows, stored[rows], diagnostics)
    own = zip(samples.columns, has_them, strict=True)
    having = tuple((*names, *label) if has else names for names, has in own)
    classes = {column.name: sliced(column.categorical()) for column in columns}
    return replace(samples.with_columns(classes), columns=having)


def _stored_codes(obs: BlockTable, origins: Sequence[Origin]) -> np.ndarray:
    """Return `_label`, with -1 where it is no code, as in other inputs or after an edit."""
    count = max(len(origin.schema.classes) for origin in origins)
    codes = np.empty(len(obs), code_type(count))
    for rows in obs.row_blocks():
        block = obs.series("_label", rows)
        if block.dtype.kind not in "iuf":
            block = pd.to_numeric(block.astype(object), errors="coerce")
        numbers = block.to_numpy(np.float64, na_value=np.nan)
        codes[rows] = np.where((numbers >= 0) & (numbers < count), numbers, -1)
    return codes


class _LabelColumn:
    """One of the label's columns. `codes` start as its values, and end as the classes' part."""

    def __init__(self, name: str, obs: BlockTable, before: BlockTable, is_replaced: bool) -> None:
        self.name, self._code_of = name, dict[str, int]()
        self.codes = self._read(obs)
        self._before = self._read(before) if is_replaced else None

    def encode(self, texts: Iterable[str]) -> np.ndarray:
        """Return the code of each text, and then -1."""
        codes = (self._code_of.setdefault(text, len(self._code_of)) for text in texts)
        return np.array([*codes, -1], np.int32)

    def texts(self) -> list[str]:
        return list(self._code_of)

    def categorical(self) -> pd.Categorical:
        return pd.Categorical.from_codes(self.codes, pd.Index(self.texts(), dtype=object))

    def replaced(self, rows: slice) -> np.ndarray | bool:
        """Return whether a table has changed the value of each of these rows."""
        if self._before is None:
            return False
        plain = pd.factorize(np.array(self._plain_texts(), object))[0]
        plain = np.append(plain, -1).astype(np.int32)
        return plain[self.codes[rows]] != plain[self._before[rows]]

    def spell_as(self, rows: slice, classes: np.ndarray) -> None:
        """Spell a table's values as the `classes` that they stand for, where that is certain."""
        if self._before is None:
            return
        plain, names = self._plain_texts(), set(classes[:-1].tolist())
        uses = Counter(plain[code] for code in names)
        class_of = {plain[code]: code for code in names if uses[plain[code]] == 1}
        recode = [class_of.get(text, code) for code, text in enumerate(plain)]
        self.codes[rows] = np.array([*recode, -1], np.int32)[self.codes[rows]]

    def _plain_texts(self) -> list[str]:
        """Return the texts without what a saved table may change: outer spaces, and 1.0 for 1."""
        return [_WHOLE_FLOAT.sub(r"\1", as_read(text)) for text in self._code_of]

    def _read(self, obs: BlockTable) -> np.ndarray:
        if self.name not in obs.columns:
            return np.full(len(obs), -1, np.int32)
        text = obs.text(self.name)
        return self.encode(text.categories)[text.codes]


def _put_classes(
    columns: Sequence[_LabelColumn],
    origin: Origin,
    rows: slice,
    stored: np.ndarray,
    diagnostics: Diagnostics,
) -> None:
    """Replace the values in an origin's `rows` by the `stored` classes, except corrected ones."""
    stored[stored >= len(origin.schema.classes)] = -1
    own_names = zip(origin.schema.label, columns, strict=True)
    corrected = [origin.edited_labels(name) | column.replaced(rows) for name, column in own_names]
    is_corrected = np.logical_or.reduce(corrected)
    for place, (column, changed) in enumerate(zip(columns, corrected, strict=True)):
        names = column.encode(name_parts(name)[place] for name in origin.schema.classes)
        column.spell_as(rows, names)
        values, classes = column.codes[rows], names[stored]
        if changed.any():
            moved = ~changed & (stored >= 0) & (values != classes)
            # The user has edited a copy of the column or of the classes, and most rows tell which.
            as_written = bool((changed & (values == classes)).sum() > moved.sum())
            if moved.any():
                diagnostics.warn(_moved_message(column, values[moved], classes[moved], as_written))
            if as_written:
                continue
        # A sample without a joint class gets one when its other column is filled in.
        np.copyto(values, classes, where=~changed & ((stored >= 0) | ~is_corrected))


def _moved_message(
    column: _LabelColumn, values: np.ndarray, classes: np.ndarray, as_written: bool
) -> str:
    """Say what becomes of the samples whose unchanged value is not their class."""
    texts, firsts = [*column.texts(), ""], np.unique(values, return_index=True)[1]
    moves = listing((f"{texts[values[row]]} -> {texts[classes[row]]}" for row in firsts), 3)
    samples = counted(len(values), "sample")
    if as_written:
        return (
            f"The new {column.name!r} mostly names the classes, so every label is taken as it is "
            f"written. For {samples}, that undoes an earlier --rename-labels or --roll-up: {moves}."
        )
    return (
        f"{samples} whose {column.name!r} is unchanged {by_number(len(values), 'stays', 'stay')} "
        f"where --rename-labels or --roll-up put them: {moves}. The corrected labels are taken as "
        "they are written. To take every label so, give --label."
    )
