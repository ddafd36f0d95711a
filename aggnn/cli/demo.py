"""`aggnn demo`."""

from itertools import count
from pathlib import Path
from typing import Annotated

from typer import Option

from aggnn.cli import printing
from aggnn.cli.options import DeviceName, PrecisionName
from aggnn.data.image_io import load_image
from aggnn.data.layouts import open_dataset
from aggnn.errors import InputError
from aggnn.runtime import distributed
from aggnn.runtime.device_config import DeviceConfig

_OUT_HELP = "A new or empty run directory. Default: the first unused one of `runs/demo`, `runs/demo-2` and so on."


def run_demo(
    out: Annotated[Path | None, Option(metavar="DIR", help=_OUT_HELP)] = None,
    device: DeviceName = None,
    precision: PrecisionName = None,
) -> None:
    """Train and evaluate on synthetic shapes.

    Nothing is downloaded. The run directory also gets the dataset, as `shapes/`, and a drawing of one predicted graph.
    """
    if out is None:
        out = next(path for n in count(1) if not (path := Path("runs", f"demo{f'-{n}' * (n > 1)}")).exists())
    elif out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out must be a new or empty directory, got {out}")

    from aggnn.data.shapes import write_shapes
    from aggnn.evaluation.evaluate import evaluate_model
    from aggnn.inference.pipeline import DecodingConfig
    from aggnn.inference.predictor import Predictor
    from aggnn.training.plan import TrainingRequest
    from aggnn.training.train import run_training
    from aggnn.visualization.drawing import draw_prediction

    data, drawing = out / "shapes", out / "graph.png"
    with distributed.join_process_group(device_config := DeviceConfig.from_options(device, precision)):
        write_shapes(data)
        overrides = {"detector_stage.mirror": True}  # every shape is symmetric
        run = run_training(TrainingRequest([data], out, preset="tiny", overrides=overrides), device_config)
        predictor, dataset = Predictor(out, device_config), open_dataset(data)
        (example,) = dataset.resolve_images([max(dataset.get_split("test"), key=lambda graph: len(graph.labels))])
        assert example.path is not None
        image = load_image(example.path, upright=True)[0]
        draw_prediction(image, predictor.predict(image), drawing, len(example.relations))
        model, decoding = predictor.model, DecodingConfig(baseline=True)
        results = evaluate_model(model, dataset, "test", model.tasks, device_config, decoding, metadata=run.metadata)
        printing.print_results({result.task: result.to_dict() for result in results}, per_predicate=False)
    printing.console.print(f"The run is in {out}, and the drawing in {drawing}")
