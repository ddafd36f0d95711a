import pytest

from aggnn.data.vg.cleaning import read_word_lists
from tests.data.layout_files import get_error_message, write_files


@pytest.mark.parametrize(
    "text",
    [
        "man;men;guy\r\ntop hat;top hats;\r\n;;\r\n",
        "man\tmen\tguy\ntop hat\ttop hats\t\n",
        "man|men|guy\rtop\u00a0hat|top hats",
        "sep=;\n# synonyms, by class\nman,men;guy\ntop hat;top hats",
        '"man,men,guy";\n"top hat,top hats";',
        '"man"; "men"; "guy"\n"top, hat";\u201ctop hats\u201d',
        'man,"men,guy\ntop hat,top hats',
    ],
)
def test_alias_list_accepts_delimiters_and_quotes(tmp_path, text):
    object_lists, _ = read_word_lists(write_files(tmp_path, {"object_alias.txt": text.encode()}))
    expected = dict.fromkeys(["man", "men", "guy"], "man") | dict.fromkeys(["top hat", "top hats"], "top hat")
    assert object_lists.aliases == expected


@pytest.mark.parametrize(
    "text",
    ['"man";;\r\n"top hat";;\r\n;;', "man;top hat", "man\t120\ntop hat\t7", "0,man\n1,top hat", "man,\ntop hat,"],
)
@pytest.mark.parametrize("file_name", ["object_list.txt", "Object_List.CSV"])
def test_name_list_accepts_delimiters_and_quotes(tmp_path, file_name, text):
    object_lists, _ = read_word_lists(write_files(tmp_path, {file_name: text.encode()}))
    assert object_lists.allowed_names == ["man", "top hat"]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("object_alias.txt", b"man men guy\nhat hats", "no line has two names"),
        ("object_list.txt", b"cat\nman;person", 'line 2: expected one name, got "man" and "person"'),
        ("object_list.txt", b";;\r\n", "the list is empty"),
        ("predicate_list.txt", "on".encode("utf-16"), "not UTF-8"),
        ("object_alias.xlsx", b"PK\x03\x04\xff", "save it as CSV"),
    ],
)
def test_ambiguous_list_is_rejected(tmp_path, file_name, content, message):
    error = get_error_message(read_word_lists, write_files(tmp_path, {file_name: content}))
    assert message in error and file_name in error


def test_duplicate_list_file_logs_warning(tmp_path, caplog):
    object_lists, _ = read_word_lists(write_files(tmp_path, {"object_list.txt": b"cat", "object_list.csv": b"dog"}))
    assert object_lists.allowed_names == ["cat"] and "object_list.csv is ignored" in caplog.text
