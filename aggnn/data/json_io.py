"""Typed JSON decoding for all input files, with errors that name the file and the entry.

Byte-order marks, CRLF line endings, blank lines, unknown fields and numbers written as strings are accepted.
"""

import codecs
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

import msgspec

from aggnn.errors import InputError
from aggnn.runtime.files import create_read_error


def read_json[T](path: Path, type: type[T]) -> T:
    """Decode the file `path` as `type`."""
    return decode_json(_read_bytes(path), type, str(path))


def decode_json[T](data: bytes | msgspec.Raw, type: type[T], location: str) -> T:
    """Decode `data` as `type`. `location` is the prefix of error messages."""
    return _decode_value(msgspec.json.Decoder(type, strict=False), data, location)


def read_json_lines[T](path: Path, type: type[T]) -> Iterator[tuple[int, T]]:
    """Yield the 1-based number and the decoded value of each non-empty line, reading one line at a time."""
    decoder = msgspec.json.Decoder(type, strict=False)
    try:
        with path.open("rb") as file:
            for line_number, line in enumerate(file, 1):
                if text := line.removeprefix(codecs.BOM_UTF8).strip():  # each part of a concatenated file has a BOM
                    yield line_number, _decode_value(decoder, text, f"{path}, line {line_number}")
    except OSError as error:
        raise create_read_error(path, error) from None


def read_json_array[T](path: Path, type: type[T]) -> Iterator[T]:
    """Yield the elements of the top-level array in `path`, decoding each lazily as `type`."""
    decoder = msgspec.json.Decoder(type, strict=False)
    for number, entry in enumerate(read_json(path, list[msgspec.Raw]), 1):
        yield _decode_value(decoder, entry, f"{path}, entry {number}")


def read_json_images[T](path: Path, type: type[T]) -> Iterator[tuple[str, T]]:
    """Yield the items of a top-level object that maps image keys to annotations, decoding each lazily as `type`."""
    key_decoder = msgspec.json.Decoder(dict[_UniqueKey, msgspec.Raw], dec_hook=lambda _, text: _UniqueKey(text))
    decoder = msgspec.json.Decoder(type, strict=False)
    seen_keys: set[str] = set()
    for key, entry in _decode_value(key_decoder, _read_bytes(path), str(path)).items():
        check_unique_image(path, key.text, seen_keys)
        seen_keys.add(key.text)
        yield key.text, _decode_value(decoder, entry, format_image_location(path, key.text))


def check_unique_image(path: Path, key: str, seen_keys: Container[str]) -> None:
    """Raise `InputError` if the image `key` of the file `path` is among `seen_keys`."""
    if key in seen_keys:
        raise InputError(f"{format_image_location(path, key)}: the image is listed twice; merge its two entries")


def read_prefix(path: Path) -> bytes:
    """Read the first MiB of `path`, which is enough to detect its JSON schema."""
    return _read_bytes(path, 2**20)


def is_json_array(path: Path) -> bool:
    """Return whether the first non-whitespace character of `path` opens a JSON array."""
    return _read_bytes(path, 4096).lstrip().startswith(b"[")


def quote_text(text: str) -> str:
    """Quote and escape user-provided `text` for a single-line message."""
    return msgspec.json.encode(text).decode()


def format_image_location(path: Path, key: str) -> str:
    """Return the error message prefix for the image `key` in the annotation file `path`."""
    return f"{path}, image {quote_text(key)}"


class _UniqueKey:
    """A dict key that compares by identity. With `str` keys, a duplicate would silently replace the first entry."""

    def __init__(self, text: str) -> None:
        self.text = text


def _read_bytes(path: Path, size: int = -1) -> bytes:
    """Read up to `size` bytes of `path`, without a leading byte-order mark."""
    try:
        with path.open("rb") as file:
            return file.read(size).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise create_read_error(path, error) from None


def _decode_value(decoder: "msgspec.json.Decoder[Any]", data: bytes | msgspec.Raw, location: str) -> Any:
    """Decode `data`, converting every decoding failure to an `InputError` that starts with `location`."""
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        cause = " ".join(str(error).split()).replace(" - at `$", " at `").replace("at `.", "at `")
        message = f"{cause[:1].lower()}{cause[1:]}; correct that entry"
    except msgspec.DecodeError as error:
        message = f"{_describe_syntax_error(str(error), bytes(data))}; save it as plain JSON in UTF-8"
    except UnicodeDecodeError:
        message = "the text is not UTF-8; save it in that encoding"
    except RecursionError:
        message = "the JSON is nested too deeply; check that it is an annotation file"
    raise InputError(f"{location}: {message}")


def _describe_syntax_error(message: str, data: bytes) -> str:
    """Replace the byte offset in msgspec's `message` with the line number and the surrounding text of `data`."""
    if (match := re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", message)) is None:
        return "the JSON is empty or truncated" if "truncated" in message else message
    offset = int(match[2])
    context = repr(" ".join(data[max(offset - 30, 0) : offset + 15].decode(errors="replace").split()))
    line_number = data.count(b"\n", 0, offset) + 1
    return f"not valid JSON ({match[1]}{f' on line {line_number}' if line_number > 1 else ''}, near {context})"
