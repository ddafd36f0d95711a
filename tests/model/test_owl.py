"""The frozen OWL detector, on tiny random weights."""

import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import aggnn
from aggnn.config import VisionSettings
from aggnn.data.layouts import open_dataset
from aggnn.inference.batching import create_image_loader
from aggnn.model.regions import Boxes
from aggnn.model.vision.owl import OwlDetector, pool_tokens
from aggnn.model.vision.owl_network import OwlImageEncoder
from aggnn.run.directory import Run
from aggnn.runtime.device_config import DeviceConfig
from aggnn.structures.boxes import compute_box_iou
from aggnn.training.cache import FeatureCache
from tests.model.tiny_owl import write_owl
from tests.training.runs import make_train_arguments

CLASS_NAMES = ["-", "cat", "red hat", "dog"]


@pytest.fixture(autouse=True)
def no_gradients(request):
    with torch.set_grad_enabled("aggnn_command" in request.fixturenames):
        yield


@pytest.mark.parametrize("model_type", ["owlvit", "owlv2"])
def test_detector_matches_transformers(model_type, tmp_path):
    reference = write_owl(tmp_path, model_type)
    detector = OwlDetector(VisionSettings(detector=str(tmp_path)), CLASS_NAMES, load_pretrained=True).eval()
    pixels = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8)
    constants = transformers.utils.constants
    values = (pixels / 255 - torch.tensor(constants.OPENAI_CLIP_MEAN)) / torch.tensor(constants.OPENAI_CLIP_STD)
    text_inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        CLASS_NAMES[1:] * 2, padding=True, return_tensors="pt"
    )
    expected = reference(pixel_values=values.permute(0, 3, 1, 2), **text_inputs)
    maps, (centers, sides) = detector.compute_feature_maps(pixels), expected.pred_boxes.split(2, 2)
    torch.testing.assert_close(maps["logits"], expected.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(maps["boxes"], torch.cat([centers - sides / 2, centers + sides / 2], 2))
    detector.freeze_weights(torch.bfloat16)
    assert (
        0 < torch.dist(detector.compute_feature_maps(pixels)["tokens"], maps["tokens"]) < 0.03 * maps["tokens"].norm()
    )


@pytest.mark.parametrize(("model_type", "height"), [("owlvit", 100), ("owlv2", 400)])
def test_boxes_account_for_stretching_or_padding(model_type, height, tmp_path):
    """OWL-ViT stretches an image, and OWLv2 pads it."""
    write_owl(tmp_path, model_type)
    vision = OwlDetector(VisionSettings(detector=str(tmp_path)), CLASS_NAMES, load_pretrained=True).eval()
    image, size = vision.transform.load_image(Image.effect_noise((400, 100), 60), upright=True)
    images = vision.attach_feature_maps(vision.transform.stack_images([image], [size]))
    tokens = images.feature_maps["boxes"][0] * torch.tensor([400, height] * 2)
    detected, expected = vision.detect_objects(images)[0].output, Boxes.from_arrays(tokens, size).clip_to_image()
    assert len(detected.boxes_xyxy) > 3 and (compute_box_iou(detected.boxes_xyxy, expected).amax(1) > 0.999).all()
    duplicates = (compute_box_iou(detected.boxes_xyxy, detected.boxes_xyxy) > 0.5) & (
        detected.labels[:, None] == detected.labels
    )
    assert not duplicates.triu(1).any()
    regions = vision.extract_regions(images, [Boxes.from_arrays(tokens[:1], size)])
    assert (regions.features @ images.feature_maps["tokens"][0].T).argmax() == 0


def test_evidence_is_log_sum_exp_of_logit_and_iou():
    boxes, logits = torch.rand(9, 2).repeat(1, 2) / 2 + torch.tensor([0, 0, 0.3, 0.3]), 3 * torch.randn(9, 5)
    expected = (logits + 16 * compute_box_iou(boxes[:4], boxes)[..., None]).logsumexp(1).log_softmax(1)
    torch.testing.assert_close(pool_tokens(boxes[:4], torch.rand(9, 2), boxes, logits)[1], expected)


def test_cached_regions_and_detections_match_uncached(owl_run, shapes_directory):
    model, dataset = Run.from_directory(owl_run).load_model(), open_dataset(shapes_directory)
    graphs = dataset.resolve_images(dataset.get_split("test"))
    cached, uncached = (
        FeatureCache(model, [graphs], DeviceConfig.from_options("cpu")).load_with_detector_inputs(graphs),
        create_image_loader(model)(graphs),
    )
    for name, expected in uncached.extract_regions(model).get_tensors().items():
        torch.testing.assert_close(
            cached.extract_regions(model).get_tensors()[name].to(expected), expected, atol=0.01, rtol=0.01
        )
    for first, second in zip(
        *(model.vision.detect_objects(x.with_feature_maps(model).images) for x in (cached, uncached)), strict=True
    ):
        torch.testing.assert_close(first.output.scores[:5], second.output.scores[:5], atol=1e-3, rtol=0)


@pytest.mark.parametrize("context", ["glstm", "transformer", "none"])
def test_each_image_is_encoded_once_and_all_tasks_run(
    context, aggnn_command, owl_directory, shapes_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("AGGNN_CACHE", str(tmp_path / "cache"))
    batch_sizes, forward = [], OwlImageEncoder.forward
    monkeypatch.setattr(
        OwlImageEncoder, "forward", lambda self, pixels: batch_sizes.append(len(pixels)) or forward(self, pixels)
    )
    for run_name in ("first", "second"):
        result = aggnn_command(
            *make_train_arguments(
                shapes_directory, tmp_path / run_name, "--detector", owl_directory, "--context", context
            )
        )
        assert result.status == 0 and sum(batch_sizes) == 24
    assert (tmp_path / "first" / "model.safetensors").stat().st_size < 1e6
    metrics = aggnn.evaluate(tmp_path / "first", shapes_directory)
    assert list(metrics) == ["predcls", "sgcls", "sgdet"] and ("rank_error" in metrics["sgdet"]) == (context == "glstm")


def test_unusable_detector_raises_one_line_error(aggnn_command, owl_directory, shapes_directory, tmp_path, monkeypatch):
    def get_training_error(detector, *options):
        result = aggnn_command(
            *make_train_arguments(shapes_directory, tmp_path / "run", "--detector", detector, *options)
        )
        assert len(result.err.splitlines()) == 1 and not (tmp_path / "run").exists()
        return result.get_error_line()

    def fail_download(name, *_, **__):
        if name == "nobody/nothing":
            raise huggingface_hub.errors.HFValidationError
        raise huggingface_hub.errors.LocalEntryNotFoundError("no route\nto the host")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    assert "check its name and the connection" in get_training_error("somebody/owl")
    assert "neither a directory nor a public model" in get_training_error("nobody/nothing")
    assert "does not exist" in get_training_error(tmp_path / "gone")
    assert "frozen" in get_training_error(owl_directory, "--nodes", "proposals")
    assert "drop --backbone" in get_training_error(owl_directory, "--backbone", "resnet18")
    assert "choose glstm, transformer, none" in get_training_error(owl_directory, "--context", "gru")
    other = shutil.copytree(owl_directory, tmp_path / "other")
    (other / "model.safetensors").write_bytes(b"truncated")
    assert "cannot be read" in get_training_error(other)
    (other / "model.safetensors").rename(other / "pytorch_model.bin")
    assert "can run code" in get_training_error(other)
    (other / "config.json").write_text('{"model_type": "detr"}')
    assert '"detr", not a supported OWL' in get_training_error(other)


def test_predict_rejects_changed_detector_weights(aggnn_command, owl_directory, owl_run, stored_run, tmp_path):
    run, copy = shutil.copytree(owl_run, tmp_path / "run"), shutil.copytree(owl_directory, tmp_path / "copy")
    metadata = json.loads((run / "run.json").read_text())
    metadata["settings"]["vision"]["detector"] = str(copy)
    (run / "run.json").write_text(json.dumps(metadata))
    assert aggnn_command("predict", run, stored_run / "photograph.png").status == 0
    content = bytearray((copy / "model.safetensors").read_bytes())
    content[-1] ^= 1
    (copy / "model.safetensors").write_bytes(content)
    assert "have changed" in aggnn_command("predict", run, stored_run / "photograph.png").get_error_line()


def test_novel_label_keeps_its_name_and_uses_nearest_class(owl_run, stored_run):
    model, image_path = aggnn.load(owl_run, all=True), stored_run / "photograph.png"
    boxes = [[10, 10, 50, 50], [60, 12, 100, 52], [20, 70, 50, 100]]
    queries = model.model.vision.queries
    model.model.vision._query_cache["tomato"] = 50 * (
        queries[0] - queries.mean(0)
    )  # so that one neighbor has all the weight
    nearest = model.vocabulary.classes[model.model.vision.embed_novel_classes(["tomato"]).neighbors[0, 0]]
    known, new = (model.predict(image_path, boxes, [name, "blue square", None]) for name in (nearest, "tomato"))
    assert [entry.label for entry in new.objects] == ["tomato", *(entry.label for entry in known.objects[1:])]
    np.testing.assert_allclose(*([r.score for r in graph.relations] for graph in (new, known)), rtol=1e-3)
    assert model.vocabulary.classes == model.model.vocabulary.classes and "tomato" not in model.vocabulary.classes


def test_eval_and_predict_read_a_box_file_identically(owl_run, shapes_directory, tmp_path, caplog):
    """The file has an unknown label, two overlapping boxes of one class, a declared format and a declared size."""
    boxes, labels = [[5, 5, 20, 20], [6, 5, 20, 20], [30, 6, 20, 20]], ["red circle", "red circle", "tomato"]
    line = {"boxes": boxes, "labels": labels, "format": "xywh", "width": 64, "height": 64}
    images, path = sorted((shapes_directory / "test").glob("*.png")), tmp_path / "boxes.jsonl"
    path.write_text("\n".join(json.dumps(line | {"image": image.name}) for image in images))
    aggnn.evaluate(owl_run, shapes_directory, boxes=path, save=tmp_path)
    saved = json.loads((tmp_path / "sgdet.jsonl").read_text().splitlines()[0])
    predicted = json.loads(next(aggnn.load(owl_run, all=True).predict_all(images[0], path)).to_json())
    assert saved["objects"] == predicted["objects"]
    assert [(entry["label"], entry["box"]) for entry in saved["objects"]][2] == ("tomato", [60, 12, 100, 52])
    assert 'such as "tomato", are not classes of the dataset' in caplog.text


def test_novel_classes_are_detected_only_on_request(owl_run, stored_run):
    model, names = aggnn.load(owl_run, all=True), [a + b for a in "abcdef" for b in "ghijk"]
    before = model.predict(stored_run / "photograph.png")
    detected_labels = {entry.label for entry in model.predict(stored_run / "photograph.png", classes=names).objects}
    assert detected_labels & set(names) and model.predict(stored_run / "photograph.png") == before
