"""The import layers, and the import paths that users depend on."""

import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from pkgutil import resolve_name

import pytest

ROOT = Path(__file__).parents[2]


def test_import_layers_hold():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize(
    "name",
    [
        "aggnn.data.graph.ScoredGraph",
        "aggnn.data.layouts.open_dataset",
        "aggnn.data.shapes.write_shapes",
        "aggnn.errors.InputError",
        "aggnn.evaluation.predictions.to_prediction",
        "aggnn.evaluation.recall.paired_difference",
        "aggnn.evaluation.score.score_file",
        *(f"aggnn.{name}" for name in ("GraphEncoder", "InputError", "cooccurrence", "evaluate", "load", "train")),
    ],
)
def test_import_path_of_released_manual_resolves(name):
    assert callable(resolve_name(name))


def test_kernels_directory_does_not_shadow_the_hugging_face_package(tmp_path):
    """In a checkout, the root precedes site-packages on sys.path, and only a namespace package yields to them."""
    installed = tmp_path / "kernels" / "__init__.py"
    installed.parent.mkdir()
    installed.touch()
    origin = PathFinder.find_spec("kernels", [str(ROOT), str(tmp_path)]).origin
    assert origin == str(installed), f"delete {origin}: it shadows the `kernels` package that transformers imports"
