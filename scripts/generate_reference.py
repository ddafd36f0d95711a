"""Write docs/reference/ from the help texts, setting descriptions and docstrings: `make docs`."""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import Any

import msgspec
import typer
from typer.cli import get_docs_for_click

import aggnn
from aggnn.cli.commands import app
from aggnn.config import PRESETS, Settings, flatten_settings
from aggnn.data import readers

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "docs" / "reference"

# The public API by section: each import path, followed by the public members of a class.
API_SECTIONS = {
    "Training and evaluation": ["aggnn.train", "aggnn.evaluate", "aggnn.InputError"],
    "Prediction": [
        "aggnn.load",
        "aggnn.inference.predictor.Predictor predict predict_all",
        "aggnn.inference.predictor.Options",
        "aggnn.structures.prediction.Prediction best_relations get_display_names to_json to_networkx",
        "aggnn.structures.prediction.PredictedObject",
        "aggnn.structures.prediction.PredictedRelation",
    ],
    "The encoder": [
        "aggnn.cooccurrence",
        "aggnn.GraphEncoder forward set_rank set_subnodes",
        "aggnn.ops.glstm_step.glstm_step",
    ],
    "Datasets": [
        "aggnn.data.layouts.open_dataset",
        "aggnn.data.dataset.Dataset summary get_split resolve_images",
        "aggnn.structures.scene_graph.Vocabulary",
        "aggnn.data.shapes.write_shapes",
    ],
    "Scoring": [
        "aggnn.evaluation.score.score_file",
        "aggnn.evaluation.recall.Scorer compute_metrics compute_predicate_recalls compute_interval image_recalls",
        "aggnn.evaluation.recall.paired_difference",
        "aggnn.data.graph.ScoredGraph",
        "aggnn.evaluation.predictions.to_prediction",
    ],
}
# The modules whose docstrings specify an input format, by section. The dataset readers are added to these.
FORMAT_MODULES = {
    "Detector outputs": "aggnn.data.detector_outputs",
    "Box files": "aggnn.inference.external_detections",
    "Box formats": "aggnn.data.box_formats",
    "Image file names": "aggnn.data.image_locator",
    "CSV files": "aggnn.data.csv_io",
}
_BOUNDS = {"minimum": "≥", "maximum": "≤", "exclusiveMaximum": "<"}
_MAX_SIGNATURE_WIDTH = 100


def render_commands() -> Iterator[str]:
    """Yield the help of every command."""
    command = typer.main.get_command(app)
    yield get_docs_for_click(obj=command, ctx=typer.Context(command), name="aggnn", title="Commands").strip()


def iterate_settings(struct: type = Settings, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dotted name, after `prefix`, and the JSON schema of each setting in `struct`."""
    for field in msgspec.structs.fields(struct):
        if isinstance(field.default, msgspec.Struct):
            yield from iterate_settings(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, msgspec.json.schema(field.type)


def format_type(schema: dict[str, Any]) -> str:
    """Describe the values that the JSON `schema` accepts."""
    if "anyOf" in schema:
        return " or ".join(sorted(map(format_type, schema["anyOf"]), reverse=True))
    if "enum" in schema:
        return ", ".join(f'`"{value}"`' for value in schema["enum"])
    if "items" in schema:
        return f"list of {format_type(schema['items'])}"
    return ", ".join([schema["type"], *(f"{sign} {schema[key]}" for key, sign in _BOUNDS.items() if key in schema)])


def render_settings() -> Iterator[str]:
    """Yield a table of every setting, with its type, each preset's value and its description."""
    yield "# Settings"
    yield "Pass settings to `aggnn train --config FILE.toml`. [Training](../training.md#settings) has an example."
    presets = [flatten_settings(settings) for settings in PRESETS.values()]
    rows = [["setting", "type", *PRESETS, "description"], ["---"] * (3 + len(PRESETS))]
    for name, schema in iterate_settings():
        values = (f"`{json.dumps(preset[name])}`" for preset in presets)
        rows.append([f"`{name}`", format_type(schema), *values, schema.get("description", "")])
    yield "\n".join(f"| {' | '.join(row)} |" for row in rows)


def format_signature(function: Any) -> str:
    """Return the signature of `function` as its source spells it, which is the same in every Python version."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    parameters = [argument for argument in ast.walk(node.args) if isinstance(argument, ast.arg)]
    for owner, field in [*((parameter, "annotation") for parameter in parameters), (node, "returns")]:
        if isinstance(annotation := getattr(owner, field), ast.Constant) and isinstance(annotation.value, str):
            setattr(owner, field, ast.Name(annotation.value))  # removes the quotes
    text = re.sub(r"^self(, )?", "", ast.unparse(node.args)).replace("=", " = ")
    is_constructor = node.name == "__init__"
    name = function.__qualname__.split(".")[0] if is_constructor else node.name
    returns = "" if is_constructor else f" -> {ast.unparse(node.returns)}"
    if len(name + text + returns) > _MAX_SIGNATURE_WIDTH:
        text = "".join(f"\n    {parameter}," for parameter in re.split(r", (?=\*|\w+:)", text)) + "\n"
    return f"```python\n{name}({text}){returns}\n```"


def format_docstring(target: Any) -> str:
    """Convert the Google-style docstring of `target` to Markdown."""

    def format_section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2])
        if title in ("Args", "Attributes", "Raises"):
            body = re.sub(r"^([*\w]+):", r"- `\1`:", body, flags=re.MULTILINE)
        return f"**{title}**\n\n{body}"

    text = inspect.cleandoc(target.__doc__) + "\n"
    return re.sub(r"^([A-Z]\w+):\n((?:(?:    .*)?\n)+)", format_section, text, flags=re.MULTILINE).strip()


def render_python() -> Iterator[str]:
    """Yield the signature and the docstring of everything in `API_SECTIONS`."""
    yield "# Python API"
    yield aggnn.__doc__
    for title, entries in API_SECTIONS.items():
        yield f"## {title}"
        for path, *members in map(str.split, entries):
            target = resolve_name(path)
            yield f"### `{path}`"
            function = vars(target).get("__init__") if inspect.isclass(target) else target
            if function and "Args:" in target.__doc__:
                yield format_signature(function)
            yield format_docstring(target)
            for member in members:
                method = getattr(target, member)
                yield from (f"#### `{target.__name__}.{member}`", format_signature(method), format_docstring(method))


def render_formats() -> Iterator[str]:
    """Yield the docstring of each module that parses an input format."""
    yield "# Input formats"
    for title, name in FORMAT_MODULES.items():
        yield from (f"## {title}", format_docstring(import_module(name)))
    yield "## Dataset layouts"
    for name in sorted(module.name for module in iter_modules(readers.__path__)):
        if hasattr(module := import_module(f"{readers.__name__}.{name}"), "read_dataset"):
            yield from (f"### `{name}`", format_docstring(module))


def render_pages() -> dict[Path, str]:
    """Return the text of each reference page by its path."""
    notice = "<!-- Generated by scripts/generate_reference.py. Edit the source, and run `make docs`. -->"
    pages = {"commands": render_commands, "settings": render_settings, "python": render_python}
    pages["formats"] = render_formats
    return {REFERENCE_DIRECTORY / f"{name}.md": "\n\n".join([notice, *pages[name]()]) + "\n" for name in pages}


if __name__ == "__main__":
    for page, text in render_pages().items():
        page.write_text(text, encoding="utf-8")
