"""Turning whatever goes wrong while an input is read into one error that names the input."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardify._core.errors import InputError, ShardifyError
from shardify._core.system_errors import permission_message, raise_if_temporary


class Unusable(Exception):
    """Raised by code that does not know the input's name. `reading` puts the name in front.

    The message therefore starts with a verb: "has no obs. Write it again."
    """


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any exception in the block into an `InputError` about the input `name`.

    HDF5, zarr, their codecs and pandas raise nearly every type of exception on a damaged file.
    """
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
