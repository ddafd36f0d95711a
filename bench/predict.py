"""Latency and throughput of `predict`, with the starter's settings and a random OWL-ViT B/32. It needs no download."""

import argparse
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import aggnn
from aggnn.inference.predictor import Predictor
from aggnn.run.directory import METADATA_FILE, WEIGHTS_FILE, Run
from bench.measure import measure_interleaved
from bench.results import describe_hardware, format_markdown_table

SAMPLE_IMAGE = Path(__file__).parents[1] / "docs" / "photograph.jpg"
IMAGE_SIZE, INPUT_BOX_COUNT = (640, 480), 12


def write_run(directory: Path) -> Path:
    """Write a copy of the starter whose detector has random weights, and return its run directory."""
    detector, run, starter = directory / "detector", directory / "run", Run.from_directory(Path("starter")).directory
    with torch.device("meta"):
        model = transformers.OwlViTForObjectDetection(transformers.OwlViTConfig())
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, x in model.named_parameters():
        if "text_model" not in name:
            weights[name] = torch.empty(x.shape).normal_(float("norm.weight" in name), 0.02, generator=generator)
    # Low scores, as most real detections have. A crowd of confident ones would be run again with more slots.
    weights["class_head.logit_shift.bias"].fill_(-12)
    model.config.save_pretrained(detector)
    save_file(weights, detector / WEIGHTS_FILE)
    metadata = json.loads((starter / METADATA_FILE).read_text())
    metadata["settings"]["vision"] |= {"detector": str(detector), "revision": "", "digest": ""}
    run.mkdir()
    (run / METADATA_FILE).write_text(json.dumps(metadata))
    shutil.copy(starter / WEIGHTS_FILE, run)
    return run


def write_images(directory: Path, image_count: int) -> list[Path]:
    """Write copies of one JPEG file. Its noise makes it as large, and as slow to decode, as a camera's."""
    directory.mkdir()
    paths = [directory / f"{index:05}.jpg" for index in range(image_count)]
    noise = Image.effect_noise(IMAGE_SIZE, 20).convert("RGB")
    Image.blend(Image.open(SAMPLE_IMAGE).resize(IMAGE_SIZE), noise, 0.2).save(paths[0], quality=90)
    for path in paths[1:]:
        shutil.copyfile(paths[0], path)
    return paths


def measure_predictor(predictor: Predictor, paths: list[Path], repeat_count: int) -> list[list[str]]:
    """Return a table row for each job. `top` fixes the size of a graph, which random weights would leave to chance."""
    starts = np.random.default_rng(0).uniform(0, 0.7, (INPUT_BOX_COUNT, 2))
    boxes, frame = np.hstack([starts, starts + 0.25]) * (IMAGE_SIZE * 2), np.asarray(Image.open(paths[0]))
    predict = partial(predictor.predict, top=10)
    jobs = {
        f"one {IMAGE_SIZE[0]} x {IMAGE_SIZE[1]} JPEG file of {paths[0].stat().st_size // 1000} kB": (paths[0],),
        "one decoded frame": (frame,),
        f"one file with {INPUT_BOX_COUNT} input boxes": (paths[0], boxes),
    }
    seconds = measure_interleaved({name: partial(predict, *inputs) for name, inputs in jobs.items()}, repeat_count)
    (directory_seconds,) = measure_interleaved({"": partial(predict, paths[0].parent)}, 3).values()
    seconds[f"a directory of {len(paths)} files"] = directory_seconds / len(paths)
    return [[name, f"{1e3 * duration:.2f}", f"{1 / duration:.1f}"] for name, duration in seconds.items()]


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1024 if on_gpu else 4, help="files in the directory")
    parser.add_argument("--repeats", type=int, default=100 if on_gpu else 3, help="timed calls for each latency")
    parser.add_argument("--batch", type=int, help="as in `aggnn predict`")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        predictor = aggnn.load(write_run(Path(directory)), batch=arguments.batch)
        rows = measure_predictor(
            predictor, write_images(Path(directory, "images"), arguments.images), arguments.repeats
        )
    print(describe_hardware(predictor.model.device), f"torch {torch.__version__}")
    print(format_markdown_table(["predict", "ms for each image", "images/s"], rows))


if __name__ == "__main__":
    main()
