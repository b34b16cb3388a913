"""Bytes fields through webdataset's decoders, less those that unpickle."""

from typing import Any

from webdataset import autodecode

from shardify._loading.samples import Drawn
from shardify._schema.errors import InputError, ShardifyError, require, suggest
from shardify._schema.fields import Field

_HARMLESS = ("cls", "id", "index", "json", "npy", "npz", "text", "txt")


def _harmless(key: str, data: bytes) -> Any:
    """In place of webdataset's last resort, which unpickles whatever is called `pkl` or `pth`."""
    known = key.rpartition(".")[2] in _HARMLESS
    return autodecode.basichandlers(key, data) if known else None


def _handler(spec: Any) -> Any:
    if callable(spec):
        return spec
    if not isinstance(spec, str) or spec not in autodecode.imagespecs:
        raise InputError(
            "decode takes True, image formats, or functions of an extension and bytes, not "
            f"{spec!r}. {suggest(spec, autodecode.imagespecs)}"
        )
    require("PIL", "images", "Decoding images")
    return autodecode.imagehandler(spec)


class Decoding:
    """What `decode=` asks for: one spec, or a list of them."""

    def __init__(self, specs: Any) -> None:
        listed = specs if isinstance(specs, list | tuple) else [specs]
        handlers = [_handler(spec) for spec in listed if spec is not True]
        self._decoder = autodecode.Decoder(handlers, post=[_harmless])

    def __call__(self, field: Field, drawn: Drawn) -> list[Any]:
        blobs, decoded = drawn.blobs(field.name), []
        for data, which, row in zip(blobs.listed(), blobs.extensions, drawn.rows, strict=True):
            extension = field.extensions[which].lower()
            try:
                decoded.append(None if data is None else self._decoder.decode1(extension, data))
            except Exception as error:
                raise ShardifyError(
                    f"Field {field.name!r} of row {row} cannot be decoded ({error}). "
                    f"obs.index[{row}] names the sample: leave it out with where=, or mend it and "
                    "convert again."
                ) from error
        return decoded
