"""Which files an input names, and what it says about each: a list, a table or folders."""

import os
import re
import unicodedata
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._sources import folders
from shardify._sources.records.common import constant, numbers_if_exact
from shardify._tables.numbers import with_numbers
from shardify._tables.text import read_bytes, tidy
from shardify._tables.user_tables import find_column, read_lines, read_table

IMAGES = frozenset("avif bmp gif heic jp2 jpeg jpg pbm pgm png ppm tif tiff webp".split())  # noqa: SIM905
AUDIO = frozenset("aac aif aiff flac m4a mp3 ogg opus sox wav wma".split())  # noqa: SIM905

_PATHS = ("path", "filepath", "file", "filename", "imagepath", "imgpath", "audiopath", "wavpath")
_LOOSE_PATHS = ("image", "img", "audio", "wav", "fname")
_LABELS = ("label", "class", "classname", "cls", "category", "target", "labels", "y")
_SPLITS = ("split", "subset")

_EXTENSION = r"\.[A-Za-z][A-Za-z0-9]{0,7}"
_MEDIA = rf"\.(?i:{'|'.join(sorted(IMAGES | AUDIO))})"
# Paths and labels may both hold spaces, so the cut is after what looks most like an extension.
_LINES = [
    re.compile(pattern)
    for pattern in (
        r'"([^"]+)"(?:\s+(.*))?',
        rf"(.+{_MEDIA})(?:\s+(.*))?",
        rf"(.+?{_EXTENSION})\s+(.*)",
        r"(.+?)(?:\s+(\S+))?",
    )
]
_HAS_FILE = re.compile(rf'\S{_EXTENSION}(?:["\s,;|]|$)')
_DELIMITED = re.compile(rf'\t|{_EXTENSION}"?\s*[,;|]|[,;|].*{_EXTENSION}"?$')


class Listing(NamedTuple):
    """`obs` is indexed by path, as written. `remarks` are for the user, once."""

    obs: pd.DataFrame
    label: str | None
    split: str | None
    remarks: list[str]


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
    """The file that a list means, even if another system spelled its slashes or accents."""
    exact = os.path.join(root, written)  # noqa: PTH118 (pathlib costs more than the stat)
    if os.path.isfile(exact):  # noqa: PTH113
        return exact
    slashed = written.replace("\\", "/")
    for name in (slashed, tidy(slashed), unicodedata.normalize("NFD", slashed)):
        if name != written and os.path.isfile(other := Path(root, name)):  # noqa: PTH113
            return str(other)
    return None


def _from_folders(root: Path) -> Listing:
    files = list(folders.walk(root))
    depth = len(root.parts)
    nested = [file for file in files if len(file.parts) > depth + 1]
    remarks = []
    if nested and len(nested) < len(files):
        loose = [file.name for file in files if len(file.parts) == depth + 1]
        remarks.append(f"{root}: files outside its folders are left out: {listing(loose)}.")
        files = nested
    if not files:
        raise InputError(f"{root} holds no files.")
    names = ["/".join(file.parts[depth:]) for file in files]
    if odd := [name for name in names if not name.isascii() and re.search("[\ud800-\udfff]", name)]:
        raise InputError(f"{root} has file names that are not UTF-8: {listing(odd)}. Rename them.")
    obs = pd.DataFrame(folders.places(root, files), index=names).dropna(axis=1, how="all")
    if "label" in obs:
        obs["label"] = _labels(obs["label"])
    label, split = (name if name in obs else None for name in ("label", "split"))
    return Listing(obs, label, split, remarks)


def _is_table(path: Path) -> bool:
    if next(read_bytes(path), b"").startswith(b"PAR1\x15"):
        return True
    lines = list(islice(filter(None, map(str.strip, read_lines(path))), 100))
    lines = [line for line in lines if _HAS_FILE.search(line)]
    if not lines:
        return bool({".csv", ".tsv"} & set(map(str.lower, path.suffixes)))
    return sum(bool(_DELIMITED.search(line)) for line in lines) * 2 > len(lines)


