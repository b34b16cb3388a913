"""Text files, whatever their encoding, line ends or compression."""

import codecs
import gzip
import io
import os
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from shardify._core.errors import InputError, warn

_CHUNK = 1 << 20
_LONGEST_LINE = 1 << 26

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def read_text(path: str | os.PathLike[str]) -> str:
    """The whole file, with `\\n` for every line end and no byte order mark."""
    return "".join(_texts(path))


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Each line without its end, blank ones included, in bounded memory."""
    rest = ""
    for text in _texts(path):
        *lines, rest = (rest + text).split("\n")
        yield from lines
        if len(rest) > _LONGEST_LINE:
            raise InputError(f"{path} has a line of over 64 MB. Is it the right file?")
    if rest:
        yield rest


def tidy(text: str) -> str:
    """One spelling for what looks the same: composed accents, and plain spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\xa0", " "))


def read_bytes(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """The file in chunks, inflated if it is gzipped."""
    try:
        with Path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := stream.read(_CHUNK):
                yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _texts(path: str | os.PathLike[str]) -> Iterator[str]:
    chunks = read_bytes(path)
    head = next(chunks, b"")
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {kind}, not text. Save it as plain text or CSV.")
    encoding = _encoding(head)
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line, ascii_so_far = 1, True
    for chunk in chain([head], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            before = error.object[: error.start]
            where = line + before.count(b"\n")
            if encoding != "utf-8" or not (ascii_so_far and before.isascii()):
                raise _undecodable(path, where, encoding) from None
            encoding = "cp1252"
            decoder = codecs.getincrementaldecoder(encoding)()
            try:
                text = decoder.decode(error.object)
            except UnicodeDecodeError:
                raise _undecodable(path, where, "utf-8") from None
            if "\0" not in text:
                example = text[max(0, error.start - 20) : error.start + 20]
                warn(
                    f"{path} is not UTF-8, and is read as Windows-1252: near line {where} it has "
                    f"{example!r}. If that is wrong, save it as UTF-8."
                )
        if "\0" in text:
            where = line + text.count("\n", 0, text.index("\0"))
            raise InputError(f"{path} is not text: line {where} holds a zero byte.")
        ascii_so_far = ascii_so_far and text.isascii()
        # Marks also turn up inside files that were joined with cat.
        text = newlines.decode(text.replace("\ufeff", ""), final=not chunk)
        line += text.count("\n")
        yield text


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:4096:2], head[1:4096:2]
    if odd.count(0) > len(odd) / 2 > even.count(0) * 4:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 > odd.count(0) * 4:
        return "utf-16-be"
    return "utf-8"


def _undecodable(path: str | os.PathLike[str], line: int, encoding: str) -> InputError:
    return InputError(
        f"{path} is not valid {encoding.upper()} near line {line}: it is cut short, mixes "
        "encodings or is not text. Save it as UTF-8."
    )
