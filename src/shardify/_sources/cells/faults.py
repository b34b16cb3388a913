"""Whatever goes wrong while an input is read becomes one error that names it."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardify._core.errors import InputError, ShardifyError
from shardify._core.system_errors import permission_message, raise_if_temporary


class Unusable(Exception):
    """The rest of a sentence that starts with the input's name: the cause, then the remedy."""


@contextmanager
def reading(name: str) -> Iterator[None]:
    """HDF5, zarr, their codecs and pandas raise nearly every type of exception on damage."""
    try:
        yield
    except ShardifyError:
        raise
    except Unusable as error:
        raise InputError(f"{name} {error}") from None
    except Exception as error:
        raise_if_temporary(error, name)
        if message := permission_message(error, name):
            raise InputError(message) from error
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"{name} cannot be read ({type(error).__name__}: {cause}). It may be damaged or "
            "incomplete: copy or write it again."
        ) from error