def _from_lines(path: Path) -> Listing:
    lines = [line.strip() for line in read_lines(path)]
    lines = [line for line in lines if line and not line.startswith(("# ", "```"))]
    first = next((k for k, line in enumerate(lines[:20]) if _HAS_FILE.search(line)), 0)
    if not all(map(_HAS_FILE.search, lines[first : first + 100])) or any(
        "/" in line.split()[0] for line in lines[:first]
    ):
        first = 0
    remarks = [f"{path}: taken for a heading, and left out: {listing(lines[:first])}."]
    names, labels = [], []
    for line in lines[first:]:
        match = next(filter(None, (pattern.fullmatch(line) for pattern in _LINES)))
        names.append(match[1])
        label = match[2] and tidy(match[2])
        labels.append(label[1:-1] if label and re.fullmatch('"[^"]*"', label) else label)
    obs = pd.DataFrame({"label": _labels(pd.Series(labels))} if any(labels) else {})
    obs = obs.reindex(range(len(names))).set_axis(names)
    return Listing(obs, "label" if any(labels) else None, None, remarks if first else [])


def _from_table(path: Path) -> Listing:
    expect = (*_PATHS, *_LOOSE_PATHS, *_LABELS, *_SPLITS)
    table = read_table(path, expect=expect)
    headless = list(table.columns) == list(range(table.shape[1]))
    if headless and _path_column(table[:1]) is None and _path_column(table[1:]) is not None:
        table, headless = read_table(path, header=True), False
    paths = find_column(table, _PATHS, path, required=False)
    if paths is None:
        paths = _path_column(table)
    if paths is None:
        paths = 0 if headless else find_column(table, (*_PATHS, *_LOOSE_PATHS), path)
    if (blank := table[paths].isna()).any():
        raise InputError(
            f"{path}: {blank.sum():,} rows name no file, the first being row "
            f"{blank.argmax() + 1:,} of the table. Fill them in or remove them."
        )
    obs = table.drop(columns=paths).set_axis(pd.Index(table[paths].astype(str)).rename(None))
    if headless:
        only = obs.shape[1] == 1
        obs.columns = pd.Index(["label" if only else f"column {k + 1}" for k in obs.columns])
    split = find_column(obs, _SPLITS, path, required=False)
    label = find_column(obs, _LABELS, path, required=False)
    others = [name for name in obs if name not in (split, "column 1")]
    remarks = []
    if (rival := _media_column(obs.drop(columns=label or []))) is not None:
        remarks.append(
            f"{path}: the files stored are those such as {obs.index[0]!r}. The column {rival!r} "
            "names files too, and is kept only as text."
        )
    if label is None and len(others) == 1 and others[0] != rival:
        label = others[0]
    obs = with_numbers(obs, [name for name in obs if name not in (label, split)], path)
    for name in obs:
        obs[name] = _labels(obs[name]) if name == label else numbers_if_exact(obs[name])
    return Listing(obs, label, split, remarks)


def _path_column(table: pd.DataFrame) -> str | int | None:
    for name, values in table[:100].items():
        if values.astype(str).str.contains(rf"\S{_EXTENSION}$").sum() * 2 > len(values):
            return name
    return None


def _media_column(table: pd.DataFrame) -> object:
    """One that names images or audio, such as masks. It is no label."""
    names = (
        name for name, v in table[:100].items() if v.astype(str).str.contains(f"{_MEDIA}$").all()
    )
    return next(names, None) if len(table) else None


def _labels(column: pd.Series) -> pd.Series:
    """Whole numbers as numbers, and all else as written: the label 1.0 is not the label 1."""
    numbers = numbers_if_exact(column)
    return numbers if pd.api.types.is_integer_dtype(numbers) else column
