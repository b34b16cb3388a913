"""Finding the files of a `files` input, with their labels and splits, for files.py.

The input is a folder with a subfolder for each class, a table, or a list of `path label` lines.
"""

import os
import re
import unicodedata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._core.urls import as_path, is_url
from shardify._sources import folders
from shardify._sources.records.common import constant, numbers_if_exact
from shardify._tables.numbers import with_numbers
from shardify._tables.text import normalize, read_lines
from shardify._tables.user_tables import find_column, is_parquet, read_table

IMAGES = frozenset("avif bmp gif heic jp2 jpeg jpg pbm pgm png ppm tif tiff webp".split())  # noqa: SIM905
AUDIO = frozenset("aac aif aiff flac m4a mp3 ogg opus sox wav wma".split())  # noqa: SIM905

# Column names. Those in _LOOSE_PATHS count only if no column's values look like file names.
_PATHS = ("path", "filepath", "file", "filename", "imagepath", "imgpath", "audiopath", "wavpath")
_LOOSE_PATHS = ("image", "img", "audio", "wav", "fname")
_LABELS = ("label", "class", "classname", "cls", "category", "target", "labels", "y")
_SPLITS = ("split", "subset")

_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{0,7}"
_MEDIA = rf"\.(?i:{'|'.join(sorted(IMAGES | AUDIO))})"
# Patterns for `path label`, tried in order. Both may hold spaces, so the path ends at its closing
# quote, an image or audio extension, any extension, or else before the last word.
_LINE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r'"([^"]+)"(?:\s+(.*))?',
        rf"(.+{_MEDIA})(?:\s+(.*))?",
        rf"(.+?{_EXTENSION})\s+(.*)",
        r"(.+?)(?:\s+(\S+))?",
    )
]
_FILE_NAME = re.compile(rf'\S{_EXTENSION}(?:["\s,;|]|$)')
# A tab, or a separator beside a file name: the line is a row of a table.
_DELIMITED = re.compile(rf'\t|{_EXTENSION}"?\s*[,;|]|[,;|].*{_EXTENSION}"?$')


class Listing(NamedTuple):
    """The files that an input names.

    Attributes:
        obs: A row for each file, indexed by its path as written.
        label: The column that gives the class, if any.
        split: The column that gives the split, if any.
        notes: Messages for the user. They are returned, since an input is listed several times.
    """

    obs: pd.DataFrame
    label: str | None
    split: str | None
    notes: list[str]


def list_files(path: Path) -> Listing:
    if path.is_dir():
        return _from_folders(path)
    found = _from_table(path) if _is_table(path) else _from_lines(path)
    if not len(found.obs):
        raise InputError(f"{path} names no files.")
    if not found.split and "split" not in found.obs and (split := folders.split_in_name(path)):
        found.obs["split"] = constant(split, len(found.obs))
        return found._replace(split="split")
    return found


def locate(root: str, written: str) -> str | None:
    """Find a listed file, even if another system spelled its slashes or accents differently."""
    if is_url(root):
        url = as_path(root) / written.lstrip("/")
        return str(url) if url.is_file() else None
    exact = os.path.join(root, written)  # noqa: PTH118 (pathlib costs more than the stat)
    if os.path.isfile(exact):  # noqa: PTH113
        return exact
    slashed = written.replace("\\", "/")
    for name in (slashed, normalize(slashed), unicodedata.normalize("NFD", slashed)):
        if name != written and os.path.isfile(other := Path(root, name)):  # noqa: PTH113
            return str(other)
    return None


def _from_folders(root: Path) -> Listing:
    files = list(folders.walk(root))
    depth = len(root.parts)
    nested = [file for file in files if len(file.parts) > depth + 1]
    notes = []
    if nested and len(nested) < len(files):
        loose = [file.name for file in files if len(file.parts) == depth + 1]
        notes.append(f"{root}: files outside its folders are left out: {listing(loose)}.")
        files = nested
    if not files:
        raise InputError(f"{root} holds no files.")
    names = ["/".join(file.parts[depth:]) for file in files]
    if odd := [name for name in names if not name.isascii() and re.search("[\ud800-\udfff]", name)]:
        raise InputError(f"{root} has file names that are not UTF-8: {listing(odd)}. Rename them.")
    obs = pd.DataFrame(folders.folder_labels(root, files), index=names).dropna(axis=1, how="all")
    if "label" in obs:
        obs["label"] = _labels(obs["label"])
    label, split = (name if name in obs else None for name in ("label", "split"))
    return Listing(obs, label, split, notes)


