"""The generated reference is current and complete."""

import inspect
import re
from pkgutil import resolve_name

import typer

import aggnn
from aggnn.cli.commands import app
from scripts.generate_reference import API_SECTIONS, REFERENCE_DIRECTORY, iterate_settings, render_pages

API_ENTRIES = [entry.split() for entries in API_SECTIONS.values() for entry in entries]


def test_reference_matches_source():
    pages = render_pages()
    assert set(REFERENCE_DIRECTORY.iterdir()) == pages.keys()
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, f"{path.name} is stale; run `make docs`"


def test_every_setting_has_a_description():
    assert [name for name, schema in iterate_settings() if not schema.get("description")] == []


def test_every_option_has_a_description_and_a_default():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help, name
        for option in command.params:
            assert option.help, (name, option.name)
            assert option.required or option.default is not None or "Default:" in option.help, (name, option.name)


def test_reference_lists_every_exported_name():
    assert {f"aggnn.{name}" for name in aggnn.__all__} <= {path for path, *_ in API_ENTRIES}


def test_every_public_parameter_is_documented():
    for path, *members in API_ENTRIES:
        target = resolve_name(path)
        for function in [getattr(target, member) for member in members] if inspect.isclass(target) else [target]:
            documented = re.findall(r"^    \**(\w+):", inspect.getdoc(function), re.MULTILINE)
            assert inspect.signature(function).parameters.keys() <= {"self", *documented}, function.__qualname__
