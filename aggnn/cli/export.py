"""`aggnn export` and `aggnn label-config`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from aggnn.cli.options import RunDirectory
from aggnn.cli.printing import print_line


def export_run(run: RunDirectory, out: Annotated[Path, Option(metavar="FILE.onnx", help="The file to write.")]) -> None:
    """Export a run as one ONNX file.

    The file computes scored triplets from pixels, in fp32. It never prunes, and accepts no new classes. A run with
    Faster R-CNN cannot be exported.
    """
    from aggnn.export.onnx import export_onnx

    export_onnx(run, out)


def print_labeling_config(run: RunDirectory) -> None:
    """Print a labeling config for Label Studio.

    It lists the run's classes and predicates.
    """
    from aggnn.export.label_studio import build_labeling_config
    from aggnn.run.directory import Run

    print_line(build_labeling_config(Run.from_directory(run).metadata.vocabulary))