def _is_table(path: Path) -> bool:
    """Tell a table from a list by the first lines that name a file, or else by its extension."""
    if is_parquet(path):
        return True
    lines = list(islice(filter(None, map(str.strip, read_lines(path))), 100))
    lines = [line for line in lines if _FILE_NAME.search(line)]
    if not lines:
        return bool({".csv", ".tsv"} & set(map(str.lower, path.suffixes)))
    return sum(bool(_DELIMITED.search(line)) for line in lines) * 2 > len(lines)


def _from_lines(path: Path) -> Listing:
    lines = [line.strip() for line in read_lines(path)]
    lines = [line for line in lines if line and not line.startswith(("# ", "```"))]
    # Lines above the first file name are a heading, unless they may be paths with no extension.
    first = next((k for k, line in enumerate(lines[:20]) if _FILE_NAME.search(line)), 0)
    if not all(map(_FILE_NAME.search, lines[first : first + 100])) or any(
        "/" in line.split()[0] for line in lines[:first]
    ):
        first = 0
    notes = [f"{path}: taken for a heading, and left out: {listing(lines[:first])}."]
    names, labels = [], []
    for line in lines[first:]:
        match = next(filter(None, (pattern.fullmatch(line) for pattern in _LINE_PATTERNS)))
        names.append(match[1])
        label = match[2] and normalize(match[2])
        labels.append(label[1:-1] if label and re.fullmatch('"[^"]*"', label) else label)
    obs = pd.DataFrame({"label": _labels(pd.Series(labels))} if any(labels) else {})
    obs = obs.reindex(range(len(names))).set_axis(names)
    return Listing(obs, "label" if any(labels) else None, None, notes if first else [])


def _from_table(path: Path) -> Listing:
    table = read_table(path, expect=(*_PATHS, *_LOOSE_PATHS, *_LABELS, *_SPLITS))
    no_header = list(table.columns) == list(range(table.shape[1]))
    # A first row with no file name, above rows that have one, is a header of unknown names.
    if no_header and _path_column(table[:1]) is None and _path_column(table[1:]) is not None:
        table, no_header = read_table(path, header=True), False
    paths = find_column(table, _PATHS, path, required=False)
    if paths is None:
        paths = _path_column(table)
    if paths is None:
        paths = 0 if no_header else find_column(table, (*_PATHS, *_LOOSE_PATHS), path)
    if (blank := table[paths].isna()).any():
        raise InputError(
            f"{path} names no file in {counted(blank.sum(), 'row')}, starting with row "
            f"{blank.argmax() + 1:,} of the table. Give every row a file, or remove the row."
        )
    obs = table.drop(columns=paths).set_axis(pd.Index(table[paths].astype(str)).rename(None))
    if no_header:
        obs.columns = pd.Index(["label" if obs.shape[1] == 1 else f"column {k + 1}" for k in obs])
    split = find_column(obs, _SPLITS, path, required=False)
    label = find_column(obs, _LABELS, path, required=False)
    others = [name for name in obs if name not in (split, "column 1")]
    notes = []
    if (media_column := _media_column(obs.drop(columns=label or []))) is not None:
        notes.append(
            f"{path}: the files stored are those such as {obs.index[0]!r}. The column "
            f"{media_column!r} names files too, and is kept only as text."
        )
    if label is None and len(others) == 1 and others[0] != media_column:
        label = others[0]
    obs = with_numbers(obs, [name for name in obs if name not in (label, split)], path)
    for name in obs:
        obs[name] = _labels(obs[name]) if name == label else numbers_if_exact(obs[name])
    return Listing(obs, label, split, notes)


def _path_column(table: pd.DataFrame) -> str | int | None:
    """Return the first column in which most values end in a file extension."""
    for name, values in table[:100].items():
        if values.astype(str).str.contains(rf"\S{_EXTENSION}$").sum() * 2 > len(values):
            return name
    return None


def _media_column(table: pd.DataFrame) -> object:
    """Return the first column that names images or audio, such as masks, and so is no label."""
    for name, values in table[:100].items():
        if len(values) and values.astype(str).str.contains(f"{_MEDIA}$").all():
            return name
    return None


def _labels(column: pd.Series) -> pd.Series:
    """Turn integer labels into numbers. Others stay as written, so that 1.0 differs from 1."""
    numbers = numbers_if_exact(column)
    return numbers if pd.api.types.is_integer_dtype(numbers) else column
