"""The fused kernels of inference against their unfused routes: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import batched_nms

pytest.importorskip("triton")

from aggnn.config import VisionSettings
from aggnn.errors import InputError
from aggnn.inference.preprocessing import Preprocessor, StagedImage
from aggnn.kernels.layer_norm import launch_add_layer_norm
from aggnn.kernels.nms import launch_nms
from aggnn.kernels.resize import launch_resize
from aggnn.model.fusion import is_fusion_enabled
from aggnn.model.nms import apply_nms
from aggnn.model.vision.base import ResizeTransform
from aggnn.model.vision.owl import OwlDetector
from aggnn.model.vision.owl_network import _LayerNorm
from bench.dry_run import Launch, compile_launch, get_resources

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
IS_FUSED = is_fusion_enabled(DEVICE)
requires_kernels = pytest.mark.skipif(not IS_FUSED, reason="it runs in the interpreter's subprocess")


@pytest.mark.skipif(IS_FUSED, reason="the kernels run in this process")
def test_kernels_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "AGGNN_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__, "-k", "not interpreter and not compile"]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "skipped" not in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)], ids=str)
def test_kernels_compile_without_spills(capability, monkeypatch):
    launches = []

    def record_launch(kernel, grid, *arguments, **config):
        launches.append(Launch(kernel, arguments, config))

    for module in "layer_norm", "nms", "resize":
        monkeypatch.setattr(f"aggnn.kernels.{module}.launch_kernel", record_launch)
    x = torch.empty(2, 768)
    launch_add_layer_norm(x, x.half(), x[0], x[0], 1e-5, torch.float16)
    launch_nms(torch.empty(2, 256, 4), x[:, :256].long(), x[:, :256], 0.5, 32)
    for bicubic in False, True:
        launch_resize(x.int(), x.double(), 480, 768, bicubic, (124, 116, 104))
    assert [get_resources(compile_launch(launch, capability)).spilled_bytes for launch in launches] == [0] * 6


@pytest.mark.parametrize("box_count, max_count", [(1, 1), (20, 20), (256, 32), (600, 12)])
def test_nms_matches_torchvision(box_count, max_count):
    generator = torch.Generator().manual_seed(box_count)
    starts, sides = (torch.rand(3, box_count, 2, generator=generator) for _ in range(2))
    boxes, labels = torch.cat([starts / 4, starts / 4 + sides / 2 + 0.2], 2), (3 * starts[..., 0] * 100).long() % 3
    scores = torch.rand(3, box_count, generator=generator)
    scores[1, ::3], scores[1, 1::6], scores[2] = -1, torch.nan, -1
    indices, valid = (x.cpu() for x in apply_nms(*(x.to(DEVICE) for x in (boxes, labels, scores)), 0.5, max_count))
    for image in range(3):
        (rows,) = (scores[image] >= 0).nonzero().T
        expected = rows[batched_nms(boxes[image, rows], scores[image, rows], labels[image, rows], 0.5)][:max_count]
        assert indices[image].tolist() == expected.tolist() + [0] * (max_count - len(expected))
        assert valid[image].tolist() == [slot < len(expected) for slot in range(max_count)]


def test_nms_is_exact_on_a_long_chain_of_equal_scores():
    boxes = (torch.arange(40)[:, None] * torch.tensor([1, 0, 1, 0]) + torch.tensor([0.0, 0, 4, 1]))[None].to(DEVICE)
    indices, valid = apply_nms(boxes, boxes.new_ones(1, 40).long(), boxes.new_ones(1, 40), 0.5, 40)
    assert indices[valid].tolist() == list(range(0, 40, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [32, 768])
def test_add_layer_norm_equals_its_two_steps(width, dtype):
    residual, update = (
        5 + 3 * torch.randn(2, 3, width, device=DEVICE),
        torch.randn(2, 3, width, device=DEVICE).to(dtype),
    )
    norm, total = _LayerNorm(*torch.randn(2, width, device=DEVICE), 1e-5), residual + update
    torch.testing.assert_close(norm.add_and_normalize(residual, update, dtype), norm(total).to(dtype))
    assert torch.equal(residual, total)


def encode_noise(size, mode="RGB", image_format="JPEG", orientation=None, **options):
    pixels, exif = np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8), Image.Exif()
    if orientation:
        exif[ExifTags.Base.Orientation], options["exif"] = orientation, exif
    Image.fromarray(pixels).convert(mode).save(file := BytesIO(), image_format, **options)
    return file.getvalue()


@requires_kernels
@pytest.mark.parametrize("stretch", [True, False])
def test_resize_matches_pillow(stretch):
    side = 768 if DEVICE.type == "cuda" else 24
    files = [
        encode_noise((side * 5 // 6, side * 5 // 8)),
        encode_noise((side, side), orientation=1),
        encode_noise((side * 2 - 1, side + 1), progressive=True, subsampling=0, icc_profile=bytes(70_000)),
        encode_noise((side, side // 2), keep_rgb=True),
        encode_noise((side, side // 3), "L"),
        encode_noise((side * 5 + 3, side * 3 + 1)),  # decoded at a reduced size
        encode_noise((side * 3 - 1, side + 7), image_format="PNG"),
        encode_noise((side * 2, side * 3 - 1), "L", "PNG"),
        encode_noise((side * 4, 9), "RGBA", "PNG"),
        encode_noise((side // 2, side), "CMYK"),
        encode_noise((side + 5, side // 2), orientation=6),
        encode_noise((side * 2, 2)),
        encode_noise((1, 1)),
    ]
    transform = ResizeTransform(side, stretch)
    preprocessor = Preprocessor(transform, DEVICE)
    images, sizes = zip(*(preprocessor.load_image(BytesIO(file)) for file in files), strict=True)
    actual = preprocessor.stack_images(images, sizes)
    expected = transform.stack_images(
        *zip(*(transform.load_image(BytesIO(file), upright=True) for file in files), strict=True)
    )
    assert all(isinstance(image, StagedImage) for image in images)
    assert (actual.resized_sizes, actual.sizes) == (expected.resized_sizes, expected.sizes)
    assert (actual.pixels.cpu() != expected.pixels).flatten(1).sum(1).tolist() == [0] * len(files)


@requires_kernels
def test_plain_jpeg_bypasses_pillows_parser_unless_it_is_damaged(tmp_path, monkeypatch):
    transform, content, path = ResizeTransform(36, True), encode_noise((50, 40)), tmp_path / "a.JPG"
    preprocessor, random = Preprocessor(transform, DEVICE), np.random.default_rng(0)

    def get_outcome(load, *arguments):
        try:
            return load(path, *arguments)[1]
        except InputError as error:
            return str(error)

    assert "No such file" in get_outcome(preprocessor.load_image)
    damaged = [content[:length] for length in range(0, len(content), 7)]
    for offset in range(700):
        damaged.append(content[:offset] + random.bytes(1) + content[offset + 1 :])
    for variant in damaged:
        path.write_bytes(variant)
        assert get_outcome(preprocessor.load_image) == get_outcome(transform.load_image, True)
    path.write_bytes(content)
    monkeypatch.delattr(Image, "open")
    assert get_outcome(preprocessor.load_image) == (50, 40)


@requires_kernels
def test_tall_image_is_resized_horizontally_first():
    image, preprocessor = Image.open(BytesIO(encode_noise((9, 100)))), Preprocessor(ResizeTransform(36, True), DEVICE)
    staged, size = preprocessor.load_image(image)
    expected = image.resize((36, 100), Image.Resampling.BICUBIC).resize((36, 36), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(preprocessor.stack_images([staged], [size]).pixels[0].cpu(), expected)


@requires_kernels
@torch.inference_mode()
def test_fused_detector_equals_the_unfused_one(owl_directory, monkeypatch):
    vision = (
        OwlDetector(VisionSettings(detector=str(owl_directory)), ["-", "cat", "red hat", "dog"], load_pretrained=True)
        .eval()
        .to(DEVICE)
    )

    def detect_objects():
        preprocessor = Preprocessor(vision.transform, DEVICE)
        images = preprocessor.stack_images(*zip(preprocessor.load_image(BytesIO(encode_noise((50, 40)))), strict=True))
        return vision.detect_objects(vision.attach_feature_maps(images))[0].output

    actual = detect_objects()
    monkeypatch.setenv("AGGNN_BACKEND", "reference")
    torch.testing.assert_close(actual, detect_objects(), rtol=1e-4, atol=1e-4)
    assert len(actual.boxes_xyxy) > 3
