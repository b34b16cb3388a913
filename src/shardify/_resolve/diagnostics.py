"""How the resolver collects its messages, and how a dry run collects its errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardify._core.errors import InputError, listing, note, warn


class Diagnostics:
    """Notes and warnings for the user, and JSON-compatible findings for the manifest.

    Messages wait until `emit`, so that those about a provisional result can be thrown away.
    """

    def __init__(self) -> None:
        self.findings: dict[str, Any] = {}
        self._notes: list[str] = []
        self._warnings: list[str] = []

    def note(self, message: str) -> None:
        self._notes.append(message)

    def warn(self, message: str) -> None:
        self._warnings.append(message)

    def emit(self) -> None:
        """Show the waiting messages, each once."""
        for show, messages in ((note, self._notes), (warn, self._warnings)):
            for message in dict.fromkeys(messages):
                show(message)
            messages.clear()


@dataclass(frozen=True)
class Problems:
    """Raises input errors or, in a dry run, appends them to `recorded` so that work can go on."""

    recorded: list[str] | None

    def report(self, error: InputError) -> None:
        if self.recorded is None:
            raise error
        if str(error) not in self.recorded:
            self.recorded.append(str(error))

    def report_each(self, messages: Sequence[str], sources: Sequence[str]) -> None:
        """Report a problem that several sources share: a line each in a dry run, else one error."""
        if self.recorded is None and len(sources) > 1:
            raise InputError(f"{messages[0]} The same goes for {listing(sources[1:], 4)}.")
        for message in messages:
            self.report(InputError(message))

    @contextmanager
    def tolerated(self) -> Iterator[None]:
        """Report an `InputError` of the block. A dry run then continues after the block."""
        try:
            yield
        except InputError as error:
            self.report(error)
