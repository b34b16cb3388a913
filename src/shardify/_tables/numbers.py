"""Columns of numbers as spreadsheets write them: `0,05`, `1.234,5` or `1,234,567`."""

from collections.abc import Hashable, Iterable

import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._tables.user_tables import SEMICOLONS


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '][0-9]{{3}}){{1,4}}"
    whole = rf"(?:0|[1-9][0-9]{{0,14}}|{grouped})"
    return rf"-?{whole}(?:[{decimal}][0-9]+)?(?:[eE][-+]?[0-9]{{1,3}})?"


_WITH_POINT, _WITH_COMMA = _pattern(".", ","), _pattern(",", ".")
_PLAIN = r"-?(?:[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|[iI]nf)"
_MISSING = ("NA", "NaN", "nan", "n/a", "N/A", "#N/A")
# `1,2` could be a list of two numbers. `0,05` and `1,5E-03` could not.
_NO_LIST = r",0[0-9]|[eE]"


def with_numbers(table: pd.DataFrame, columns: Iterable[Hashable], path: object) -> pd.DataFrame:
    """Turn into numbers those of `columns` that have a decimal comma or thousands separators.

    Other columns stay as they are. So do those that can be read in two ways, with a warning.

    Args:
        table: From `read_table`.
    """
    texts = {
        c: _distinct(table[c]) for c in columns if pd.api.types.infer_dtype(table[c]) == "string"
    }
    point = {c for c, values in texts.items() if values.str.fullmatch(_WITH_POINT).all()}
    comma = {c for c, values in texts.items() if values.str.fullmatch(_WITH_COMMA).all()}
    uses_comma = table.attrs.get(SEMICOLONS) and comma - point
    table = table.copy(deep=False)
    table.attrs = {}
    for column, values in texts.items():
        # Where the comma is the decimal mark, 1.234 is not the plain number that it seems.
        grouped = uses_comma and column in comma and values.str.contains(".", regex=False).any()
        if values.str.fullmatch(_PLAIN).all() and not grouped:
            continue
        commas = values[values.str.contains(",")]
        evident = column not in point and commas.str.contains(_NO_LIST).any()
        if column in comma and (uses_comma or evident):
            table[column] = _read(table[column], values, ",", ".", path)
        elif column in point and (column not in comma or commas.empty):
            table[column] = _read(table[column], values, ".", ",", path)
        elif column in comma and len(commas):
            doubt = (
                "a decimal comma or a thousands separator"
                if column in point
                else "a number or a list"
            )
            warn(
                f"{path}: {commas[0]!r} in column {column!r} could show {doubt}, so the column "
                "stays text. Write numbers with a decimal point and no thousands separator."
            )
        else:
            _report_odd_values(values, column, path)
    return table


def _distinct(column: pd.Series) -> pd.Index:
    values = pd.Index(column.dropna().unique(), dtype=object)
    return values[~values.isin(_MISSING)]


def _read(
    column: pd.Series, values: pd.Index, decimal: str, thousands: str, path: object
) -> pd.api.extensions.ExtensionArray:
    plain = values.str.replace(f"[{thousands} ']", "", regex=True).str.replace(decimal, ".")
    whole = plain.str.fullmatch("-?[0-9]+").all()
    numbers = pd.array([*map(int if whole else float, plain)], "Int64" if whole else "Float64")
    example = (values != plain).argmax()
    note(
        f"{path}: {column.name!r} holds numbers, and {values[example]} is read as {plain[example]}."
    )
    return numbers.take(values.get_indexer(column.astype(object)), allow_fill=True)


def _report_odd_values(values: pd.Index, column: Hashable, path: object) -> None:
    """A row of units, or a cell such as `#DIV/0!`, makes text of a whole column of numbers."""
    is_number = values.str.fullmatch(f"{_WITH_POINT}|{_WITH_COMMA}")
    numbers, odd = values[is_number], values[~is_number]
    if len(numbers) > 2 * len(odd) > 0:
        # Whole numbers beside words are often names: chromosomes, or clusters.
        say = warn if numbers.str.contains("[.,]").any() else note
        say(
            f"{path}: column {column!r} stays text, because it has {listing(odd, 3)} among its "
            "numbers. If it is meant to hold numbers, correct those cells or leave them blank."
        )
