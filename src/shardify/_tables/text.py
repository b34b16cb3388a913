"""Reading users' text files, whatever their encoding, line ends or gzip compression.

Every table, list, GTF, OBO and config file is read through this module, a chunk at a time.
"""

import codecs
import gzip
import io
import math
import os
import re
import unicodedata
import zlib
from collections.abc import Iterator
from itertools import chain

import charset_normalizer

from shardify._core.errors import InputError, warn
from shardify._core.urls import as_path

_CHUNK_BYTES = 1 << 20
_MAX_LINE_LENGTH = 1 << 26

_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]
_UNMARKED_UTF_16 = ["utf_16_le", "utf_16_be"]  # Without a byte order mark. It has zero bytes.

_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x89HDF": "an HDF5 file",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
}


def read_text(path: str | os.PathLike[str]) -> str:
    """Return the whole file, with `\\n` for every line end and no byte order mark."""
    return "".join(_decoded_chunks(path))


def read_sections(path: str | os.PathLike[str], size: float) -> Iterator[str]:
    """Yield the text in sections of at least `size` characters, cut at line ends outside quotes."""
    chunks, length, quotes = list[str](), 0, 0
    for text in _decoded_chunks(path):
        lines, newline, rest = text.rpartition("\n")
        if newline and length >= size and (quotes + lines.count('"')) % 2 == 0:
            yield "".join([*chunks, lines, newline])
            text, chunks, length, quotes = rest, [], 0, 0
        chunks.append(text)
        length, quotes = length + len(text), quotes + text.count('"')
    yield "".join(chunks)


def read_lines(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield each line without its line end, blank lines included. Memory stays bounded."""
    unfinished = ""
    for text in _decoded_chunks(path):
        *lines, unfinished = (unfinished + text).split("\n")
        yield from lines
        if len(unfinished) > _MAX_LINE_LENGTH:
            raise InputError(f"{path} has a line of over 64 MB. Is it the right file?")
    if unfinished:
        yield unfinished


def read_bytes(path: str | os.PathLike[str]) -> Iterator[bytes]:
    """Yield the file in chunks of whole lines, decompressed if it is gzipped."""
    try:
        with as_path(path).open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk + stream.readline(_MAX_LINE_LENGTH)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def normalize(text: str) -> str:
    """Give text that looks the same one spelling: composed accents (NFC) and plain spaces."""
    return text if text.isascii() else unicodedata.normalize("NFC", text.replace("\xa0", " "))


def _decoded_chunks(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield the text in chunks. The first chunk that is not plain ASCII sets the encoding."""
    encoding, line = "ascii", 1
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    for number, chunk in enumerate(chain(read_bytes(path), [b""])):
        for magic, kind in _NOT_TEXT.items():
            if number == 0 and chunk.startswith(magic):
                raise InputError(f"{path} is {kind}, not text. Save it as plain text or CSV.")
        if encoding == "ascii" and (not chunk.isascii() or b"\0" in chunk):
            encoding = _encoding_of(chunk, path, line)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(
                f"{path} is not valid {codecs.lookup(encoding).name.upper()} near line {line}: it "
                "is cut short, mixes encodings or is not text. Save it as UTF-8."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InputError(f"{path} is not text: line {line} holds a zero byte.")
        # Byte order marks also occur in the middle of files that were joined with cat.
        text = newlines.decode(text.replace("\ufeff", ""), final=not chunk)
        line += text.count("\n")
        yield text


def _encoding_of(chunk: bytes, path: object, line: int) -> str:
    """Ask charset-normalizer for the encoding of a chunk that starts at `line`."""
    # The sample ends with the first line that is not ASCII, so that a later line in another
    # encoding is an error. For UTF-16, it is not cut inside a surrogate pair (before a byte from
    # DC to DF), and its length is made even.
    found = re.search(rb"[\x80-\xff](?:[^\r\n]++|[\r\n][\xdc-\xdf])*+|\Z", chunk)
    assert found
    sample = chunk[: found.end()] + b"\n"
    matches = charset_normalizer.from_bytes(
        sample[: len(sample) // 2 * 2],
        cp_isolation=_ENCODINGS + _UNMARKED_UTF_16 if b"\0" in sample else _ENCODINGS,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    # `matches.best()` prefers what looks like prose, and can misread a table of symbols. A wrong
    # encoding makes text longer ("é" becomes "Ã©"), so valid UTF-8 is always the shortest match.
    best = min(matches, key=lambda match: len(str(match).encode()), default=None)
    encoding = best.encoding if best else "utf_8"  # If none fits, decoding reports where.
    if encoding == "cp1252" and b"\0" not in sample:
        line += chunk.count(b"\n", 0, found.start())
        example = sample[max(0, found.start() - 20) : found.start() + 20].decode(encoding)
        warn(
            f"{path} is not UTF-8, and is read as Windows-1252: near line {line} it has "
            f"{example!r}. If that is wrong, save it as UTF-8."
        )
    return encoding
