"""Bytes fields through webdataset's decoders, less those that unpickle."""

from collections.abc import Iterable
from typing import Any

from webdataset import autodecode

from shardify._core.errors import InputError, ShardifyError, listing, require, suggest, warn
from shardify._core.system_errors import raise_if_temporary
from shardify._loading.samples import Drawn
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
        self._formats = [spec for spec in listed if isinstance(spec, str)]
        self._has_functions = any(map(callable, listed))

    def review(self, fields: Iterable[Field]) -> None:
        """Warn of a spec that applies to none of these fields."""
        stored = sorted({ext for f in fields if f.kind == "bytes" for ext in f.extensions})
        kinds = {ext.lower().removesuffix(".gz").rpartition(".")[2] for ext in stored}
        if len(self._formats) > 1:
            warn(f"decode names several image formats, and only {self._formats[0]!r} is used.")
        if self._formats and kinds.isdisjoint(autodecode.IMAGE_EXTENSIONS):
            unused = f"decode={self._formats[0]!r} is for images"
        elif not (self._formats or self._has_functions) and kinds.isdisjoint(_HARMLESS):
            unused = f"decode=True is for {listing(_HARMLESS)}"
        else:
            return
        warn(
            f"{unused}, and the loaded bytes fields hold {listing(stored)}. To decode those, pass "
            "an image format such as 'rgb8', or a function of an extension and bytes."
        )

    def __call__(self, field: Field, drawn: Drawn) -> list[Any]:
        blobs, decoded = drawn.blobs(field.name), []
        for data, which, row in zip(blobs.listed(), blobs.extensions, drawn.rows, strict=True):
            extension = field.extensions[which].lower()
            try:
                decoded.append(None if data is None else self._decoder.decode1(extension, data))
            except Exception as error:
                raise_if_temporary(error)
                raise ShardifyError(
                    f"Field {field.name!r} of row {row} cannot be decoded ({error}). "
                    f"obs.index[{row}] names the sample: leave it out with where=, or mend it and "
                    "convert again."
                ) from error
        return decoded
