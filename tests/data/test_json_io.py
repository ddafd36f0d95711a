import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from aggnn.data.json_io import read_json, read_json_array, read_json_images, read_json_lines
from tests.data.layout_files import get_error_message


class Point(msgspec.Struct):
    x: int


@pytest.fixture
def write_json_file(tmp_path):
    def write_file(data):
        (tmp_path / "a.json").write_bytes(data)
        return tmp_path / "a.json"

    return write_file


def test_json_lines_preserve_line_numbers_with_bom_and_crlf(write_json_file):
    path = write_json_file(b'\xef\xbb\xbf{"x": 1}\r\n\r\n \t\r\n\xef\xbb\xbf{"x": "2", "note": null}\r\n{"x": 3.0}')
    assert list(read_json_lines(path, Point)) == [(1, Point(1)), (4, Point(2)), (5, Point(3))]


def test_json_lines_are_decoded_lazily(write_json_file):
    lines = read_json_lines(write_json_file(b'{"x": 1}\n\n{"x": "one"}\n'), Point)
    assert next(lines) == (1, Point(1))
    assert "a.json, line 3: expected `int`, got `str` at `x`" in get_error_message(next, lines)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty or truncated"),
        (b'[{"x": 1}, {"x"', "empty or truncated"),
        (b'[{"x": 1},\n\n{"x": NaN}]', "on line 3, near"),
        (b'[{"x": 1},]', "trailing comma"),
        (b'[{"x": 1}, {"y": 1}]', "missing required field `x` at `[1]`"),
        (b'[{"x": 1.5}]', "expected `int`, got `float` at `[0].x`"),
        ('[{"x": 1}]'.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_invalid_file_and_cause(write_json_file, data, cause):
    path = write_json_file(data)
    message = get_error_message(read_json, path, list[Point])
    assert message.startswith(str(path)) and cause in message


def test_nesting_that_overflows_the_stack_is_rejected(write_json_file):
    """Python 3.14 limits recursion by stack size, not depth. No stack holds more frames than it has 8-byte words."""
    stack_size = 2**22
    depth = stack_size // 8
    path = write_json_file(b'[{"x": 1, "y": ' + b"[" * depth + b"]" * depth + b"}]")
    previous_size = threading.stack_size(stack_size)
    try:
        with ThreadPoolExecutor(1) as executor:
            message = executor.submit(get_error_message, read_json, path, list[Point]).result()
    finally:
        threading.stack_size(previous_size)
    assert message.startswith(str(path)) and "nested too deeply" in message


def test_rejects_non_utf8_text(write_json_file):
    assert "UTF-8" in get_error_message(read_json, write_json_file('["café"]'.encode("cp1252")), list[str])


def test_error_names_missing_file(tmp_path):
    assert "b.json: cannot be read" in get_error_message(read_json, tmp_path / "b.json", Point)
    assert "b.json: cannot be read" in get_error_message(list, read_json_lines(tmp_path / "b.json", Point))


def test_error_names_invalid_entry(write_json_file):
    assert "a.json, entry 2: " in get_error_message(list, read_json_array(write_json_file(b'[{"x": 1}, {}]'), Point))
    assert 'a.json, image "b\\n": ' in get_error_message(
        list, read_json_images(write_json_file(b'{"a": {"x": 1}, "b\\n": {}}'), Point)
    )


def test_rejects_duplicate_image_key(write_json_file):
    path = write_json_file(b'{"a": {"x": 1}, "a": {"x": 2}}')
    assert 'image "a": the image is listed twice' in get_error_message(list, read_json_images(path, Point))
