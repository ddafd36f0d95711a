"""`predict` as a command and from Python at extreme input sizes, and against transformers' own image encoder."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image

import aggnn
from bench.measure import measure_interleaved, measure_seconds
from bench.results import describe_hardware, format_markdown_table

SAMPLE_IMAGE = Path(__file__).parents[1] / "docs" / "photograph.jpg"
LARGE_IMAGE_COUNT = 500  # which takes about eight minutes on two cores


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, check=True)


def measure_warm(directory: Path) -> None:
    model, exact = aggnn.load("starter"), aggnn.load("starter", precision="fp32")
    baseline = transformers.OwlViTForObjectDetection.from_pretrained(model.model.vision.files.directory).to(
        model.model.device
    )
    pixels = torch.randn(1, 3, 768, 768, device=model.model.device)
    export = partial(run_python, "-m", "aggnn", "export", "starter", "--out", directory / "a.onnx")
    print(f"export took {measure_seconds(export):.0f} s")
    session = onnxruntime.InferenceSession(directory / "a.onnx")

    def run_onnx() -> object:
        image, size = model.model.vision.transform.load_image(SAMPLE_IMAGE, upright=True)
        return session.run(None, {"pixels": np.asarray(image), "size": np.array(size)})

    calls = {
        "transformers' `image_embedder` alone, fp32": torch.no_grad()(lambda: baseline.image_embedder(pixels)[0].cpu()),
        "`predict`, from file to graph": lambda: model.predict(SAMPLE_IMAGE),
        "the same with `--precision fp32`": lambda: exact.predict(SAMPLE_IMAGE),
    }
    times = measure_interleaved(calls, 15) | measure_interleaved(
        {"the exported file in ONNX Runtime, fp32": run_onnx}, 9
    )
    baseline_seconds = next(iter(times.values()))
    print(
        format_markdown_table(
            ["warm", "ms", "speedup"],
            ([n, f"{1e3 * t:.0f}", f"{baseline_seconds / t:.2f}"] for n, t in times.items()),
        )
    )


def measure_cold(directory: Path) -> None:
    def create_command(*arguments: object) -> Callable[[], None]:
        return lambda: run_python("-m", "aggnn", *arguments)

    calls = {
        "`import torch`": lambda: run_python("-c", "import torch"),
        "`aggnn --version`": create_command("--version"),
        "`aggnn predict starter image.jpg`": create_command("predict", "starter", SAMPLE_IMAGE),
        "the same with `--draw`": create_command("predict", "starter", SAMPLE_IMAGE, "--draw", directory / "drawings"),
        "the same with `--classes`": create_command("predict", "starter", SAMPLE_IMAGE, "--classes", "flag"),
    }
    print(
        format_markdown_table(
            ["cold", "seconds"], ([name, f"{t:.2f}"] for name, t in measure_interleaved(calls, 3).items())
        )
    )


def measure_extremes(directory: Path, large_count: int) -> None:
    model, rows, image = aggnn.load("starter"), [], Image.open(SAMPLE_IMAGE)
    for size, count, boxes in [
        ((640, 480), 1, 0),
        ((6000, 4000), 1, 0),
        ((640, 480), 1, 2),
        ((640, 480), 1, 256),
        ((6000, 4000), 1, 256),
        ((640, 480), large_count, 0),
        ((6000, 4000), large_count, 2),
    ]:
        (image_directory := directory / f"{size[0]}-{count}-{boxes}").mkdir()
        noise = Image.effect_noise(size, 20).convert("RGB")  # so that the file is as large as a camera's
        Image.blend(image.resize(size), noise, 0.2).save(image_directory / "0.jpg", quality=92)
        for index in range(1, count):
            os.link(image_directory / "0.jpg", image_directory / f"{index}.jpg")
        starts = np.random.default_rng(0).uniform(0, 0.7, (boxes, 2))
        objects = [{"box": box} for box in (np.hstack([starts, starts + 0.25]) * (size * 2)).tolist()]
        file = image_directory / "boxes.jsonl" if boxes else None
        if file:
            file.write_text("".join(json.dumps({"image": n, "objects": objects}) + "\n" for n in range(count)))
        command_seconds = measure_seconds(
            partial(run_python, "-m", "aggnn", "predict", "starter", image_directory, *["--boxes", file] * bool(boxes))
        )
        python_seconds = min(
            measure_seconds(lambda o=image_directory, f=file: list(model.predict_all(o, f)))
            for _ in range(1 if count > 1 else 3)
        )
        cells = (
            f"{count}",
            "{} x {}".format(*size),
            f"{boxes or 'detected'}",
            f"{command_seconds:.1f}",
            f"{python_seconds:.2f}",
        )
        rows.append(list(cells))
        shutil.rmtree(image_directory)
    print(format_markdown_table(["images", "pixels", "boxes", "command, s", "warm Python, s"], rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["warm", "cold", "extremes"], help="warm, cold or extremes")
    parser.add_argument("--many", type=int, default=LARGE_IMAGE_COUNT, help="images in the large directories")
    arguments = parser.parse_args()
    print(describe_hardware(aggnn.load("starter").model.device), f"torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as work_directory:
        for name in arguments.parts:
            {
                "warm": measure_warm,
                "cold": measure_cold,
                "extremes": lambda directory: measure_extremes(directory, arguments.many),
            }[name](Path(work_directory))
            print(flush=True)


if __name__ == "__main__":
    main()
