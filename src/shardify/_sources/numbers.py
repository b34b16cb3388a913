"""Columns of numbers as spreadsheets write them: `0,05`, `1.234,5` or `1,234,567`."""

from collections.abc import Hashable, Iterable

import pandas as pd

from shardify._schema.errors import note, warn
from shardify._sources.tables import SEMICOLONS


def _pattern(decimal: str, thousands: str) -> str:
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands}][0-9]{{3}}){{1,4}}"
    whole = rf"(?:0|[1-9][0-9]{{0,14}}|{grouped})"
    return rf"-?{whole}(?:[{decimal}][0-9]+)?(?:[eE][-+]?[0-9]{{1,3}})?"


_WITH_POINT, _WITH_COMMA = _pattern(".", ","), _pattern(",", ".")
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
    semicolons = bool(table.attrs.get(SEMICOLONS))
    uses_comma = semicolons and bool(comma - point)
    table = table.copy(deep=False)
    table.attrs = {}
    for column, values in texts.items():
        commas, points = (values[values.str.contains(mark, regex=False)] for mark in ",.")
        if column in point and column not in comma:
            if len(commas):
                table[column] = _read(table[column], values, ".", ",", path)
        elif column in comma and column not in point:
            if semicolons or commas.str.contains(_NO_LIST).any():
                table[column] = _read(table[column], values, ",", ".", path)
            elif len(commas):
                _ambiguous(path, column, commas[0], "be a number or a list, so it stays text")
        elif column in comma and len(commas) and uses_comma:
            table[column] = _read(table[column], values, ",", ".", path)
        elif column in comma and len(commas):
            doubt = "have a decimal comma or a thousands separator, so it stays text"
            _ambiguous(path, column, commas[0], doubt)
        elif column in comma and len(points) and uses_comma:
            doubt = "have a thousands separator, but is taken to have a decimal point"
            _ambiguous(path, column, points[0], doubt)
    return table


def _distinct(column: pd.Series) -> pd.Index:
    values = pd.Index(column.dropna().unique(), dtype=object)
    return values[~values.isin(_MISSING)]


def _read(
    column: pd.Series, values: pd.Index, decimal: str, thousands: str, path: object
) -> pd.api.extensions.ExtensionArray:
    plain = values.str.replace(thousands, "").str.replace(decimal, ".")
    whole = plain.str.fullmatch("-?[0-9]+").all()
    numbers = pd.array([*map(int if whole else float, plain)], "Int64" if whole else "Float64")
    example = (values != plain).argmax()
    note(
        f"{path}: {column.name!r} holds numbers, and {values[example]} is read as {plain[example]}."
    )
    return numbers.take(values.get_indexer(column.astype(object)), allow_fill=True)


def _ambiguous(path: object, column: Hashable, example: str, doubt: str) -> None:
    warn(
        f"{path}: {example!r} in column {column!r} could {doubt}. Write numbers with a decimal "
        "point and no thousands separator."
    )
