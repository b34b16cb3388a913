"""One kind of sample, and one kind of values, for a whole shard set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardify._core.errors import InputError, listing
from shardify._resolve.diagnostics import Diagnostics, Problems
from shardify._resolve.genes.vocabulary import Vocabulary
from shardify._schema.fields import Field
from shardify._schema.schema import Schema

_DESCRIBED = {"counts": "counts", "other": "values that are not counts"}


def are_cells(fields: Sequence[Field]) -> bool:
    return any(field.kind == "sparse" for field in fields)


def require_one_kind_of_sample(fields: Mapping[str, Sequence[Field]]) -> None:
    """`fields` are those of each input, by its name."""
    cells = [name for name, own in fields.items() if are_cells(own)]
    others = [name for name, own in fields.items() if not are_cells(own)]
    if cells and others:
        raise InputError(
            f"Cells and other samples cannot share a shard set: {cells[0]} holds cells, and "
            f"{others[0]} does not. Convert them separately."
        )


@dataclass(frozen=True)
class Matrices:
    """The sources' matrices, each judged `counts` or `other` from a sample of its values.

    Attributes:
        names: How messages call each. Empty where the samples are not cells.
        required: The name and the kind of the schema that they must agree with.
    """

    names: Sequence[str]
    sampled: Sequence[str]
    required: tuple[str, str] | None

    @classmethod
    def of(
        cls, sources: Sequence[str], genes: Vocabulary | None, owner: str, previous: Schema | None
    ) -> "Matrices":
        required = (owner, previous.values) if previous and previous.values else None
        rows = zip(sources, genes.matrices, genes.values, strict=True) if genes else ()
        found = [(f"{name} ({matrix})", kind) for name, matrix, kind in rows if kind]
        return cls([name for name, _ in found], [kind for _, kind in found], required)

    def sampled_kind(self, problems: Problems) -> str | None:
        return self._one_kind(dict(zip(self.names, self.sampled, strict=True)), problems)

    def settle(self, seen: Sequence[str], kept: Sequence[int], remarks: Diagnostics) -> str | None:
        """The kind of the `kept` sources, now that all their values have been `seen`."""
        if not self.names:
            return None
        belied = [self.names[i] for i in kept if self.sampled[i] == "counts" != seen[i]]
        kinds = {self.names[i]: self.sampled[i] for i in kept} | dict.fromkeys(belied, "other")
        kind = self._one_kind(kinds, Problems(None))
        if belied:
            remarks.warnings.append(
                f"{listing(belied, 3)} looked like counts, but some values are fractional, "
                "negative or not finite. They are stored exactly, and recorded as not counts."
            )
        return kind

    def _one_kind(self, kinds: Mapping[str, str], problems: Problems) -> str | None:
        """Those that differ from the required kind, or else from counts, are reported."""
        if not kinds:
            return None
        model, kind = self.required or min(kinds.items(), key=lambda item: item[1] != "counts")
        odd = [name for name in kinds if kinds[name] != kind]
        messages = [
            f"{name} holds {_DESCRIBED[kinds[name]]}, but {model} holds {_DESCRIBED[kind]}. "
            "Choose matrices of one kind with --counts, or convert them separately."
            for name in odd
        ]
        problems.report_each(messages, odd)
        return kind
