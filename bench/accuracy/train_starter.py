"""Build the bundled starter run: train the detector's adapter, and then the graph on all datasets at once."""

import logging
from pathlib import Path

import aggnn
from aggnn.run.directory import WEIGHTS_FILE, Run, write_tensors
from bench.accuracy.common import DETECTOR, STARTER_CONFIG, create_parser, train_or_resume
from bench.accuracy.subsets import limit_images

DETECTOR_EPOCHS, GRAPH_EPOCHS = 6, 4


def main() -> None:
    parser = create_parser(__doc__, repeat_data=True)
    parser.add_argument("--annotations", type=Path, required=True, action="append", help="a dataset without images")
    parser.add_argument("--max-images", type=int, help="train on at most this many of the files in --images")
    parser.add_argument("--out", type=Path, required=True, help="the directory for both runs")
    parser.add_argument("--package", type=Path, default=Path(aggnn.__file__).with_name("starter"), help="must be new")
    arguments = parser.parse_args()
    arguments.package.mkdir()
    data, images = arguments.data, arguments.images
    if arguments.max_images:  # the last --data is the one whose files are in --images
        data, images = [*data[:-1], *limit_images(data[-1], images, arguments.max_images, arguments.out)], None
    data, first, second = [*data, *arguments.annotations], arguments.out / "detector", arguments.out / "graph"
    config = STARTER_CONFIG | {"detector_stage.epochs": DETECTOR_EPOCHS, "graph_stage.epochs": 0}
    train_or_resume(data, first, images=images, detector=DETECTOR, config=config)
    config = STARTER_CONFIG | {"detector_stage.epochs": 0, "graph_stage.epochs": GRAPH_EPOCHS}
    train_or_resume(data, second, images=images, init=first, config=config)

    # Parameters are stored in fp16. Buffers, such as the label counts, keep their dtype.
    run = Run.from_directory(second)
    model = run.load_model()
    fp16_weights = {name: parameter.half() for name, parameter in model.named_parameters()}
    write_tensors(arguments.package / WEIGHTS_FILE, model.state_dict() | fp16_weights, {"stage": "finished"})
    Run(arguments.package, run.metadata).write_metadata()
    logging.getLogger("aggnn").info("saved the starter in %s", arguments.package)


if __name__ == "__main__":
    main()
