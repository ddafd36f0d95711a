import pytest
from PIL import Image

from aggnn.visualization import annotations
from tests.data.layout_files import MAN_WITH_HAT, build_coco, build_vrd, write_files, write_image


@pytest.fixture
def draw_calls(monkeypatch):
    """Record the image size and the graph of each drawing call, and write an empty file instead of drawing."""
    calls = []

    def record_draw_call(image, prediction, path, max_relations, show_scores):
        assert not show_scores
        calls.append((image.size, prediction))
        path.touch()

    monkeypatch.setattr(annotations, "draw_prediction", record_draw_call)
    return calls


def test_draws_normalized_boxes_without_overwriting_files(aggnn_command, tmp_path):
    normalized_graph = [("man", (0.1, 0.1, 0.5, 0.5)), ("hat", (0.2, 0.1, 0.3, 0.2))], MAN_WITH_HAT[1]
    write_files(tmp_path / "data", build_coco({"train": {"1": normalized_graph}}) | {"out/train/1.graph.png": b"mine"})
    write_image(tmp_path / "image_root/1.jpg")
    out = tmp_path / "data/out"
    result = aggnn_command("inspect", tmp_path / "data", "--images", tmp_path / "image_root", "--draw", out)
    assert result.status == 0 and "they are normalized" in result.out
    assert (out / "train/1.graph.png").read_bytes() == b"mine"
    with Image.open(out / "train/1.2.graph.png") as image:
        assert image.width > 660


def test_samples_twelve_images_evenly_across_splits(aggnn_command, tmp_path, draw_calls):
    write_files(tmp_path, build_vrd({"train": dict.fromkeys(range(19), MAN_WITH_HAT), "test": {"t": MAN_WITH_HAT}}))
    for name in (*range(18), "t"):
        write_image(tmp_path / f"{name}.jpg", (256, 512), orientation=6)
    result = aggnn_command("inspect", tmp_path, "--draw", tmp_path / "out")
    assert "1 of the 19 images with boxes in train were not found" in result.err
    assert [graph.image for _, graph in draw_calls] == [f"{name}.jpg" for name in (0, 3, 6, 9, 12, 15, "t")]
    size, graph = draw_calls[0]
    assert size == (512, 1024) and (graph.width, graph.height) == (256, 512)  # VRD annotates the stored pixels
    assert [(entry.label, entry.box) for entry in graph.objects] == MAN_WITH_HAT[0]
    assert [(r.subject, r.predicate, r.object) for r in graph.relations] == MAN_WITH_HAT[1]


def test_draws_mismatched_image_and_rejects_missing_images(aggnn_command, tmp_path, draw_calls):
    write_files(tmp_path, build_coco({"train": {"1": MAN_WITH_HAT}}))
    assert "--images" in aggnn_command("inspect", tmp_path, "--draw", tmp_path / "out").get_error_line()
    write_image(tmp_path / "1.jpg", (300, 300))
    result = aggnn_command("inspect", tmp_path, "--draw", tmp_path / "out")
    assert result.status == 0 and "as they are written" in result.err
    assert [entry.box for entry in draw_calls[0][1].objects] == [box for _, box in MAN_WITH_HAT[0]]
