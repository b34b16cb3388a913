"""Errors, warnings and notes for users, and helpers to word them."""

import contextlib
import difflib
import importlib
import logging
import sys
import warnings
from collections.abc import Iterable, Iterator
from numbers import Number
from types import ModuleType

from shardify._core.public import public

log = logging.getLogger("shardify")


@public
class ShardifyError(Exception):
    """The base of shardify's errors. The message names the file, the cause and the remedy."""


@public
class InputError(ShardifyError, ValueError):
    """An input file, an option or an argument cannot be used as it is."""


@public
class DamageError(ShardifyError):
    """A file of a shard set is missing, short or altered. `path` is its path inside the set."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class MissingExtraError(ShardifyError, ImportError):
    """An optional dependency is needed and not installed."""


@public
class ShardifyWarning(UserWarning):
    """The work goes on, but the result may not be what was meant."""


class _AboveProgressBars(logging.StreamHandler):
    def emit(self, record: logging.LogRecord) -> None:
        bars = sys.modules.get("tqdm")  # If it has not been imported, no bar is showing.
        with bars.tqdm.external_write_mode(self.stream) if bars else contextlib.nullcontext():
            super().emit(record)


@contextlib.contextmanager
def log_to_stderr(level: int) -> Iterator[None]:
    """Print shardify's log messages of this level and above on standard error."""
    handler, previous = _AboveProgressBars(sys.stderr), log.level
    log.addHandler(handler)
    log.setLevel(level)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous)


@contextlib.contextmanager
def showing_notes(quiet: bool) -> Iterator[None]:
    """For a Python function that does a command's work: print its notes, unless `quiet`.

    A program that has set up logging decides for itself where notes go.
    """
    if not quiet and not log.hasHandlers():
        with log_to_stderr(logging.INFO):
            yield
        return
    previous = log.level
    if quiet:
        log.setLevel(log.getEffectiveLevel())  # See `note_by_default`.
    try:
        yield
    finally:
        log.setLevel(previous)


def _encodable(message: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, on which a log handler could fail."""
    return message.encode(errors="backslashreplace").decode()


def note(message: str) -> None:
    """Tell the user what was chosen or found."""
    log.info("%s", _encodable(message))


def note_by_default(message: str) -> bool:
    """Give a note that shows unless our logger has a level that hides it. Return if it shows."""
    level = logging.INFO if log.level or log.isEnabledFor(logging.INFO) else logging.WARNING
    log.log(level, "%s", message)
    return log.isEnabledFor(level)


def warn(message: str) -> None:
    warnings.warn(_encodable(message), ShardifyWarning, stacklevel=2)


def listing(values: Iterable[object], most: int = 8) -> str:
    """Quote the first `most` values for a message: `'a', 'b' and 3 more`."""
    items = list(values)
    shown = ", ".join(repr(str(v)) if isinstance(v, str) else _plain(v) for v in items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def _plain(value: object) -> str:
    """Show a number as `0.5`, where NumPy's `repr` gives `np.float64(0.5)`."""
    return str(value) if isinstance(value, Number) else repr(value)


def suggest(name: object, names: Iterable[object]) -> str:
    """Return a sentence that offers the names closest to a wrong `name`, or else lists some."""
    known = {str(candidate): candidate for candidate in names}
    folded: dict[str, list[object]] = {}
    for text, candidate in known.items():
        folded.setdefault(text.casefold(), []).append(candidate)
    close = difflib.get_close_matches(str(name).casefold(), folded, n=3)
    if close:
        return f"Did you mean {' or '.join(listing(folded[text]) for text in close)}?"
    return f"There are: {listing(known.values())}." if known else "There are none."


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs the extra shardify[{extra}] ({error}). "
            f"In shardify's checkout, run: pip install '.[{extra}]'"
        ) from error
