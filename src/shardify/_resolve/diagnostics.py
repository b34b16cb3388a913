"""What a resolution has to say, and what it does about problems."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from shardify._core.errors import InputError, listing


@dataclass
class Diagnostics:
    """Held back until a decision is final, so that a provisional one says nothing."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    findings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Problems:
    """Raises the first problem or, in a dry run, records them all and lets the work go on."""

    recorded: list[str] | None

    def report(self, error: InputError) -> None:
        if self.recorded is None:
            raise error
        if str(error) not in self.recorded:
            self.recorded.append(str(error))

    def report_each(self, messages: Sequence[str], sources: Sequence[str]) -> None:
        """The same problem in several sources: a line each in a dry run, else one error."""
        if self.recorded is None and len(sources) > 1:
            raise InputError(f"{messages[0]} The same goes for {listing(sources[1:], 4)}.")
        for message in messages:
            self.report(InputError(message))

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.report(error)
