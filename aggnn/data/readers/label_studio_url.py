"""Parsing of the image URLs in Label Studio tasks, and their resolution to local file names."""

import base64
import os
import re
import urllib.parse
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

_LOCAL_FILES_PATH = "/data/local-files/"
_STORED_UPLOAD_PATH = "/storage-data/uploaded"
_RESOLVER_PATTERN = re.compile(r"/(?:presign|resolve)/?$")
# Label Studio prefixes the name of an uploaded file with eight hexadecimal digits.
_UPLOAD_PATTERN = re.compile(r"(?:^|/)(?:data/)?upload/\d+/((?:[0-9a-f]{8}-)?([^/]+))$")


class ImageUrl(NamedTuple):
    """The parsed image URL of a task."""

    key: str  # identifies the image uniquely
    name: str  # the part of the original file path that the URL preserves
    kind: Literal["local", "upload", "other"]


def to_local_files_url(path: str) -> str:
    """Return the URL at which Label Studio's local storage serves `path`.

    The document root is assumed to be the working directory or, for a `path` outside it, the file system root.
    """
    absolute = Path(os.path.abspath(path))
    served_path = absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute
    return f"{_LOCAL_FILES_PATH}?d={urllib.parse.quote(os.fsencode(served_path.as_posix()))}"


def parse_image_url(url: str) -> ImageUrl:
    """Parse the value of a task's image field. A cloud resolver `url` is parsed as the URI that it encodes."""
    host, path, parameters = _split_url(url)
    if _RESOLVER_PATTERN.search(path) and (encoded_uri := parameters.get("fileuri")):
        url = _decode_file_uri(encoded_uri[0])
        host, path, parameters = _split_url(url)
    if _LOCAL_FILES_PATH[:-1] in path and (served_path := parameters.get("d")):
        return ImageUrl(served_path[0], served_path[0], "local")
    if _STORED_UPLOAD_PATH in path and (file_path := parameters.get("filepath")):
        host, path = "", file_path[0]
    if (not host or "/data/upload/" in path) and (upload := _UPLOAD_PATTERN.search(urllib.parse.unquote(path))):
        return ImageUrl(upload[1], upload[2], "upload")
    return ImageUrl(url, urllib.parse.unquote(path).lstrip("/") if host else url, "other")


def _split_url(url: str) -> tuple[str, str, dict[str, list[str]]]:
    """Split `url` into the scheme with the host, the path and the query parameters."""
    host, path, query = re.findall(r"(?s)(\w[\w+.-]*://[^/]*)?([^?]*)\??(.*)", url)[0]
    return host, path, urllib.parse.parse_qs(query)


def _decode_file_uri(file_uri: str) -> str:
    """Decode the `fileuri` parameter: base64 in either alphabet, with or without padding, or else a plain URI."""
    encoded = file_uri.replace(" ", "+").rstrip("=").replace("-", "+").replace("_", "/")  # parse_qs turns "+" into " "
    try:
        return base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True).decode()
    except ValueError:
        return file_uri


def resolve_file_names(urls: Iterable[ImageUrl], directories: Sequence[Path]) -> dict[str, str]:
    """Map the key of each of `urls` to a file name.

    An upload resolves to Label Studio's prefixed copy if `directories` contain it, or else to the original file if
    exactly one has the same sanitized name.
    """
    names_by_sanitized = defaultdict(set)
    for directory in directories:
        for path in directory.glob("*"):
            names_by_sanitized[re.sub(r"[^-\w.]", "", path.name.strip().replace(" ", "_"))].add(path.name)

    def resolve_upload(url: ImageUrl) -> str:
        originals = names_by_sanitized.get(url.key) or names_by_sanitized.get(url.name, set())
        return min(originals) if len(originals) == 1 else url.key

    return {url.key: resolve_upload(url) if url.kind == "upload" else url.name for url in urls}
