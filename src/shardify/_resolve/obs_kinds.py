"""The warning about obs columns in which a conversion or an append mixes kinds of values."""

from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.obs import OWN_COLUMNS, InputSamples
from shardify._resolve.outcome import Existing
from shardify._tables.kinds import Held, clash_warning, kind_of

_REMEDY = (
    "If you use one, give it one type in all inputs, or afterwards pass shardify.annotate a "
    "DataFrame that has it in one type for all samples."
)


def report_mixed_kinds(
    gathered: InputSamples,
    joined: InputSamples,
    existing: Existing | None,
    diagnostics: Diagnostics,
) -> None:
    """`gathered` has the inputs' own columns. In `joined`, tables have added or replaced some."""
    obs = joined.obs
    columns = [column for column in obs.columns if column not in OWN_COLUMNS]
    own = {c for c in columns if obs.readers[c] is gathered.obs.readers.get(c)}
    found = [held for held in gathered.kinds if held.column in own]
    if existing:
        # A label's column may have been rebuilt as text, and classes meet by their text anyway.
        for column in [c for c in columns if c not in own and c not in existing.schema.label]:
            if kind := kind_of(obs.column_blocks(column)):
                found.append(Held(column, kind, ["the joined table"]))
        found = [*existing.kinds_of(list(dict.fromkeys(held.column for held in found))), *found]
    if message := clash_warning(found, _REMEDY):
        diagnostics.warn(message)
