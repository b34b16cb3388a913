"""From the label's columns to classes: renamed, rolled up and coded."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._core.units import counted
from shardify._resolve.diagnostics import Diagnostics
from shardify._resolve.labels.roll_up import is_size, roll_up
from shardify._schema.classes import UNKNOWN, ClassName, is_placeholder
from shardify._schema.encoders import text_of
from shardify._schema.hierarchy import Hierarchy

ONE_CLASS = "all"
MOST_CLASSES = 1_000_000


@dataclass(frozen=True)
class Labels:
    """An int32 position in `names` for each sample, or -1. Some names may be unused."""

    codes: np.ndarray
    names: Sequence[ClassName]

    def take(self, rows: np.ndarray) -> "Labels":
        return Labels(self.codes[rows], self.names)

    def sizes(self) -> np.ndarray:
        return np.bincount(self.codes + 1, minlength=len(self.names) + 1)[1:]

    def counts(self) -> dict[ClassName, int]:
        """The size of each class that has samples."""
        sizes = zip(self.names, self.sizes().tolist(), strict=True)
        return {name: size for name, size in sizes if size}

    def recoded(self, classes: Sequence[ClassName]) -> "Labels":
        """With codes into `classes`. A name that is not among them becomes -1."""
        position = {name: code for code, name in enumerate(classes)}
        codes = [position.get(name, UNKNOWN) for name in self.names]
        return Labels(np.array([*codes, UNKNOWN], np.int32)[self.codes], classes)


def parts(name: ClassName) -> tuple[str, ...]:
    return (name,) if isinstance(name, str) else name


def in_order(names: Collection[ClassName], label: Sequence[str]) -> list[ClassName]:
    """Sorted as encoders sort values, so that a class and its value in obs share a code."""
    columns = zip(label, zip(*map(parts, names), strict=True), strict=False)
    ranks = [text_of(pd.Series(texts, name=c, dtype=object)).codes.tolist() for c, texts in columns]
    return [entry[-1] for entry in sorted(zip(*ranks, names, strict=True))]


def renamed(text: pd.Categorical, renames: Mapping[str, str], column: str) -> pd.Categorical:
    """A column's text under its new names. Tables are trimmed, so outer spaces need not match."""
    names = [renames.get(name, renames.get(name.strip(), name)) for name in text.categories]
    kept = sorted({name for name in names if not is_placeholder(name, column)})
    codes = Labels(np.asarray(text.codes), names).recoded(kept).codes
    return pd.Categorical.from_codes(codes, categories=pd.Index(kept, dtype=object))


def combine(columns: Sequence[pd.Categorical]) -> np.ndarray:
    """A dense code for each combination of values, in their order. -1 where any is missing."""
    codes = columns[0].codes.astype(np.int32)
    for column in columns[1:]:
        known = (codes >= 0) & (column.codes >= 0)
        pairs = codes[known].astype(np.int64) * len(column.categories) + column.codes[known]
        codes[known] = pd.factorize(pairs, sort=True)[0]
        codes[~known] = UNKNOWN
    return codes


def labels_of(columns: Mapping[str, pd.Categorical], samples: int) -> Labels:
    """One class for each combination of the columns' values, or one for all without a column."""
    if not columns:
        return Labels(np.zeros(samples, np.int32), [ONE_CLASS])
    codes = combine(list(columns.values()))
    count = int(codes.max(initial=UNKNOWN)) + 1
    if count > MOST_CLASSES:
        raise InputError(
            f"The label {listing(columns)} gives {count:,} classes, and the limit is "
            f"{MOST_CLASSES:,}. Choose another with --label, or give --no-label."
        )
    example = np.zeros(count + 1, np.int64)
    example[codes] = np.arange(samples)
    texts = [np.asarray(column[example[:-1]], object).tolist() for column in columns.values()]
    return Labels(codes, texts[0] if len(texts) == 1 else list(zip(*texts, strict=True)))


@dataclass(frozen=True)
class RollUp:
    """Merges classes along the hierarchy of the label's column number `axis`.

    `earlier` is where labels went in the appended-to shard set.
    """

    hierarchy: Hierarchy
    axis: int
    targets: tuple[str, ...]
    earlier: Mapping[str, str]

    def apply(
        self, labels: Labels, held: Mapping[ClassName, int], remarks: Diagnostics, *, frozen: bool
    ) -> Labels:
        """`held` are the sizes of the classes that there are already, all there may be if `frozen`.

        A roll-up to a size may add to those classes, and never takes from them. A label that
        it merged earlier goes the same way, however large it is now.
        """
        to_size = is_size(self.targets)
        earlier = self.earlier if to_size else {}
        counts: Counter[str] = Counter()
        starts: dict[str, str] = {}
        for name, size in labels.counts().items():
            label = parts(name)[self.axis]
            starts[label] = earlier.get(label, label)
            counts[starts[label]] += size
        movable = set(counts)
        if to_size:
            movable -= {parts(name)[self.axis] for name in held}
            if frozen:
                # However large a label is here, it climbs until it meets a class.
                counts = Counter(dict.fromkeys(counts, 0))
                held = dict.fromkeys(held, int(self.targets[0]))
        for name, size in held.items():
            counts[parts(name)[self.axis]] += size
        rolled = roll_up(counts, self.hierarchy, self.targets)
        ends = {old: rolled[at] if at in movable else at for old, at in sorted(starts.items())}
        moves = {old: new for old, new in ends.items() if new != old}

        def moved(name: ClassName) -> ClassName:
            if isinstance(name, str):
                return moves.get(name, name)
            return tuple(moves.get(p, p) if i == self.axis else p for i, p in enumerate(name))

        names = [moved(name) for name in labels.names]
        remarks.findings["rolled_up"] = moves
        remarks.notes.append(
            f"--roll-up merged {counted(len(moves), 'label')} into "
            f"{counted(len(set(moves.values())), 'class')}."
        )
        return Labels(labels.codes, names).recoded(sorted(set(names)))


def report_unseen(labels: Labels, classes: Sequence[ClassName], remarks: Diagnostics) -> None:
    """Name the labels that a fixed list of classes lacks."""
    known = set(classes)
    unseen = Counter({name: size for name, size in labels.counts().items() if name not in known})
    if unseen:
        names = [name for name, _ in unseen.most_common()]
        remarks.findings["unseen_labels"] = {"samples": unseen.total(), "labels": names[:1000]}
        remarks.warnings.append(
            f"The --like schema has no class {listing(names)}, so "
            f"{counted(unseen.total(), 'sample')} get the label -1. To map them onto its "
            "classes, give --rename-labels or --roll-up."
        )


def report_lookalikes(classes: Sequence[ClassName], remarks: Diagnostics) -> None:
    """Name the labels that differ only by case or spaces."""
    spellings: dict[tuple[int, str], list[str]] = defaultdict(list)
    for axis, column in enumerate(zip(*map(parts, classes), strict=True)):
        for text in dict.fromkeys(column):
            spellings[axis, "".join(text.casefold().split())].append(text)
    if alike := [texts for texts in spellings.values() if len(texts) > 1]:
        remarks.findings["similar_labels"] = alike[:1000]
        shown = "; ".join(listing(texts) for texts in alike[:5])
        more = f"; and {len(alike) - 5:,} more" if len(alike) > 5 else ""
        remarks.warnings.append(
            f"Some labels differ only by case or spaces, and stay separate classes: {shown}{more}. "
            "To merge them, give --rename-labels FILE."
        )
