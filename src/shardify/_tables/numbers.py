"""Parsing numbers as spreadsheets write them: `0,05`, `1.234,5` or `1,234,567`.

`read_table` leaves every cell as text. Callers apply this to the columns that are not labels.
"""

from collections.abc import Hashable, Iterable

import pandas as pd

from shardify._core.errors import listing, note, warn
from shardify._tables.user_tables import SEMICOLONS


def number_pattern(decimal: str, thousands: str) -> str:
    """Return a regex for a number. A space or an apostrophe may also separate thousands."""
    grouped = rf"[1-9][0-9]{{0,2}}(?:[{thousands} '][0-9]{{3}}){{1,4}}"
    whole = rf"(?:0|[1-9][0-9]{{0,14}}|{grouped})"
    return rf"-?{whole}(?:[{decimal}][0-9]+)?(?:[eE][-+]?[0-9]{{1,3}})?"


_WITH_POINT, _WITH_COMMA = number_pattern(".", ","), number_pattern(",", ".")
_PLAIN = r"-?(?:[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?|[iI]nf)"
MISSING = ("NA", "NaN", "nan", "n/a", "N/A", "#N/A")
# `1,2` could be a list of two numbers. `0,05` and `1,5E-03`, which match this, could not.
_NOT_A_LIST = r",0[0-9]|[eE]"


def with_numbers(table: pd.DataFrame, columns: Iterable[Hashable], path: object) -> pd.DataFrame:
    """Parse those of `columns` that hold numbers with a decimal comma or thousands separators.

    `table` comes from `read_table`, and a copy is returned. Other columns stay text, plain numbers
    included. A column that can be read in two ways stays text too, with a warning.
    """
    formats = number_formats(table, columns, path)
    table = table.copy(deep=False)
    table.attrs = {}
    for column, (decimal, thousands) in formats.items():
        table[column] = parse_numbers(table[column], decimal, thousands, path)
    return table


def number_formats(
    table: pd.DataFrame, columns: Iterable[Hashable], path: object
) -> dict[Hashable, tuple[str, str]]:
    """Return the decimal mark and thousands separator of each column that `with_numbers` parses."""
    texts = {
        c: _distinct(table[c]) for c in columns if pd.api.types.infer_dtype(table[c]) == "string"
    }
    # The columns that can be read with a decimal point, and those that can with a decimal comma.
    point = {c for c, values in texts.items() if values.str.fullmatch(_WITH_POINT).all()}
    comma = {c for c, values in texts.items() if values.str.fullmatch(_WITH_COMMA).all()}
    # If one column needs a decimal comma and `;` is the separator, the whole table uses commas.
    uses_comma = table.attrs.get(SEMICOLONS) and comma - point
    formats = {}
    for column, values in texts.items():
        # In such a table 1.234 means 1234, though it looks like a plain number.
        has_thousands = (
            uses_comma and column in comma and values.str.contains(".", regex=False).any()
        )
        if values.str.fullmatch(_PLAIN).all() and not has_thousands:
            continue
        if has_thousands and values.str.fullmatch(_PLAIN).all():
            warn(
                f"{path} has decimal commas, so the points in column {column!r} are read as "
                "thousands separators. If they are decimal points, write them as commas."
            )
        with_comma = values[values.str.contains(",")]
        needs_comma = column not in point and with_comma.str.contains(_NOT_A_LIST).any()
        if column in comma and (uses_comma or needs_comma):
            formats[column] = ",", "."
        elif column in point and (column not in comma or with_comma.empty):
            formats[column] = ".", ","
        elif column in comma and len(with_comma):
            doubt = (
                "a decimal comma or a thousands separator"
                if column in point
                else "a number or a list"
            )
            warn(
                f"{path}: {with_comma[0]!r} in column {column!r} could show {doubt}, so the column "
                "stays text. Write numbers with a decimal point and no thousands separator."
            )
        else:
            _report_odd_values(values, column, path)
    return formats


def _distinct(column: pd.Series) -> pd.Index:
    """Return the distinct values, without those that mean "missing"."""
    values = pd.Index(column.dropna().unique(), dtype=object)
    return values[~values.isin(MISSING)]


def parse_numbers(
    column: pd.Series, decimal: str, thousands: str, path: object
) -> pd.api.extensions.ExtensionArray:
    """Return each row's number. Each distinct value is parsed once."""
    values = _distinct(column)
    plain = values.str.replace(f"[{thousands} ']", "", regex=True).str.replace(decimal, ".")
    whole = plain.str.fullmatch("-?[0-9]+").all()
    numbers = pd.array([*map(int if whole else float, plain)], "Int64" if whole else "Float64")
    example = (values != plain).argmax()
    note(
        f"{path}: {column.name!r} holds numbers, and {values[example]} is read as {plain[example]}."
    )
    return numbers.take(values.get_indexer(column.astype(object)), allow_fill=True)


def _report_odd_values(values: pd.Index, column: Hashable, path: object) -> None:
    """Name the few values, such as a unit or `#DIV/0!`, that keep a column of numbers as text."""
    is_number = values.str.fullmatch(f"{_WITH_POINT}|{_WITH_COMMA}")
    numbers, odd = values[is_number], values[~is_number]
    if len(numbers) > 2 * len(odd) > 0:
        # Integers mixed with words are often names, as of chromosomes, so they get only a note.
        report = warn if numbers.str.contains("[.,]").any() else note
        report(
            f"{path}: column {column!r} stays text, because it has {listing(odd, 3)} among its "
            "numbers. If it is meant to hold numbers, correct those cells or leave them blank."
        )
